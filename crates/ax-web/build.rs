//! Lists the files in `pages/`, so that each is embedded under its name.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=pages");
    let mut items = Vec::new();
    for entry in fs::read_dir("pages")? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if !name.starts_with('.') {
            items
                .push(format!(r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/pages/", {name:?})))"#));
        }
    }
    items.sort();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("pages.rs"), format!("&[{}]", items.join(",")))?)
}
