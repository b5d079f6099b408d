//! The `skills` section.

use std::path::{Component, Path, PathBuf};

use ax_core::manifest::GitRepo;
use ax_core::spec::Reference;

use super::{gateway_reference, host_path, unsupported};
use crate::yaml::Field;

/// The variable that names a folder of skills if ax.yaml has no `skills_dir`.
pub const SKILLS_DIR: &str = "SKILLS_DIR";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Skills {
    /// Absolute paths of folders of skills.
    pub dirs: Vec<PathBuf>,
    pub git: Vec<SkillRepository>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SkillRepository {
    pub repository: GitRepo,
    /// The path in the repository of a skill, or of a folder of skills.
    pub path: PathBuf,
    /// The Gateway that adds the credential for a private repository.
    pub gateway: Option<Reference>,
}

impl Skills {
    pub(super) fn read(mut section: Field<'_>, folder: &Path) -> Self {
        unsupported::refuse(&mut section, unsupported::SKILLS);
        let [dirs, git] = section.keys(["dirs", "git"]);
        Self {
            dirs: dirs.items().iter().filter_map(|dir| host_path(dir, folder)).collect(),
            git: git.items().iter().filter_map(|entry| SkillRepository::read(entry, folder)).collect(),
        }
    }
}

impl SkillRepository {
    fn read(entry: &Field<'_>, folder: &Path) -> Option<Self> {
        let [repo, branch, path, gateway] = entry.keys(["repo", "branch", "path", "gateway"]);
        let plain = |text: &str| (!text.starts_with('-') && !text.contains(char::is_control)).then(|| text.to_owned());
        let branch = branch.parse("a branch, a tag or a commit", plain).unwrap_or_default();
        let path = path.parse("a folder in the repository", |text| {
            let parts = Path::new(text).components().filter(|part| *part != Component::CurDir);
            parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect::<Option<PathBuf>>()
        });
        let gateway = gateway_reference(&gateway);
        let mut url = repo.required().string()?;
        if GitRepo::is_path(&url) {
            url = host_path(&repo, folder)?.to_string_lossy().into();
        }
        let repository = GitRepo { repo: url, branch, depth: 1, ..GitRepo::default() };
        if let Err(why) = repository.remote() {
            repo.error(format_args!("cannot be cloned: {why}"));
        }
        Some(Self { repository, path: path.unwrap_or_default(), gateway })
    }
}
