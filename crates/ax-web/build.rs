//! Lists the files in `pages/` and `pages/vendor/`, so that each is embedded under its path.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=pages");
    let mut items = Vec::new();
    for entry in fs::read_dir("pages")?.chain(fs::read_dir("pages/vendor")?) {
        let entry = entry?;
        if entry.file_type()?.is_file() && !entry.file_name().to_string_lossy().starts_with('.') {
            let name = entry.path().strip_prefix("pages")?.to_string_lossy().into_owned();
            items
                .push(format!(r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/pages/", {name:?})))"#));
        }
    }
    items.sort();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("pages.rs"), format!("&[{}]", items.join(",")))?)
}
