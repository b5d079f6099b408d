//! A map from ids to small values that can be read from a saved state in one piece, however many ids it has.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::message::Blob;

/// The start of an id's hash. Ids come from the run's own client, so a forged collision would mislead only its maker.
type Key = [u8; KEY_BYTES];
const KEY_BYTES: usize = 12;

/// Each value is `N` bytes.
#[derive(Debug, Clone, Default)]
pub(crate) struct IdTable<const N: usize> {
    /// What the saved state had: each key with its value, sorted.
    packed: Arc<Vec<u8>>,
    /// The changes since. `None` is a removal.
    recent: HashMap<Key, Option<[u8; N]>>,
}

fn key_of(id: &str) -> Key {
    let mut key = Key::default();
    blake3::Hasher::new().update(id.as_bytes()).finalize_xof().fill(&mut key);
    key
}

impl<const N: usize> IdTable<N> {
    const RECORD: usize = KEY_BYTES + N;

    pub(crate) fn get(&self, id: &str) -> Option<[u8; N]> {
        let key = key_of(id);
        self.recent.get(&key).copied().unwrap_or_else(|| self.find_packed(&key))
    }

    pub(crate) fn insert(&mut self, id: &str, value: [u8; N]) {
        self.recent.insert(key_of(id), Some(value));
    }

    pub(crate) fn remove(&mut self, id: &str) {
        self.recent.insert(key_of(id), None);
    }

    /// The number of ids, in a table that has each inserted once and none removed.
    pub(crate) fn len(&self) -> usize {
        self.packed.len() / Self::RECORD + self.recent.len()
    }

    /// Returns each key with its value, sorted.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let packed = self.packed.chunks_exact(Self::RECORD).filter_map(<[u8]>::split_first_chunk::<KEY_BYTES>);
        let unchanged = packed.filter(|(key, _)| !self.recent.contains_key(*key));
        let recent = self.recent.iter().filter_map(|(key, value)| Some((key, value.as_ref()?.as_slice())));
        let mut records: Vec<_> = unchanged.chain(recent).collect();
        records.sort();
        Vec::from_iter(records.into_iter().flat_map(|(key, value)| [key.as_slice(), value])).concat()
    }

    pub(crate) fn from_bytes(packed: Vec<u8>) -> Self {
        Self { packed: packed.into(), recent: HashMap::new() }
    }

    fn find_packed(&self, key: &Key) -> Option<[u8; N]> {
        let mut range = 0..self.packed.len() / Self::RECORD;
        while !range.is_empty() {
            let middle = range.start.midpoint(range.end);
            let (found, value) = self.packed[middle * Self::RECORD..].split_first_chunk::<KEY_BYTES>()?;
            match found.cmp(key) {
                std::cmp::Ordering::Less => range.start = middle + 1,
                std::cmp::Ordering::Equal => return value.first_chunk().copied(),
                std::cmp::Ordering::Greater => range.end = middle,
            }
        }
        None
    }
}

impl<const N: usize> Serialize for IdTable<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Blob(self.to_bytes()).serialize(serializer)
    }
}

impl<'de, const N: usize> Deserialize<'de> for IdTable<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::from_bytes(Blob::deserialize(deserializer)?.0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_table_acts_as_a_map_however_often_it_is_saved(steps in prop::collection::vec((0..6, 0..20_u8, any::<u8>()), 0..80)) {
            let (mut table, mut map) = (IdTable::<1>::default(), HashMap::new());
            for (kind, id, value) in steps {
                match kind {
                    0 => table = serde_json::from_value(serde_json::to_value(&table).unwrap()).unwrap(),
                    1 => _ = (table.remove(&id.to_string()), map.remove(&id)),
                    _ => _ = (table.insert(&id.to_string(), [value]), map.insert(id, [value])),
                }
                for id in 0..20 {
                    prop_assert_eq!(table.get(&id.to_string()), map.get(&id).copied());
                }
            }
        }
    }
}
