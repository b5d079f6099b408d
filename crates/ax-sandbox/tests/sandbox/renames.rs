//! Renaming folders that come from an overlay's lower layer.

use std::fs;

use ax_sandbox::Spec;

use crate::fixture::{Host, command, finish, python, sh};

tests![
    a_lower_folder_is_renamed_with_all_that_it_holds,
    git_moves_a_lower_folder,
    lower_folders_and_files_are_exchanged,
    overlapping_renames_lose_nothing,
    a_rename_that_cannot_succeed_changes_nothing,
    a_replaced_pid_1_renames_too,
];

const FILES: &[(&str, &str)] = &[("src/a", "a"), ("src/deep/b", "b"), ("src/deep/er/c", "c"), ("other/d", "d")];
const LISTING: &str = "find . -printf '%p %y %m %T@ %l\\n' | sort; cat a deep/b deep/er/c";

async fn a_lower_folder_is_renamed_with_all_that_it_holds() {
    let host = Host::new();
    let volume = host.overlay("/w", FILES);
    let sandbox = host.start(Spec { volumes: vec![volume.clone()], ..host.spec() }).await;
    let before = sh(&sandbox, &format!("cd /w/src; ln -s nowhere link; mkdir new; chmod 750 deep; {LISTING}")).await;
    python(&sandbox, "import os; os.rename('src/', '/w/other/lib', src_dir_fd=os.open('/w', 0))").await;
    assert_eq!(sh(&sandbox, &format!("cd /w/other/lib; {LISTING}")).await, before);
    assert_eq!(sh(&sandbox, "ls -A /w").await, "other");
    assert_eq!(fs::read_to_string(volume.lowers[0].join("src/deep/b")).unwrap(), "b");
}

async fn git_moves_a_lower_folder() {
    let host = Host::new();
    let sandbox = host.start(Spec { volumes: vec![host.overlay("/w", FILES)], ..host.spec() }).await;
    let script = "cd /w; git init -q 2>/dev/null; git add .; git mv src lib; git ls-files -o; git ls-files | xargs";
    assert_eq!(sh(&sandbox, script).await, "lib/a lib/deep/b lib/deep/er/c other/d");
}

async fn lower_folders_and_files_are_exchanged() {
    let host = Host::new();
    let volume = host.overlay("/w", &[FILES, &[("file", "f"), ("third/t", "t")]].concat());
    let sandbox = host.start(Spec { volumes: vec![volume], ..host.spec() }).await;
    let program = "import ctypes as c
for a, b in (b'/w/src', b'/w/other'), (b'/w/file', b'/w/third'):
    print(c.CDLL(None, use_errno=True).renameat2(-100, a, -100, b, 2) and c.get_errno())";
    if crate::fixture::is_gvisor() {
        // gVisor itself has no exchange, and says so as a file system without it does.
        return assert_eq!(python(&sandbox, program).await, format!("{0}\n{0}", libc::EINVAL));
    }
    assert_eq!(python(&sandbox, program).await, "0\n0");
    assert_eq!(sh(&sandbox, "cd /w; cat src/d other/a other/deep/er/c third file/t").await, "dacft");
}

async fn overlapping_renames_lose_nothing() {
    let host = Host::new();
    let names: Vec<_> = (0..200).map(|n| format!("top/{}/{n}", n % 20)).collect();
    let files: Vec<_> = names.iter().map(|name| (name.as_str(), "x")).collect();
    let sandbox = host.start(Spec { volumes: vec![host.overlay("/w", &files)], ..host.spec() }).await;
    let program = "import os, concurrent.futures as c; os.chdir('/w')
list(c.ThreadPoolExecutor(8).map(lambda n: os.rename(f'top/{n}', f'top/moved-{n}'), range(20)))
os.rename('top', 'done')";
    python(&sandbox, program).await;
    assert_eq!(sh(&sandbox, "cat /w/done/moved-*/* | wc -c; ls -A /w/done | wc -l").await, "200\n20");
}

async fn a_rename_that_cannot_succeed_changes_nothing() {
    let host = Host::new();
    let volume = host.overlay("/w", FILES);
    let sandbox = host.start(Spec { volumes: vec![volume.clone()], ..host.spec() }).await;
    let fails = async |from: &str, to: &str| {
        let program = format!("import os\ntry: os.rename('{from}', '{to}')\nexcept OSError as e: print(e.errno)");
        python(&sandbox, &program).await.parse::<i32>().unwrap()
    };
    assert_eq!(fails("/w/src", "/tmp/src").await, libc::EXDEV);
    assert_eq!(fails("/w/missing", "/w/new").await, libc::ENOENT);
    assert_eq!(fs::read_dir(&volume.upper).unwrap().count(), 0);
    // A folder that its owner may not write cannot be rebuilt.
    let listing = "find /w | sort";
    let before = sh(&sandbox, &format!("chmod 555 /w/src/deep/er; {listing}")).await;
    assert_eq!(fails("/w/src", "/w/lib").await, libc::EXDEV);
    assert_eq!(sh(&sandbox, listing).await, before);
}

async fn a_replaced_pid_1_renames_too() {
    let host = Host::new();
    let spec = Spec { volumes: vec![host.overlay("/w", FILES)], replaceable_init: true, ..host.spec() };
    let sandbox = host.start(spec).await;
    python(&sandbox, "import os; os.rename('/w/other', '/w/first')").await;
    let program = "import os; os.rename('/w/src', '/w/second'); print(*sorted(os.listdir('/w')))";
    let init = sandbox.replace_init(command(&["python3", "-c", program])).await.unwrap();
    assert_eq!(finish(init).await, (0, "first second\n".into()));
}
