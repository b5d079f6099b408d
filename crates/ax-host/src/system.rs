//! Looks into a host's system before it starts, for its user and for a `/workspace` of the image's own.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use ax_core::id::SnapshotId;
use ax_core::owner::{Accounts, MAX_ACCOUNTS_BYTES, System};
use ax_core::spec::{ROOT, WORKSPACE};
use ax_image::Image;
use ax_snapshot::{Item, Space};

use crate::error::{Error, Result, blocking};
use crate::file_store::FileStore;
use crate::files::read_in;
use crate::spec::HostSpec;

/// Returns None for a host that has only the user `agent`.
pub(crate) async fn examine(store: &FileStore, host: &HostSpec, image: Option<&Image>) -> Result<Option<System>> {
    let asked = host.profile.user.clone();
    if !host.has_users() {
        return Ok(None);
    } else if let Some(known) = host.system.as_ref().filter(|known| known.asked == asked) {
        return Ok(Some(known.clone()));
    }
    let (space, changes) = (store.space(&host.atespace), host.files.get(ROOT).copied());
    let (layers, of_image) = image.map(|image| (image.layers.clone(), image.user.clone())).unwrap_or_default();
    blocking(move || {
        let read =
            |path: &str| Ok::<_, Error>(read_changed(&space, changes, path)?.or_else(|| read_image(&layers, path)));
        let (passwd, group) = (read("etc/passwd")?.unwrap_or_default(), read("etc/group")?.unwrap_or_default());
        let accounts = Accounts { passwd, group };
        let account = match (asked.as_str(), of_image.as_str()) {
            (user, _) if layers.is_empty() => accounts.find_or_invent(user),
            ("", "") => accounts.find("0"),
            ("", user) => {
                accounts.find(user).map_err(|why| format!("{why}. The image names that user; --user overrides it"))
            }
            (user, _) => accounts.find(user),
        };
        let has_own_workspace = layers.iter().any(|layer| has_entries(&layer.join(&WORKSPACE[1..])));
        Ok::<_, Error>(Some(System { asked, account: account.map_err(Error::Invalid)?, has_own_workspace }))
    })
    .await
}

fn read_changed(space: &Space, changes: Option<SnapshotId>, path: &str) -> Result<Option<String>> {
    let Some(changes) = changes.filter(|changes| *changes != ax_snapshot::empty()) else { return Ok(None) };
    let mut text = Vec::new();
    let walked = space.walk(changes, Path::new(path), |item| {
        if let Item::Data { bytes, .. } = item
            && text.len() < MAX_ACCOUNTS_BYTES
        {
            text.extend(bytes);
        }
        Ok(())
    });
    match walked {
        Err(ax_snapshot::Error::NotFound(_)) => Ok(None),
        other => Ok(other.map(|()| (!text.is_empty()).then(|| String::from_utf8_lossy(&text).into()))?),
    }
}

fn read_image(layers: &[PathBuf], path: &str) -> Option<String> {
    let read = |layer: &PathBuf| read_in(File::open(layer).ok()?.as_fd(), Path::new(path), MAX_ACCOUNTS_BYTES).ok();
    layers.iter().find_map(read).map(|text| String::from_utf8_lossy(&text).into())
}

/// A link counts, since it leads to files of the image.
fn has_entries(path: &Path) -> bool {
    path.is_symlink() || path.read_dir().is_ok_and(|mut entries| entries.next().is_some())
}
