//! The keys that ax can read but does not act on. No setting is ignored: each is refused here, or warned of.

use super::{Body, Manifest, Problem};
use crate::message::is_default;

/// The settings in `manifest` that nothing enforces, and that it must therefore be refused for.
pub fn unavailable(manifest: &Manifest) -> Vec<Problem> {
    let mut problems = Vec::new();
    let mut refuse = |is_used: bool, path: &str, feature: &str| {
        if is_used {
            let message = format!("this version of ax has no {feature}; remove the setting");
            problems.push(Problem { path: format!("spec.{path}"), message });
        }
    };
    match &manifest.body {
        Body::Task(task) => {
            for (index, binding) in task.workspaces.iter().enumerate() {
                refuse(!binding.goal.is_empty(), &format!("workspaces[{index}].goal"), "setup by goal");
            }
        }
        Body::Workspace(workspace) => {
            refuse(!workspace.git.is_empty(), "git", "git workspaces");
            refuse(!is_default(&workspace.setup), "setup", "setup commands");
        }
        Body::Gateway(_) | Body::Model(_) | Body::Secret(_) => {}
    }
    problems
}

/// Something that a manifest asks for and does not get, although it is accepted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Warning {
    /// One word, for a condition.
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
                !mcp.servers.is_empty(),
                "McpServersNotStarted",
                "spec.mcp.servers: ax neither starts nor connects them; a command can read them in AX_WORKSPACES_YAML",
            );
            warn(
                !skills.registries.is_empty(),
                "SkillRegistryNotQueried",
                "spec.skills.registries: ax queries no registry; put the skills under files or local",
            );
            warn(!skills.path.is_empty(), "SkillsNotInstalled", "spec.skills.path: ax puts nothing there");
        }
        Body::Task(_) | Body::Gateway(_) | Body::Model(_) | Body::Secret(_) => {}
    }
    warnings
}
