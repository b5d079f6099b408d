//! A data folder with the first format of the image cache, by way of the script `write-images`.

use std::process::Command;

use ax_scripted::registry::TestImage;

use crate::rig::{Rig, repository};

#[test]
fn a_run_whose_image_is_only_in_the_old_cache_goes_on_as_its_old_user() {
    let rig = Rig::on_sqlite();
    let (uid, gid) = ax_sandbox::host_owner();
    // This installs busybox where it is missing.
    TestImage::busybox();
    let script = format!(
        r#"tar -xf "$1"; cp "$2" home/images/v1/*/roots/*/bin/busybox; chown -hR {uid}:{gid} home/images/v1/*/roots/*"#
    );
    let files = ["crates/ax/tests/e2e/stored/images-1.tar.gz", ".cache/registry/busybox"].map(repository);
    assert!(
        Command::new("sh")
            .args(["-ec", &script, "sh"])
            .args(files)
            .current_dir(&rig.folder)
            .status()
            .unwrap()
            .success()
    );

    let listed = rig.ax(&["get", "images", "-o", "name"]);
    assert!(rig.refused(&["delete", &listed]).contains("task/asleep needs it"));
    rig.ax(&["resume", "asleep"]);
    rig.ax(&["wait", "asleep"]);
    assert!(rig.ax(&["logs", "asleep"]).ends_with("up\nkept\nfirst\nagent"));
}
