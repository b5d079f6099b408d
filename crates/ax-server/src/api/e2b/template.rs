//! What a template's name stands for: a snapshot, a built image or the default.

use ax_core::resource::Kind;
use ax_core::spec::Profile;
use ax_engine::error::Error;
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::sandbox::read_annotation;
use super::{E2b, Result, templates};

pub(super) const BASE: &str = "base";
pub(super) const USER: &str = "user";
/// The tag that a name without one has.
const DEFAULT_TAG: &str = ":default";

/// Gives an image the account that E2B's templates have, if it lacks it. It needs only a shell and the core utilities.
pub(super) const ADD_USER: &str = r#"set -e
if ! grep -q '^user:' /etc/passwd; then
  id=1000
  while grep -q "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
  id=${user_id:-$id}
  echo "user:x:$id:$id::/home/user:/bin/bash" >> /etc/passwd
  grep -q '^user:' /etc/group || echo "user:x:$id:" >> /etc/group
  [ ! -f /etc/shadow ] || echo 'user:*:::::::' >> /etc/shadow
  mkdir -p /home/user /etc/sudoers.d
  chown "$id:$id" /home/user
  echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
  chmod 440 /etc/sudoers.d/user
fi"#;

/// On a server with a single id, a command can be only root or the run's own user. So there `user` gets root's id.
const SHARE_A_SINGLE_ID: &str = r#"set -- $(cat /proc/self/uid_map); [ "$# ${3:-}" != "3 1" ] || user_id=0"#;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Template {
    #[serde(flatten)]
    pub(super) defaults: Defaults,
    /// The image or the Snapshot, the variables and the limits.
    pub(super) profile: Profile,
}

/// The part of a template that a Sandbox's spec has no key for.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Defaults {
    /// The template's name.
    pub(super) template: String,
    /// Who runs a command that names nobody. Empty for the Sandbox's own user.
    pub(super) user: String,
    /// Where a command starts that names no folder. Empty for its user's home.
    pub(super) folder: String,
    /// Scripts, each of which may be empty. Root runs `setup` once. `start` runs whenever the Sandbox begins without
    /// its earlier processes, and `ready` is then tried until it succeeds.
    pub(super) setup: String,
    pub(super) start: String,
    pub(super) ready: String,
}

impl Defaults {
    /// For an image that names no user: commands run as `user`, whom each Sandbox adds at its start.
    pub(super) fn with_added_user(self) -> Self {
        Self { user: USER.into(), setup: format!("{SHARE_A_SINGLE_ID}\n{ADD_USER}"), ..self }
    }
}

/// `NAME` and `NAME:default` are the same.
pub(super) fn without_default_tag(name: &str) -> &str {
    name.strip_suffix(DEFAULT_TAG).unwrap_or(name)
}

pub(super) fn with_tag(name: &str) -> String {
    if name.contains(':') { name.into() } else { format!("{name}{DEFAULT_TAG}") }
}

/// The name of the Snapshot for one of E2B's names, which may have any letters.
pub(super) fn snapshot_name(name: &str) -> String {
    let name = without_default_tag(name);
    match Kind::Snapshot.check_name(name) {
        Ok(()) => name.into(),
        Err(_) => format!("e2b-{:.24}", blake3::hash(name.as_bytes()).to_hex()),
    }
}

pub(super) async fn find(e2b: &E2b, account: &Account, name: &str) -> Result<Template> {
    let (name, stored) = (without_default_tag(name), snapshot_name(name));
    let mut template = if let Some(snapshot) = e2b.resources.find(&account.atespace, Kind::Snapshot, &stored).await? {
        let mut template: Template = read_annotation(&snapshot.manifest.metadata.tags).unwrap_or_default();
        template.profile.snapshot = stored;
        template
    } else if let Some(built) = templates::find(e2b, account, name).await? {
        built
    } else if name == BASE {
        base(e2b.settings.config().e2b.image.clone())
    } else {
        return Err(Error::NotFound(format!(
            "the template {name:?} was not found in atespace \"{}\". A template is a built image or a snapshot: make \
             it with `ax build -t {name} FOLDER`, or with the SDK's Template.build",
            account.atespace
        ))
        .into());
    };
    template.defaults.template = name.into();
    Ok(template)
}

fn base(image: Option<String>) -> Template {
    match image {
        None => Template { profile: Profile { user: USER.into(), ..Profile::default() }, ..Template::default() },
        Some(image) => Template {
            defaults: Defaults::default().with_added_user(),
            profile: Profile { image, ..Profile::default() },
        },
    }
}
