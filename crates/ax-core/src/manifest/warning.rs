//! The keys that ax can read but does not act on. No setting is ignored: each is warned of.

use std::path::Path;

use super::{Body, Manifest};
use crate::spec::WORKSPACE;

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
        Body::Task(_)
        | Body::Sandbox(_)
        | Body::Gateway(_)
        | Body::Model(_)
        | Body::Secret(_)
        | Body::Snapshot(_)
        | Body::Image(_) => {}
    }
    warnings
}
