//! The keys that ax can read but does not act on. No setting is ignored: each is warned of.

use std::path::Path;

use super::{Body, Manifest};
use crate::spec::WORKSPACE;

/// The annotation that lists the other namespaces in which a Gateway's `credentialUri`s placed their Secrets.
pub const SECRET_NAMESPACES: &str = "ax.io/secret-namespaces";

/// Something that a manifest asks for and does not get, although it is accepted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Warning {
    /// The warning in one word, for use as a condition's reason.
    pub reason: &'static str,
    pub message: String,
}

pub fn warnings(manifest: &Manifest) -> Vec<Warning> {
    let mut warnings = Vec::new();
    let mut warn = |applies: bool, reason, message: &str| {
        if applies {
            warnings.push(Warning { reason, message: message.into() });
        }
    };
    match &manifest.body {
        Body::Workspace(workspace) => {
            let (mcp, skills) = (&workspace.mcp, &workspace.skills);
            warn(!mcp.registries.is_empty(), "McpRegistryNotQueried", "spec.mcp.registries: ax queries no registry");
            warn(
                !skills.registries.is_empty(),
                "SkillRegistryNotQueried",
                "spec.skills.registries: ax queries no registry; put the skills under files or local",
            );
            warn(
                skills.path.starts_with('/') && !Path::new(&skills.path).starts_with(WORKSPACE),
                "SkillsNotInstalled",
                "spec.skills.path: ax puts nothing there; name the folder of the workspace that holds the skills",
            );
        }
        Body::Gateway(_) => {
            if let Some(others) = manifest.metadata.tags.annotations.get(SECRET_NAMESPACES) {
                let message = format!(
                    "credentialUri: a Gateway reads no Secret in {others}; apply those Secrets in its own atespace \"{}\"",
                    manifest.metadata.atespace
                );
                warn(true, "SecretInOwnAtespace", &message);
            }
        }
        Body::Task(_) | Body::Sandbox(_) | Body::Model(_) | Body::Secret(_) | Body::Snapshot(_) | Body::Image(_) => {}
    }
    warnings
}
