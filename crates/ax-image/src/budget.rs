//! The limits on what one image may unpack.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::Cause;

/// The limits on entries and names bound the memory that an image's tree needs.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) bytes: u64,
    pub(crate) entries: u64,
    pub(crate) name_bytes: u64,
}

impl Limits {
    /// For a layer that was within the limits when it was unpacked.
    pub(crate) const NONE: Self = Self { bytes: u64::MAX, entries: u64::MAX, name_bytes: u64::MAX };

    pub(crate) fn budget(self) -> Budget {
        Budget { bytes: self.bytes.into(), entries: self.entries.into(), name_bytes: self.name_bytes.into() }
    }
}

/// How much more an image may unpack. Layers that are unpacked at once share it.
pub(crate) struct Budget {
    bytes: AtomicU64,
    entries: AtomicU64,
    name_bytes: AtomicU64,
}

impl Budget {
    pub(crate) fn spend_bytes(&self, bytes: u64) -> Result<(), Cause> {
        let too_large = "it is larger than an image may be (64 GiB, or nine tenths of the free space); \
                         free some space or use a smaller image";
        spend(&self.bytes, bytes, too_large)
    }

    pub(crate) fn spend_entry(&self, name_bytes: usize) -> Result<(), Cause> {
        let too_many = "it has more files than an image may (2 million, with 512 MiB of names); use a smaller image";
        spend(&self.entries, 1, too_many)?;
        spend(&self.name_bytes, name_bytes as u64, too_many)
    }
}

fn spend(left: &AtomicU64, amount: u64, refusal: &str) -> Result<(), Cause> {
    let spent = left.try_update(Relaxed, Relaxed, |left| left.checked_sub(amount));
    spent.map(drop).map_err(|_| Cause::Refused(refusal.into()))
}
