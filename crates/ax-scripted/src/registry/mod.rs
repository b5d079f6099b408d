//! Images for tests, and a real registry to serve them. Everything here blocks, and panics if it fails.
//!
//! ```text
//! let registry = Registry::start();
//! let image = TestImage::busybox().layer(Layer::new().file("etc/motd", "hello")).cmd(&["cat", "/etc/motd"]);
//! let reference = registry.push("greeter:1", &image);
//! ```

mod image;
mod layer;
mod server;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

pub use image::{TestImage, digest};
pub use layer::{Compression, Layer};
pub use server::{PASSWORD, Registry, USER};

/// Returns the path of a program that `scripts/test-tools/registry` installs.
fn tool(name: &str) -> PathBuf {
    static INSTALL: Once = Once::new();
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let tool = repository.join(".cache/registry").join(name);
    INSTALL.call_once(|| {
        if !tool.exists() {
            let status = Command::new(repository.join("scripts/test-tools/registry")).status();
            assert!(status.is_ok_and(|status| status.success()), "scripts/test-tools/registry failed");
        }
    });
    tool
}
