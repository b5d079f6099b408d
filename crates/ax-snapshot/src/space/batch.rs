//! Adds objects to a space, a pack at a time.

use std::collections::HashSet;

use ax_core::id::ObjectId;

use crate::error::{Error, Result};
use crate::object::{self, Kind, Object, Sink};
use crate::pack::Draft;
use crate::{Lease, Space, validate};

/// Objects on their way into a space.
///
/// A full pack is stored at once, which bounds memory. Children come before parents, so a batch that is dropped
/// half-way leaves only complete objects.
pub struct Batch {
    space: Space,
    draft: Draft,
    drafted: HashSet<ObjectId>,
    /// Gets each object that the batch stores or finds present.
    lease: Option<Lease>,
}

impl Batch {
    pub(crate) fn new(space: Space, lease: Option<Lease>) -> Self {
        Self { space, draft: Draft::default(), drafted: HashSet::new(), lease }
    }

    /// Returns those of `ids` that have to be put, in their order. The batch can refer to the others.
    pub fn missing(&self, ids: &[ObjectId]) -> Result<Vec<ObjectId>> {
        if !ids.is_empty() {
            self.space.catch_up()?;
        }
        ids.iter().filter_map(|id| self.has(*id).map(|has| (!has).then_some(*id)).transpose()).collect()
    }

    /// Verifies and adds an object in transfer form. All that it refers to must be stored or earlier in the batch.
    pub fn put(&mut self, transfer: &[u8]) -> Result<ObjectId> {
        let object = Object::decode(transfer)?;
        let id = object.id();
        if !self.has(id)? {
            for child in validate::references(&object)? {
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

    /// Returns whether the batch can refer to an object without storing it.
    pub(crate) fn has(&self, id: ObjectId) -> Result<bool> {
        if id == crate::empty() || self.drafted.contains(&id) {
            return Ok(true);
        }
        // Both come before the lookup, or a collection could remove the object in between.
        let newly_leased = self.lease.as_ref().filter(|lease| lease.add(id));
        let has = self.space.liveness.reserve(id) && self.space.knows(id)?;
        if let Some(lease) = newly_leased.filter(|_| !has) {
            lease.remove(id);
        }
        Ok(has)
    }

    fn push(&mut self, id: ObjectId, kind: Kind, transfer: &[u8]) -> Result<()> {
        if self.draft.is_full() {
            self.space.publish(&self.draft)?;
            self.draft = Draft::default();
            self.drafted.clear();
        }
        if let Some(lease) = &self.lease {
            lease.add(id);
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
