//! Objects that are made for one comparison and are never stored. Their chunks stay in the files that they came from.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use ax_core::id::ObjectId;

use crate::cache::lock;
use crate::error::{At, Error, Result};
use crate::object::{Kind, Object, Sink, id_of};

#[derive(Default)]
pub(crate) struct Unstored(Mutex<HashMap<ObjectId, Origin>>);

#[derive(Clone)]
enum Origin {
    Memory(Kind, Arc<[u8]>),
    File { path: Arc<Path>, offset: u64, length: usize },
}

/// Adds objects to an [`Unstored`].
pub(crate) struct UnstoredSink<'a> {
    pub(crate) objects: &'a Unstored,
    /// The file whose chunks are being added.
    pub(crate) file: Option<Arc<Path>>,
}

impl Unstored {
    pub(crate) fn read(&self, id: ObjectId) -> Option<Result<Object>> {
        let origin = lock(&self.0).get(&id)?.clone();
        Some(match origin {
            Origin::Memory(kind, body) => Ok(Object { kind, body: body.to_vec() }),
            Origin::File { path, offset, length } => {
                let mut body = vec![0; length];
                let read = File::open(&path).and_then(|file| file.read_exact_at(&mut body, offset)).at(&path);
                let chunk = Some(Object { kind: Kind::Chunk, body }).filter(|chunk| chunk.id() == id);
                read.and(chunk.ok_or_else(|| Error::Changed(path.to_path_buf())))
            }
        })
    }
}

impl UnstoredSink<'_> {
    fn record(&self, id: ObjectId, origin: Origin) -> ObjectId {
        lock(&self.objects.0).insert(id, origin);
        id
    }
}

impl Sink for UnstoredSink<'_> {
    fn add(&mut self, kind: Kind, body: &[u8]) -> Result<ObjectId> {
        Ok(self.record(id_of(kind, body), Origin::Memory(kind, body.into())))
    }

    fn add_chunk(&mut self, offset: u64, bytes: &[u8]) -> Result<ObjectId> {
        let Some(path) = self.file.clone() else { return self.add(Kind::Chunk, bytes) };
        Ok(self.record(id_of(Kind::Chunk, bytes), Origin::File { path, offset, length: bytes.len() }))
    }
}
