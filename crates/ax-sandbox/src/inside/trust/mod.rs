//! Adds certificate authorities to the trust stores that programs read when no variable tells them otherwise, as wget,
//! apt and Java do. A store keeps what it had.

mod java;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Dir, OFlags, ResolveFlags};

use super::etc::{self, MAX_FILE};
use super::mount::{self, READ_ONLY};
use crate::spec::Spec;

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";
/// The stores of Debian and Alpine, of Red Hat, and of SUSE. Their other names are links.
const PEM_STORES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// The file that `update-ca-certificates` reads when it writes a store anew, as it does when its package is installed.
const LOCAL_AUTHORITY: &str = "/usr/local/share/ca-certificates/ax-gateway.crt";
/// Folders whose entries may be JDKs.
const JDK_PARENTS: [&str; 5] = ["/usr/lib/jvm", "/usr/java", "/usr/local", "/opt", "/opt/java"];

pub(super) struct Trust<'a> {
    spec: &'a Spec,
    bundle_path: &'a Path,
    bundle: &'a str,
    /// The folder that holds the bundle, and the copies that cover stores which cannot be written.
    folder: OwnedFd,
    copies: usize,
}

impl<'a> Trust<'a> {
    /// This must come before the root's mounts are attached, which may cover the folders that this writes to.
    pub(super) fn prepare(spec: &'a Spec, root: &OwnedFd) -> io::Result<Option<Self>> {
        let file = spec.files.iter().find(|(path, _)| Some(path) == spec.authorities.as_ref());
        let Some((bundle_path, bundle)) = file else { return Ok(None) };
        let folder = mount::make_path(root.as_fd(), bundle_path.parent().ok_or(io::ErrorKind::InvalidFilename)?, true)?;
        if let Some(first) = certificates(bundle).next().filter(|_| spec.has_own_root()) {
            // An image that has no place for it has no such tool either.
            let _ = etc::put(root, Path::new(LOCAL_AUTHORITY), &format!("{first}\n"));
        }
        Ok(Some(Self { spec, bundle_path, bundle, folder, copies: 0 }))
    }

    pub(super) fn extend_stores(mut self, root: &OwnedFd) -> io::Result<()> {
        // Java's stores mostly have what the system's has, so only the rest is looked for there.
        let mut unusual: Vec<&str> = certificates(self.bundle).collect();
        let stores = PEM_STORES.iter().filter_map(|path| Some((path, String::from_utf8(read(root, path)?).ok()?)));
        for (index, (path, store)) in stores.enumerate() {
            let known: HashSet<&str> = certificates(&store).collect();
            let missing: Vec<&str> = certificates(self.bundle).filter(|one| !known.contains(one)).collect();
            if !missing.is_empty() {
                self.replace(root, Path::new(path), format!("{store}\n{}\n", missing.join("\n")).as_bytes())?;
            }
            if index == 0 {
                self.add_to_bundle(&store)?;
                unusual = certificates(self.bundle).take(1).chain(missing).collect();
                unusual.dedup();
            }
        }
        let unusual: Vec<_> = unusual.iter().filter_map(|one| Some(pem::parse(one).ok()?.into_contents())).collect();
        for path in self.java_stores(root) {
            if let Some(extended) = read(root, &path).and_then(|store| java::extended(&store, &unusual)) {
                self.replace(root, &path, &extended)?;
            }
        }
        Ok(())
    }

    /// Adds an image's own authorities to the bundle, so that programs which are pointed at it still trust them.
    fn add_to_bundle(&self, store: &str) -> io::Result<()> {
        let name = self.bundle_path.file_name().and_then(|name| name.to_str());
        match name.filter(|_| self.spec.has_own_root()) {
            Some(name) => etc::replace(&self.folder, name, format!("{}{store}", self.bundle).as_bytes()),
            None => Ok(()),
        }
    }

    /// Returns one path for each store, however many JDKs link to it.
    fn java_stores(&self, root: &OwnedFd) -> Vec<PathBuf> {
        let entries = |parent: &'static str| {
            let folder = etc::open(root, Path::new(parent), OFlags::DIRECTORY, ResolveFlags::empty());
            let names = folder.and_then(Dir::new).into_iter().flatten().flatten();
            names.filter_map(move |entry| Some(Path::new(parent).join(entry.file_name().to_str().ok()?)))
        };
        let homes = JDK_PARENTS.into_iter().flat_map(entries).chain(self.spec.mounts.iter().cloned());
        let paths =
            homes.flat_map(|home| ["lib/security/cacerts", "jre/lib/security/cacerts"].map(|end| home.join(end)));
        let mut seen = HashSet::new();
        let is_new = |path: &PathBuf| {
            let found = etc::open(root, path, OFlags::RDONLY, ResolveFlags::empty()).and_then(rustix::fs::fstat);
            found.is_ok_and(|file| seen.insert((file.st_dev, file.st_ino)))
        };
        [PathBuf::from("/etc/ssl/certs/java/cacerts")].into_iter().chain(paths).filter(is_new).collect()
    }

    /// Rewrites an image's store, so that its tools can still replace it. A store of the host's or in a volume is
    /// covered with a copy instead.
    fn replace(&mut self, root: &OwnedFd, path: &Path, content: &[u8]) -> io::Result<()> {
        if let Ok(file) = etc::open(root, path, OFlags::WRONLY | OFlags::TRUNC, ResolveFlags::NO_XDEV) {
            return File::from(file).write_all(content);
        }
        self.copies += 1;
        let name = format!("trust-store-{}", self.copies);
        etc::replace(&self.folder, &name, content)?;
        Ok(mount::attach(&mount::bind(&self.folder, &name, READ_ONLY)?, root, path)?)
    }
}

/// Reads a regular file that could be a store. Files in `/proc`, where an image's link may lead, have no length.
fn read(root: &OwnedFd, path: impl AsRef<Path>) -> Option<Vec<u8>> {
    let mut file = File::from(etc::open(root, path.as_ref(), OFlags::RDONLY, ResolveFlags::empty()).ok()?);
    let mut content = Vec::new();
    file.metadata().ok().filter(|about| about.is_file() && (1..=MAX_FILE).contains(&about.len()))?;
    file.read_to_end(&mut content).ok().map(|_| content)
}

/// Returns each PEM certificate in `text`, as it is written there.
fn certificates(text: &str) -> impl Iterator<Item = &str> {
    memchr::memmem::find_iter(text.as_bytes(), BEGIN).filter_map(|start| {
        let length = memchr::memmem::find(&text.as_bytes()[start..], END.as_bytes())?;
        text.get(start..start + length + END.len())
    })
}
