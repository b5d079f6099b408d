//! A host on which another program has seccomp's one listener, as WSL2 does with mirrored networking.

use std::process::{Command, Stdio};

use ax_scripted::registry::TestImage;

use crate::rig::{Rig, finish};

/// Runs its arguments under a filter that allows everything, and keeps that filter's listener open.
const TAKE_LISTENER: &str = "import ctypes, os, struct, subprocess, sys
libc, allow = ctypes.CDLL(None), ctypes.create_string_buffer(struct.pack('HBBI', 6, 0, 0, 0x7fff0000))
assert os.geteuid() == 0 or libc.prctl(38, 1, 0, 0, 0) == 0
seccomp = {'x86_64': 317, 'aarch64': 277}[os.uname().machine]
assert libc.syscall(seccomp, 1, 8, struct.pack('HP', 1, ctypes.addressof(allow))) >= 0
sys.exit(subprocess.call(sys.argv[1:]))";

#[test]
fn folders_are_renamed_where_no_call_can_be_held_and_what_is_lacking_is_said() {
    let rig = Rig::on_sqlite();
    rig.write("project/src/deep/large", vec![b'x'; 3 << 20]);
    let image = TestImage::busybox().write_layout(&rig.work().join("layout"), "1");
    let script = r#"trap '"$0" daemon stop' EXIT
        rename='import os, sys; os.rename(*sys.argv[1:]); print(*os.listdir())'
        "$0" create sandbox s --dir project --disk 2Mi >&2
        "$0" ssh sandbox/s -- python3 -c "$rename" src lib
        "$0" fork sandbox/s --name fork >&2
        "$0" ssh sandbox/fork -- python3 -c "$rename" lib again
        "$0" run --image "$1" -- true
        "$0" doctor"#;
    let mut command = Command::new("python3");
    command.args(["-c", TAKE_LISTENER, "sh", "-ec", script, env!("CARGO_BIN_EXE_ax"), &image]);
    command.current_dir(rig.work()).env_clear().envs(rig.env.clone());
    let done = finish(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
    assert!(done.code == 0 && done.out.starts_with("lib\nagain\n"), "{done:?}");
    assert!(done.err.contains("renaming a folder of the image fails"), "{done:?}");
    assert!(done.out.contains("networkingMode=NAT") && !rig.ax(&["doctor"]).contains("networkingMode"), "{done:?}");
}
