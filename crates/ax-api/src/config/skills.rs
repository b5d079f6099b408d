//! The `skills` section.

use std::path::{Path, PathBuf};

use super::{host_path, lacking};
use crate::yaml::Field;

/// Names a folder of skills, where ax.yaml has no `skills_dir`.
pub const SKILLS_DIR: &str = "SKILLS_DIR";

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Skills {
    /// Absolute.
    pub dirs: Vec<PathBuf>,
}

impl Skills {
    pub(super) fn read(mut section: Field<'_>, folder: &Path) -> Self {
        lacking::refuse(&mut section, lacking::SKILLS);
        let [dirs] = section.keys(["dirs"]);
        Self { dirs: dirs.items().iter().filter_map(|dir| host_path(dir, folder)).collect() }
    }
}
