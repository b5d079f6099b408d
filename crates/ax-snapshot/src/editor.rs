//! Looks up and changes single entries of stored folders, and reads and stores only the pages that hold them.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use ax_core::id::{ObjectId, SnapshotId};

use crate::error::Result;
use crate::folder::{self, Builder, Entry, Folder, FolderRef, Part, Row, SMALL_FOLDER};
use crate::object::{Kind, Object, Sink};
use crate::{Batch, Space, load};

/// How many parts one generation of [`RecentParts`] holds.
const GENERATION: usize = 32;

/// New entries by name. None removes the entry.
pub(crate) type Edits = BTreeMap<OsString, Option<Entry>>;
type Edit = (OsString, Option<Entry>);

/// The parts of folders that were read or stored last. The next edit is often near the one before.
#[derive(Default)]
pub(crate) struct RecentParts {
    newer: HashMap<ObjectId, Arc<Part>>,
    older: HashMap<ObjectId, Arc<Part>>,
}

impl RecentParts {
    fn add(&mut self, id: ObjectId, part: Arc<Part>) {
        if self.newer.len() == GENERATION {
            self.age();
        }
        self.newer.insert(id, part);
    }

    fn age(&mut self) {
        self.older = std::mem::take(&mut self.newer);
    }
}

pub(crate) struct Editor<'a> {
    space: &'a Space,
    pub(crate) batch: &'a mut Batch,
    recent: &'a mut RecentParts,
}

impl<'a> Editor<'a> {
    pub(crate) fn new(space: &'a Space, batch: &'a mut Batch, recent: &'a mut RecentParts) -> Self {
        recent.age();
        Self { space, batch, recent }
    }

    pub(crate) fn root(&mut self, id: SnapshotId) -> Result<FolderRef> {
        Ok(FolderRef { id, totals: self.part(id)?.totals().checked()? })
    }

    pub(crate) fn get(&mut self, folder: &FolderRef, name: &OsStr) -> Result<Option<Entry>> {
        if folder.totals.entries == 0 {
            return Ok(None);
        }
        let mut part = self.part(folder.id)?;
        loop {
            part = match &*part {
                Part::Page(entries) => {
                    let found = entries.binary_search_by(|(other, _)| other.as_os_str().cmp(name));
                    return Ok(found.ok().map(|index| entries[index].1.clone()));
                }
                Part::Index { height, rows } => match rows.get(rows.partition_point(|row| *row.last < *name)) {
                    Some(row) => self.part_of(*height, row)?,
                    None => return Ok(None),
                },
            };
        }
    }

    /// Stores `folder`, which an earlier batch has stored, with `edits`.
    pub(crate) fn amend(&mut self, folder: &FolderRef, edits: Edits) -> Result<FolderRef> {
        if edits.is_empty() {
            return Ok(*folder);
        }
        let (top, removals) = (self.part(folder.id)?, edits.values().filter(|entry| entry.is_none()).count());
        if top.row(folder.id).count <= (SMALL_FOLDER + removals) as u64 {
            let mut whole = Folder::new();
            self.gather(&top, &mut whole)?;
            for (name, entry) in edits {
                match entry {
                    Some(entry) => whole.insert(name, entry),
                    None => whole.remove(&name),
                };
            }
            return folder::store(self, &whole);
        }
        let mut builder = Builder::default();
        self.rebuild(&mut builder, &top, &Vec::from_iter(edits))?;
        let mut amended = builder.finish(self)?;
        // All that is left may be one reused index with a single row, which a folder never has at its top.
        while let Part::Index { rows, .. } = &*self.part(amended.id)?
            && let [only] = &rows[..]
        {
            amended.id = only.id;
        }
        Ok(amended)
    }

    fn gather(&mut self, part: &Part, whole: &mut Folder) -> Result<()> {
        match part {
            Part::Page(entries) => whole.extend(entries.iter().cloned()),
            Part::Index { height, rows } => {
                for row in rows {
                    let part = self.part_of(*height, row)?;
                    self.gather(&part, whole)?;
                }
            }
        }
        Ok(())
    }

    /// Gives `builder` what `part` holds once it has `edits`, which are in order.
    fn rebuild(&mut self, builder: &mut Builder, part: &Part, mut edits: &[Edit]) -> Result<()> {
        match part {
            Part::Page(entries) => {
                let mut merged: BTreeMap<_, _> = entries.iter().map(|(name, entry)| (name, Some(entry))).collect();
                merged.extend(edits.iter().map(|(name, entry)| (name, entry.as_ref())));
                let mut kept = merged.into_iter().filter_map(|(name, entry)| Some((name, entry?)));
                kept.try_for_each(|(name, entry)| builder.push(self, name, entry))
            }
            Part::Index { height, rows } => {
                for (index, row) in rows.iter().enumerate() {
                    let own;
                    (own, edits) =
                        edits.split_at(edits.partition_point(|(name, _)| *name <= row.last || index + 1 == rows.len()));
                    if !own.is_empty() || !builder.reuse(self, usize::from(height - 1), row)? {
                        let part = self.part_of(*height, row)?;
                        self.rebuild(builder, &part, own)?;
                    }
                }
                Ok(())
            }
        }
    }

    fn part(&mut self, id: ObjectId) -> Result<Arc<Part>> {
        let part = match self.recent.newer.get(&id).or_else(|| self.recent.older.get(&id)) {
            Some(part) => part.clone(),
            None => Arc::new(load::part(self.space, id)?),
        };
        self.recent.add(id, part.clone());
        Ok(part)
    }

    fn part_of(&mut self, height: u8, row: &Row) -> Result<Arc<Part>> {
        self.part(row.id).and_then(|part| part.check(height, row).map(|()| part))
    }
}

/// It takes only the parts of folders.
impl Sink for Editor<'_> {
    fn add(&mut self, kind: Kind, body: &[u8]) -> Result<ObjectId> {
        let id = self.batch.add(kind, body)?;
        self.recent.add(id, Arc::new(Part::decode(&Object { kind, body: body.into() })?));
        Ok(id)
    }
}
