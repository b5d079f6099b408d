//! Builds `statx.c`, which a gVisor guest may need.

use std::env;
use std::path::Path;

const SOURCE: &str = "src/inside/gvisor/statx.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        let library = Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join("statx.so");
        let mut compiler = cc::Build::new().debug(false).get_compiler().to_command();
        compiler.args(["-shared", "-nostdlib", "-fPIC", "-fno-stack-protector", "-s", SOURCE, "-o"]).arg(library);
        assert!(compiler.status().is_ok_and(|status| status.success()), "cannot compile {SOURCE}");
    }
}
