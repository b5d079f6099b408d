//! The files that RUN starts on, and what of its sandbox's files is the command's own work.

use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;
use ax_core::owner::ROOT_IDS;
use ax_snapshot::{EntryKind, Exclusions, Root};

use super::copy::missing;
use super::{Editor, Input, java};
use crate::error::{Result, refuse};

/// What ax writes into each sandbox. As in Docker, a step's changes to these are not kept.
const OWN_FILES: [&str; 5] = ["/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/etc/ax", AUTHORITY];
/// With a Gateway, a sandbox has the gateway's authority here. `update-ca-certificates` spreads it from there.
const AUTHORITY: &str = "/usr/local/share/ca-certificates/ax-gateway.crt";
const CERTIFICATES: &str = "/etc/ssl/certs";
const TRUST_STORES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const JAVA_STORES: [&str; 2] = ["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];
/// Folders whose entries may be JDKs.
const JDK_PARENTS: [&str; 5] = ["/usr/lib/jvm", "/usr/java", "/usr/local", "/opt", "/opt/java"];

pub enum Mounted {
    /// A folder, as a volume of its own.
    Volume(SnapshotId),
    /// The root's changes, with a file that has to be taken out again.
    InRoot(SnapshotId),
}

impl Editor {
    /// Returns where `target` really is, how `input` gets there, and a hash of it. `from` names its source in messages.
    pub fn mount(
        &mut self,
        root: &Root,
        target: &Path,
        input: Input,
        from: &str,
    ) -> Result<(PathBuf, Mounted, String)> {
        let tree = match input {
            Input::Text { text, .. } => self.0.file(text.as_bytes(), 0o755)?,
            Input::Path { root, pattern } => {
                let path = self.0.resolve(&root, pattern.as_ref())?;
                let Some(tree) = self.0.read(&root, &path, &Exclusions::default())? else {
                    refuse!("{}", missing(&pattern, from));
                };
                tree
            }
            Input::Download { name, .. } => refuse!("{name} cannot be mounted"),
        };
        let (path, digest) = (self.0.resolve(root, target)?, tree.digest());
        let mounted = match tree.is_folder() {
            true => Mounted::Volume(self.0.put(&Root::of_files(ax_snapshot::empty()), tree)?),
            false => Mounted::InRoot(self.place(root, &path, tree, ROOT_IDS)?),
        };
        Ok((path, mounted, digest))
    }

    /// Returns the changes to `root` after a step, without those that ax made for its sandbox and without the files
    /// that were `borrowed`. `snapshots` are the changes that the step was given, those with which its command started,
    /// and those with which it ended.
    pub fn work_of_step(
        &mut self,
        root: &Root,
        snapshots: [SnapshotId; 3],
        borrowed: &[PathBuf],
    ) -> Result<SnapshotId> {
        let mut after = root.with(self.0.undo(snapshots)?);
        let mut own: Vec<PathBuf> = OWN_FILES.iter().map(PathBuf::from).chain(borrowed.iter().cloned()).collect();
        if let Some(authority) = self.text(&root.with(snapshots[1]), AUTHORITY.as_ref())? {
            own.extend(self.distrust(&mut after, authority.trim())?);
            if let Ok(certificate) = pem::parse(authority.trim()) {
                self.distrust_in_java(&mut after, &certificate.into_contents())?;
            }
        }
        Ok(self.0.restore(root.changes, after.changes, &own.iter().map(PathBuf::as_path).collect::<Vec<_>>())?)
    }

    fn distrust_in_java(&mut self, root: &mut Root, authority: &[u8]) -> Result<()> {
        let mut stores = Vec::from(JAVA_STORES.map(PathBuf::from));
        for parent in JDK_PARENTS {
            let Ok(parent) = self.0.resolve(root, Path::new(parent)) else { continue };
            for (name, _) in self.0.list(root, &parent)? {
                let home = parent.join(name);
                stores.extend(["lib/security/cacerts", "jre/lib/security/cacerts"].map(|end| home.join(end)));
            }
        }
        for store in stores {
            // Most of these paths lead nowhere, and some lead through a file.
            let Ok(path) = self.0.resolve(root, &store) else { continue };
            let Some(bytes) = self.bytes(root, &path)? else { continue };
            if memchr::memmem::find(&bytes, authority).is_none() {
                continue;
            }
            let Some(cleaned) = java::without(&bytes, authority) else {
                refuse!(
                    "the step left the gateway's authority in {}, and ax can take it only out of a JKS file; \
                     change that store in a RUN --network=none",
                    path.display()
                );
            };
            let file = self.0.file(&cleaned, 0o644)?;
            root.changes = self.place(root, &path, file, ROOT_IDS)?;
        }
        Ok(())
    }

    /// Takes the gateway's authority out of the trust stores that a step wrote. Returns the links that lead to it.
    fn distrust(&mut self, root: &mut Root, authority: &str) -> Result<Vec<PathBuf>> {
        for store in TRUST_STORES {
            let path = self.0.resolve(root, store.as_ref())?;
            if let Some(text) = self.text(root, &path)?.filter(|text| text.contains(authority)) {
                let file = self.0.file(text.replace(&format!("{authority}\n"), "").as_bytes(), 0o644)?;
                root.changes = self.place(root, &path, file, ROOT_IDS)?;
            }
        }
        let folder = self.0.resolve(root, CERTIFICATES.as_ref())?;
        let is_its_link =
            |kind: &EntryKind| matches!(kind, EntryKind::Link(to) if to.to_string_lossy().contains("ax-gateway."));
        let links = self.0.list(root, &folder)?.into_iter().filter(|(_, kind)| is_its_link(kind));
        Ok(links.map(|(name, _)| folder.join(name)).collect())
    }
}
