//! Looks into a host's system before it starts, for its user and for a `/workspace` of the image's own.

use std::path::Path;

use ax_core::owner::{Accounts, MAX_ACCOUNTS_BYTES, System};
use ax_core::spec::{ROOT, WORKSPACE};
use ax_image::Image;
use ax_snapshot::{ImageRoot, Item, empty};

use crate::error::{Error, Result, blocking};
use crate::file_store::FileStore;
use crate::spec::HostSpec;

/// Returns None for a host that has only the user `agent`.
pub(crate) async fn examine(store: &FileStore, host: &HostSpec, image: Option<&Image>) -> Result<Option<System>> {
    let asked = host.profile.user.clone();
    if !host.has_users() {
        return Ok(None);
    } else if let Some(known) = host.system.as_ref().filter(|known| known.asked == asked) {
        return Ok(Some(known.clone()));
    }
    let (space, changes) = (store.space(&host.atespace), host.files.get(ROOT).copied().unwrap_or_else(empty));
    let (layers, of_image) = image.map(|image| (image.layers.clone(), image.user.clone())).unwrap_or_default();
    let working_dir = image.and_then(|image| image.working_dir.as_ref()?.to_str()).unwrap_or_default().to_owned();
    let root = ImageRoot { space, layers, changes };
    blocking(move || {
        let (passwd, group) = (read(&root, "/etc/passwd")?, read(&root, "/etc/group")?);
        let accounts = Accounts { passwd, group };
        let account = match (asked.as_str(), of_image.as_str()) {
            (user, _) if root.layers.is_empty() => accounts.find_or_invent(user),
            ("", "") => accounts.find("0"),
            ("", user) => {
                accounts.find(user).map_err(|why| format!("{why}. The image names that user; --user overrides it"))
            }
            (user, _) => accounts.find(user),
        };
        let has_own_workspace = has_workspace(&ImageRoot { changes: empty(), ..root })?;
        Ok::<_, Error>(Some(System {
            asked,
            account: account.map_err(Error::Invalid)?,
            has_own_workspace,
            working_dir,
        }))
    })
    .await
}

/// Returns the start of a file, or nothing if there is no file at `path`.
fn read(root: &ImageRoot, path: &str) -> Result<String> {
    let mut text = Vec::new();
    let keep = |item| match item {
        Item::File { .. } => Ok(()),
        Item::Data { bytes, .. } if text.len() < MAX_ACCOUNTS_BYTES => std::io::Write::write_all(&mut text, &bytes),
        _ => Err(std::io::ErrorKind::Interrupted.into()),
    };
    use ax_snapshot::Error::{Invalid, NotFound, Visit};
    match root.resolve(Path::new(path), true, &[]).and_then(|path| root.walk(&path, &[], keep)) {
        Ok(()) | Err(Invalid(_) | NotFound(_) | Visit(_)) => Ok(String::from_utf8_lossy(&text).into()),
        Err(error) => Err(error.into()),
    }
}

/// A link counts, since it leads to files of the image.
fn has_workspace(image: &ImageRoot) -> Result<bool> {
    let path = Path::new(WORKSPACE);
    match image.list(path) {
        Err(ax_snapshot::Error::NotFound(_)) => Ok(!image.resolve(path, true, &[]).is_ok_and(|real| real == path)),
        listed => Ok(!listed?.is_empty()),
    }
}
