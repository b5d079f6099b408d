//! The limits on what one image may unpack.

use crate::error::Cause;

/// How much more an image may unpack. The limits on entries and names bound the memory that its tree needs.
#[derive(Clone, Copy)]
pub(crate) struct Budget {
    pub(crate) bytes: u64,
    pub(crate) entries: u64,
    pub(crate) name_bytes: u64,
}

impl Budget {
    pub(crate) fn spend_bytes(&mut self, bytes: u64) -> Result<(), Cause> {
        let too_large = "it is larger than an image may be (64 GiB, or nine tenths of the free space); \
                         free some space or use a smaller image";
        self.bytes = self.bytes.checked_sub(bytes).ok_or_else(|| Cause::Refused(too_large.into()))?;
        Ok(())
    }

    pub(crate) fn spend_entry(&mut self, name_bytes: usize) -> Result<(), Cause> {
        let too_many = "it has more files than an image may (2 million, with 512 MiB of names); use a smaller image";
        let left = self.entries.checked_sub(1).zip(self.name_bytes.checked_sub(name_bytes as u64));
        (self.entries, self.name_bytes) = left.ok_or_else(|| Cause::Refused(too_many.into()))?;
        Ok(())
    }
}
