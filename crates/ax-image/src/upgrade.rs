//! Takes over the images of the cache's first format, in which each was flattened and had neither owners nor a `User`.
//! They serve only the runs that were stored at that time, whose images may be nowhere else.

use std::path::Path;
use std::time::SystemTime;
use std::{fs, io};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::cache::{Cache, IMAGES, LAYERS, children, install, read_json};
use crate::image::Record;
use crate::layer::{self, ROOT};

/// The variant of such images.
pub(crate) const FLAT: &str = "flat";

#[derive(Deserialize)]
struct OldRecord {
    digest: String,
    /// `SCOPE/roots/ID`.
    root: String,
    process: Value,
}

/// Every step can be repeated, so a crash loses nothing.
pub(crate) fn run(cache: &Cache) -> io::Result<()> {
    let old = cache.dir.with_file_name("v1");
    for scope in children(&old)? {
        for name in children(&scope.join("names"))? {
            let Some(OldRecord { digest, root, process }) = read_json(&name) else { continue };
            let Some((root_scope, id)) = root.split_once("/roots/") else { continue };
            let layer = cache.path(root_scope, LAYERS, &format!("{id}-{FLAT}"));
            if old.join(&root).exists() {
                install(&layer.join(ROOT), || fs::rename(old.join(&root), layer.join(ROOT)))?;
            }
            if layer.exists() && layer::size(&layer) == 0 {
                layer::measure(&layer)?;
            }
            let record = Record {
                reference: String::new(),
                atespace: String::new(),
                digest,
                config: json!({"config": process}).to_string(),
                unpacked: Vec::new(),
                mounted: vec![cache.relative(&layer)],
                created: name.metadata()?.modified().unwrap_or(SystemTime::UNIX_EPOCH),
            };
            let file_name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            cache.write_json(
                &cache.path(&file_name(&scope), IMAGES, &format!("{}-{FLAT}", file_name(&name))),
                &record,
            )?;
        }
    }
    ax_snapshot::remove_tree(&old)
}
