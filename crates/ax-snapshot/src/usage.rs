//! Tells how much of a space each holder of snapshots has to itself.

use std::collections::{HashMap, HashSet};

use ax_core::id::{ObjectId, SnapshotId};

use crate::error::Result;
use crate::object::Kind;
use crate::{Space, pack, validate};

/// Each object with its size, and with the one holder that refers to it.
pub struct Attribution {
    space: Space,
    /// Objects are known by the start of their ids, which is enough for an estimate and takes a third of the memory.
    objects: HashMap<u64, (u32, u32)>,
}

fn short(id: ObjectId) -> u64 {
    u64::from_le_bytes(std::array::from_fn(|index| id.0[index]))
}

impl Attribution {
    /// The holder of the objects that several refer to.
    pub const SHARED: u32 = u32::MAX;

    pub fn new(space: Space) -> Result<Self> {
        space.catch_up()?;
        Ok(Self { space, objects: HashMap::new() })
    }

    /// Returns an object's size in a pack and what it refers to, or None if it is not stored.
    fn look_up(&self, id: ObjectId) -> Result<Option<(u32, Vec<ObjectId>)>> {
        let Some(location) = self.space.locate(id)? else { return Ok(None) };
        let below = match location.kind {
            Kind::Chunk => Vec::new(),
            _ => validate::references(&self.space.read(id)?.0)?,
        };
        Ok(Some((location.length + u32::try_from(pack::ROW).unwrap_or_default(), below)))
    }

    /// Notes that `holder` refers to `roots`. No object is visited more than twice by all calls together.
    pub fn claim(&mut self, holder: u32, roots: &[SnapshotId]) -> Result<()> {
        let mut pending = roots.to_vec();
        while let Some(id) = pending.pop() {
            let now = match self.objects.get(&short(id)) {
                Some((known, _)) if [holder, Self::SHARED].contains(known) => continue,
                Some(_) => Self::SHARED,
                None => holder,
            };
            if let Some((bytes, below)) = self.look_up(id)? {
                self.objects.insert(short(id), (now, bytes));
                pending.extend(below);
            }
        }
        Ok(())
    }

    pub fn bytes_by_holder(&self) -> HashMap<u32, u64> {
        let mut sums = HashMap::new();
        self.objects.values().for_each(|(holder, bytes)| *sums.entry(*holder).or_default() += u64::from(*bytes));
        sums
    }

    /// Returns how many of the bytes that `holder` has to itself `roots` reach.
    pub fn bytes_reached(&self, holder: u32, roots: &[SnapshotId]) -> Result<u64> {
        let (mut pending, mut seen, mut sum) = (roots.to_vec(), HashSet::new(), 0);
        while let Some(id) = pending.pop() {
            let is_own = self.objects.get(&short(id)).is_some_and(|(known, _)| *known == holder);
            if is_own
                && seen.insert(short(id))
                && let Some((bytes, below)) = self.look_up(id)?
            {
                sum += u64::from(bytes);
                pending.extend(below);
            }
        }
        Ok(sum)
    }
}
