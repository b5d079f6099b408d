//! The servers that `ax ctx` has stored. The file is in `AX_HOME`, which no sandbox can see.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context as _, Result};
use ax_config::home::{Home, create_private};
use ax_core::id::Atespace;
use serde::{Deserialize, Serialize};

use super::{Access, Remote, variable};
use crate::exit::usage;

/// The name of the context for the user's own server.
pub(crate) const LOCAL: &str = "local";
const FILE: &str = "contexts.json";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Contexts {
    /// The name of the chosen context, or `None` for the local server.
    pub(crate) current: Option<String>,
    pub(crate) contexts: BTreeMap<String, Context>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Context {
    pub(crate) server: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) atespace: Option<Atespace>,
    #[serde(flatten)]
    pub(crate) access: Access,
}

impl Contexts {
    pub(crate) fn load() -> Result<Self> {
        let path = Home::root()?.join(FILE);
        let read = match std::fs::read_to_string(&path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                return Ok(Self::default());
            }
            read => read.and_then(|text| Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)),
        };
        read.with_context(|| format!("cannot read {}", path.display()))
    }

    /// Changes the stored contexts under a lock. If `change` or the write fails, the file stays as it was.
    pub(crate) fn edit(change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let root = Home::root()?;
        create_private(&root)?;
        let lock = File::create(root.join("contexts.lock"))?;
        lock.lock()?;
        let mut contexts = Self::load()?;
        change(&mut contexts)?;
        let (path, draft) = (root.join(FILE), root.join("contexts.new"));
        let write = || {
            let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
            writeln!(file, "{}", serde_json::to_string_pretty(&contexts)?)?;
            file.sync_all()?;
            std::fs::rename(&draft, &path)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    pub(crate) fn in_use(&self) -> String {
        variable("AX_CONTEXT").or_else(|| self.current.clone()).unwrap_or_else(|| LOCAL.into())
    }

    /// Returns the server that the context `name` stands for, or `None` for the local server.
    pub(crate) fn find(&self, name: &str) -> Result<Option<Remote>> {
        let Some(Context { server, atespace, access }) = self.contexts.get(name) else {
            let known = Vec::from_iter([LOCAL].into_iter().chain(self.contexts.keys().map(String::as_str))).join(", ");
            let unknown = || usage(format!("there is no context {name:?}; use one of {known}, or `ax ctx add` it"));
            return if name == LOCAL { Ok(None) } else { Err(unknown()) };
        };
        Ok(Some(Remote { server: server.parse()?, atespace: atespace.clone(), access: access.clone().or_variables() }))
    }
}
