//! Writes layers entry by entry, including entries that no honest tool would write.

use std::io::Write;

use tar::{EntryType, Header};

#[derive(Clone, Copy, Debug, Default)]
pub enum Compression {
    #[default]
    Gzip,
    Zstd,
    Plain,
}

/// A tar archive. Names are written as they are given, `..` and all.
#[derive(Clone, Default)]
pub struct Layer {
    entries: Vec<u8>,
    pub(super) compression: Compression,
    owner: (u32, u32),
}

impl Layer {
    /// The mtime of every entry.
    pub const MTIME: u32 = 1_600_000_000;

    pub fn new() -> Self {
        Self::default()
    }

    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// Gives the entries that follow this uid and gid.
    pub fn owner(self, uid: u32, gid: u32) -> Self {
        Self { owner: (uid, gid), ..self }
    }

    /// Gives the next entry these extended attributes.
    pub fn xattrs(self, xattrs: &[(&str, &[u8])]) -> Self {
        let record = |(name, value): &(&str, &[u8])| {
            let rest = [format!(" SCHILY.xattr.{name}=").as_bytes(), value, b"\n"].concat();
            // The length counts its own digits.
            let length = (rest.len()..).find(|length| *length == rest.len() + length.to_string().len());
            [length.unwrap_or_default().to_string().into_bytes(), rest].concat()
        };
        self.entry(EntryType::XHeader, "pax", 0, "", &xattrs.iter().flat_map(record).collect::<Vec<_>>())
    }

    pub fn setuid(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, 0o4755, "", content.as_ref())
    }

    pub fn pipe(self, path: &str) -> Self {
        self.entry(EntryType::Fifo, path, 0o644, "", b"")
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, 0o644, "", content.as_ref())
    }

    pub fn executable(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, 0o755, "", content.as_ref())
    }

    pub fn folder(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, mode, "", b"")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, 0o777, target, b"")
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, 0o644, target, b"")
    }

    pub fn entry(mut self, kind: EntryType, path: &str, mode: u32, link: &str, content: &[u8]) -> Self {
        let mut header = Header::new_gnu();
        let fields = header.as_old_mut();
        for (field, text, long) in
            [(&mut fields.name, path, EntryType::GNULongName), (&mut fields.linkname, link, EntryType::GNULongLink)]
        {
            if text.len() > field.len() {
                self = self.entry(long, "././@LongLink", 0, "", text.as_bytes());
            }
            field.iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte);
        }
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(self.owner.0.into());
        header.set_gid(self.owner.1.into());
        header.set_mtime(Self::MTIME.into());
        header.set_size(content.len() as u64);
        header.set_cksum();
        self.entries.extend_from_slice(header.as_bytes());
        self.entries.extend_from_slice(content);
        self.entries.resize(self.entries.len().next_multiple_of(512), 0);
        self
    }

    pub fn tar(&self) -> Vec<u8> {
        [&self.entries[..], &[0; 1024]].concat()
    }

    /// Returns the archive compressed, as a registry stores it.
    pub fn blob(&self) -> Vec<u8> {
        match self.compression {
            Compression::Plain => self.tar(),
            Compression::Zstd => zstd::encode_all(&self.tar()[..], 1).expect("compress in memory"),
            Compression::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(&self.tar()).and_then(|()| encoder.finish()).expect("compress in memory")
            }
        }
    }
}
