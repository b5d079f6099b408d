//! Adds objects to a space, a pack at a time.

use std::collections::HashSet;

use ax_core::id::ObjectId;

use crate::Space;
use crate::error::{Error, Result};
use crate::object::{self, Kind, Object, Sink};
use crate::pack::Draft;

/// Objects on their way into a space.
///
/// A full pack is stored at once, which bounds memory. Children come before parents, so a batch that is dropped
/// half-way leaves only complete objects.
pub struct Batch {
    space: Space,
    draft: Draft,
    drafted: HashSet<ObjectId>,
}

impl Batch {
    pub(crate) fn new(space: Space) -> Self {
        Self { space, draft: Draft::default(), drafted: HashSet::new() }
    }

    /// Verifies and adds an object in transfer form. All that it refers to must be stored or earlier in the batch.
    pub fn put(&mut self, transfer: &[u8]) -> Result<ObjectId> {
        let object = Object::decode(transfer)?;
        let id = object.id();
        if !self.has(id)? {
            for child in object.references()? {
                if !self.has(child)? {
                    return Err(Error::Missing(child));
                }
            }
            self.push(id, object.kind, transfer)?;
        }
        Ok(id)
    }

    /// Makes everything durable. If nothing was new, nothing is written.
    pub fn commit(self) -> Result<()> {
        self.space.publish(&self.draft)
    }

    fn has(&self, id: ObjectId) -> Result<bool> {
        Ok(self.drafted.contains(&id) || self.space.knows(id)?)
    }

    fn push(&mut self, id: ObjectId, kind: Kind, transfer: &[u8]) -> Result<()> {
        if self.draft.is_full() {
            self.space.publish(&self.draft)?;
            self.draft = Draft::default();
            self.drafted.clear();
        }
        self.draft.push(id, kind, transfer);
        self.drafted.insert(id);
        Ok(())
    }
}

impl Sink for Batch {
    fn add(&mut self, kind: Kind, body: &[u8]) -> Result<ObjectId> {
        let id = object::id_of(kind, body);
        if !self.has(id)? {
            self.push(id, kind, &object::encode(kind, body)?)?;
        }
        Ok(id)
    }
}
