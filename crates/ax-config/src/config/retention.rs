//! How much of a run's history is kept, how long ended runs are, and where they go then.

use std::path::{Path, PathBuf};

use ax_core::keep_history::KeepHistory;
use ax_core::quantity::Span;

use crate::yaml::Field;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Retention {
    pub max_age: Option<Span>,
    /// The absolute path of the folder for archives.
    pub archive: Option<PathBuf>,
    /// Whether archives leave out the runs' files, which are then lost.
    pub drops_files: bool,
    /// The rule for the runs that have none of their own.
    pub keep_history: Option<KeepHistory>,
}

impl Retention {
    pub(super) fn read(retention: &Field<'_>, config: &Path) -> Self {
        let [max_age, archive, files, history] = retention.keys(["max_age", "archive", "files", "keep_history"]);
        let folder = |name: &str| {
            std::path::absolute(config.with_file_name(name)).ok().filter(|_| !name.is_empty() && !name.starts_with('~'))
        };
        Self {
            max_age: max_age.parse("a duration with a unit, such as 30d", |text| text.parse().ok()),
            archive: archive.parse(r#"the path of a folder ("~" is not expanded)"#, folder),
            drops_files: files.flag() == Some(false),
            keep_history: history.parse("a rule such as 10, 7d, last=10,daily=30 or all", |text| text.parse().ok()),
        }
    }
}
