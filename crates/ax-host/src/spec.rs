//! What a host is started from.

use ax_core::event::{Files, Memory};
use ax_core::folders::Folders;
use ax_core::id::Atespace;
use ax_core::spec::Profile;

pub struct HostSpec {
    pub hostname: String,
    /// The atespace whose snapshots and images the host uses.
    pub atespace: Atespace,
    pub profile: Profile,
    /// The snapshot that each volume starts with.
    pub files: Files,
    /// The snapshots for the lower layers of the volumes' overlays. Hosts that name the same one share its folder.
    pub lower_files: Files,
    pub cwd: String,
    /// Whether an image's `WorkingDir` takes the place of `cwd`.
    pub starts_in_image: bool,
    /// The digest that the profile's image is pinned to, if it is.
    pub image_digest: Option<String>,
    /// Whether the image may come from a private network, a login or a path of the machine.
    pub is_owners_image: bool,
    /// Whether its main command takes the place of PID 1.
    pub has_runner: bool,
    /// The program of its main command. If that is in a mounted virtualenv, its interpreter is mounted too.
    pub program: Option<String>,
    /// The user's folders that the files came from.
    pub folders: Folders,
    /// Whether the host should support checkpoints, if its runtime does.
    pub keeps_memory: bool,
    /// The memory to start from.
    pub memory: Option<Memory>,
}
