//! The sandbox's `/etc`: a few files of our own, and the public parts of the host's that programs in `/usr` rely on.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{OFlags, mkdirat, openat, symlinkat};

use super::mount::{FILE_MODE, FOLDER_MODE};
use crate::spec::{AGENT_ID, HOME, USER};

/// Nothing here may hold a credential or describe the host's users or network.
const FROM_HOST: &[&str] = &[
    "alternatives",
    "ca-certificates/extracted",
    "crypto-policies",
    "debian_version",
    "fonts",
    "ld.so.cache",
    "ld.so.conf",
    "ld.so.conf.d",
    "localtime",
    "mime.types",
    "os-release",
    "pki/ca-trust/extracted",
    "pki/tls/cert.pem",
    "pki/tls/certs/ca-bundle.crt",
    "pki/tls/openssl.cnf",
    "protocols",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
];

/// The host paths to show, where they exist.
pub(super) fn host_paths() -> Vec<PathBuf> {
    // A JDK in /usr links to its settings in /etc/java or /etc/java-17-openjdk, and does not start without them.
    let entries = fs::read_dir("/etc").into_iter().flatten().flatten();
    let java = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"java"));
    FROM_HOST.iter().map(|name| Path::new("/etc").join(name)).chain(java.map(|entry| entry.path())).collect()
}

pub(super) fn write(root: &OwnedFd, hostname: &str) -> io::Result<()> {
    let passwd = format!(
        "root:x:0:0:root:/root:/bin/sh\n{USER}:x:{AGENT_ID}:{AGENT_ID}:{USER}:{HOME}:/bin/sh\n\
         nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n"
    );
    let files = [
        ("etc/passwd", passwd),
        ("etc/group", format!("root:x:0:\n{USER}:x:{AGENT_ID}:\nnogroup:x:65534:\n")),
        ("etc/hostname", format!("{hostname}\n")),
        ("etc/hosts", format!("127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {hostname}\n")),
        ("etc/resolv.conf", "nameserver 127.0.0.1\n".into()),
        ("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
    ];
    mkdirat(root, "etc", FOLDER_MODE)?;
    for (path, text) in files {
        let file = openat(root, path, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC, FILE_MODE)?;
        File::from(file).write_all(text.as_bytes())?;
    }
    Ok(symlinkat("/proc/self/mounts", root, "etc/mtab")?)
}
