//! A `sudo` for the user of a sandbox that has the host's `/usr`. The host's own belongs to the host's root, and so gives
//! nothing here. Ours is a script, and a copy of the host's `setpriv` that is setuid to the sandbox's root.

use std::fs;
use std::io;

use rustix::fs::{AtFlags, Gid, Mode, chmodat, chownat};
use rustix::mount::MountAttrFlags;

use super::host::PendingMount;
use super::{etc, mount};
use crate::identity::init_ids;
use crate::spec::{SUDO_FOLDER, Users};

/// The caller acts as the sandbox's root, and still sees the host's files. Returns None where there is no `setpriv`.
pub(super) fn prepare(users: &Users) -> io::Result<Option<PendingMount>> {
    let Ok(setpriv) = fs::read("/usr/bin/setpriv") else { return Ok(None) };
    let folder = mount::create("tmpfs", &["mode=0755"], MountAttrFlags::MOUNT_ATTR_NODEV)?;
    etc::replace(&folder, "sudo", include_bytes!("sudo.sh"))?;
    chmodat(&folder, "sudo", Mode::from_raw_mode(0o755), AtFlags::empty())?;
    etc::replace(&folder, ".setpriv", &setpriv)?;
    if !users.has_single_id {
        let group = Gid::from_raw(init_ids().to_host(users.account.ids()).1);
        chownat(&folder, ".setpriv", None, Some(group), AtFlags::empty())?;
    }
    chmodat(&folder, ".setpriv", Mode::from_raw_mode(0o4750), AtFlags::empty())?;
    mount::seal(&folder)?;
    Ok(Some(PendingMount::new(SUDO_FOLDER, folder)))
}
