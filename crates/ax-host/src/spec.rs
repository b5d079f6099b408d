//! What a host is started from.

use ax_core::event::{Files, Memory};
use ax_core::folders::Folders;
use ax_core::id::Atespace;
use ax_core::owner::{IdMap, ROOT_IDS, System};
use ax_core::spec::{Profile, ROOT, TMP};
use ax_snapshot::Owners;

pub struct HostSpec {
    pub hostname: String,
    /// The atespace whose snapshots and images the host uses.
    pub atespace: Atespace,
    pub profile: Profile,
    /// The snapshot that each volume starts with.
    pub files: Files,
    /// What the volumes held at first. Only what differs from these counts towards the disk limit.
    pub starting_files: Files,
    pub cwd: String,
    /// Whether an image's `WorkingDir` takes the place of `cwd`.
    pub starts_in_image: bool,
    /// The digest that the profile's image is pinned to, if it is.
    pub image_digest: Option<String>,
    /// Whether the image may come from a private network, a login or a path of the machine.
    pub is_owners_image: bool,
    /// As in the run's creation.
    pub uses_image_user: bool,
    /// What an earlier start has found, if the host has users.
    pub system: Option<System>,
    /// Whether `/workspace` is a volume even where that hides files of the image.
    pub is_workspace_given: bool,
    /// Whether `/home/agent` is a workspace. If not, a host with users takes its files for copies.
    pub is_home_a_workspace: bool,
    /// Whether its main command takes the place of PID 1.
    pub has_runner: bool,
    /// The program of its main command. If that is in a mounted virtualenv, its interpreter is mounted too.
    pub program: Option<String>,
    /// The user's folders that the files came from.
    pub folders: Folders,
    /// Text files to put outside every volume, each with its path.
    pub texts: Vec<(std::path::PathBuf, String)>,
    /// Whether the gateway's authority stays out of the system's trust stores.
    pub keeps_trust_stores: bool,
    /// Whether the host should support checkpoints, if its runtime does.
    pub keeps_memory: bool,
    /// The memory to start from.
    pub memory: Option<Memory>,
}

impl HostSpec {
    /// Whether it has root and other users, and not only `agent`.
    pub fn has_users(&self) -> bool {
        self.profile.has_users(self.uses_image_user)
    }

    /// The ids that its files, and those of its image, have on this machine.
    pub fn id_map(&self) -> IdMap {
        let (uid, gid) = ax_sandbox::host_owner();
        if self.has_users() { ax_sandbox::id_map() } else { IdMap::single(uid, gid) }
    }

    /// Who owns a volume's files. Where the snapshot names nobody, that is root for the system and otherwise the user.
    pub fn owners(&self, volume: &str) -> Owners {
        let user = self.system.as_ref().filter(|_| ![ROOT, TMP].contains(&volume));
        Owners { map: self.id_map(), default: user.map_or(ROOT_IDS, |system| system.account.ids()) }
    }
}
