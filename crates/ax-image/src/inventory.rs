//! What the cache holds, and how much disk each image takes.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ax_core::manifest::{ImageProcess, split_pin};

use crate::cache::{Cache, DOWNLOADS, IMAGES, LAYERS, TAGS, Tag, read_json};
use crate::digest::Digest;
use crate::image::{Record, shown_process};
use crate::layer;
use crate::reference::{Source, familiar};
use crate::scope::{PUBLIC, Scope};

/// An image in the cache, under one of its names.
#[derive(Clone, Debug)]
pub struct Cached {
    /// A tag or a host path that leads to it, or else a name with its digest.
    pub name: String,
    /// As [`Image::digest`](crate::Image::digest).
    pub digest: String,
    /// The disk that its layers take.
    pub bytes: u64,
    /// The part of `bytes` that no other image shares.
    pub own_bytes: u64,
    pub created: SystemTime,
    pub used: SystemTime,
    /// Whether every atespace may use it.
    pub is_public: bool,
    pub process: ImageProcess,
    /// Its records: one for each scope and for each mapping of owners.
    pub(crate) records: Vec<PathBuf>,
    /// The files of the tag `name`.
    pub(crate) tags: Vec<PathBuf>,
    pub(crate) has_other_name: bool,
}

pub(crate) struct Entry {
    pub(crate) path: PathBuf,
    pub(crate) record: Record,
    pub(crate) used: SystemTime,
}

impl Entry {
    /// Returns the digest of an image that was not built here.
    pub(crate) fn pulled_digest(&self) -> Option<Digest> {
        self.record.digest.parse().ok()
    }

    /// Whether this is the image that `source` has under the entry's digest.
    pub(crate) fn is_from(&self, source: &Source) -> bool {
        let key = self.pulled_digest().map(|digest| Digest::of(source.at(digest)).hex());
        key.zip(self.path.file_name().and_then(|name| name.to_str())).is_some_and(|(key, name)| name.starts_with(&key))
    }

    fn has_tag(&self, tag: &Tag) -> bool {
        self.pulled_digest() == Some(tag.digest) && Source::parse(&tag.reference).is_ok_and(|it| self.is_from(&it))
    }

    /// Returns the name of an image that no tag leads to.
    fn untagged_name(&self) -> String {
        let Record { reference, digest, .. } = &self.record;
        match Source::parse(reference) {
            Ok(Source::Scratch) => reference.clone(),
            Ok(_) if split_pin(digest).1.is_some() => familiar(reference),
            Ok(source) => format!("{}@{digest}", source.repository()),
            Err(_) => digest.clone(),
        }
    }
}

/// Returns the name of the scope's folder that a record or a tag lies in.
fn scope_of(path: &Path) -> &str {
    path.iter().rev().nth(2).and_then(|name| name.to_str()).unwrap_or_default()
}

pub(crate) fn is_readable(path: &Path, scope: &Scope) -> bool {
    scope.readable().any(|(_, folder)| folder == scope_of(path))
}

pub(crate) struct Inventory {
    /// The least recently used first.
    pub(crate) entries: Vec<Entry>,
    pub(crate) tags: Vec<(PathBuf, Tag)>,
    /// The size of each layer and of each unfinished download, by its path relative to the cache.
    pub(crate) sizes: HashMap<PathBuf, u64>,
}

impl Inventory {
    pub(crate) fn read(cache: &Cache) -> io::Result<Self> {
        let entry = |path: PathBuf| {
            Some(Entry { record: read_json(&path)?, used: path.metadata().ok()?.modified().ok()?, path })
        };
        let mut entries: Vec<_> = cache.all(IMAGES)?.into_iter().filter_map(entry).collect();
        entries.sort_by_key(|entry| entry.used);
        let tags = cache.all(TAGS)?.into_iter().filter_map(|path| read_json(&path).map(|tag| (path, tag))).collect();
        let layers = cache.all(LAYERS)?.into_iter().map(|dir| (cache.relative(&dir), layer::size(&dir)));
        let download = |file: PathBuf| (cache.relative(&file), file.metadata().map_or(0, |file| file.len()));
        Ok(Self { entries, tags, sizes: layers.chain(cache.all(DOWNLOADS)?.into_iter().map(download)).collect() })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.sizes.values().sum()
    }

    /// Returns the tags that lead to no image any more.
    pub(crate) fn stale_tags(&self) -> impl Iterator<Item = &PathBuf> {
        let digests: HashSet<_> = self.entries.iter().filter_map(Entry::pulled_digest).collect();
        self.tags.iter().filter(move |(_, tag)| !digests.contains(&tag.digest)).map(|(path, _)| path)
    }

    /// Returns the familiar form of each reference that leads to a cached image.
    pub(crate) fn references(&self) -> BTreeSet<String> {
        let tagged = self.tags.iter().map(|(_, tag)| &tag.reference);
        let all = tagged.chain(self.entries.iter().map(|entry| &entry.record.reference));
        all.filter(|reference| !reference.is_empty()).map(|reference| familiar(reference)).collect()
    }

    /// Returns the images that `scope` may use, oldest first.
    pub(crate) fn list(&self, scope: &Scope) -> Vec<Cached> {
        let mut users = HashMap::<&PathBuf, HashSet<&str>>::new();
        for entry in &self.entries {
            entry.record.layers().for_each(|layer| _ = users.entry(layer).or_default().insert(&entry.record.digest));
        }
        let mut tags = HashMap::<Digest, Vec<_>>::new();
        for (path, tag) in self.tags.iter().filter(|(path, _)| is_readable(path, scope)) {
            tags.entry(tag.digest).or_default().push((path, tag));
        }
        let mut rows = HashMap::<(String, &str), (Cached, HashSet<&PathBuf>)>::new();
        for entry in self.entries.iter().filter(|entry| is_readable(&entry.path, scope)) {
            let own_tags = entry.pulled_digest().and_then(|digest| tags.get(&digest)).into_iter().flatten();
            let own_tags = own_tags.filter(|(_, tag)| entry.has_tag(tag));
            let mut names: Vec<_> = own_tags.map(|(path, tag)| (familiar(&tag.reference), Some(*path))).collect();
            if names.is_empty() {
                names.push((entry.untagged_name(), None));
            }
            for (name, tag) in &names {
                let Record { digest, config, created, .. } = &entry.record;
                let new = || Cached {
                    name: name.clone(),
                    digest: digest.clone(),
                    bytes: 0,
                    own_bytes: 0,
                    created: *created,
                    used: entry.used,
                    is_public: false,
                    process: shown_process(config),
                    records: Vec::new(),
                    tags: Vec::new(),
                    has_other_name: false,
                };
                let (row, layers) = rows.entry((name.clone(), digest)).or_insert_with(|| (new(), HashSet::new()));
                row.used = entry.used;
                row.is_public |= scope_of(&entry.path) == PUBLIC;
                row.has_other_name |= names.iter().any(|(other, _)| other != name);
                row.records.push(entry.path.clone());
                row.tags.extend(tag.cloned());
                layers.extend(entry.record.layers());
            }
        }
        let size = |layer: &&PathBuf| self.sizes.get(*layer).copied().unwrap_or(0);
        let measure = |(row, layers): (Cached, HashSet<&PathBuf>)| {
            let own = layers.iter().filter(|layer| users.get(*layer).is_some_and(|users| users.len() == 1));
            Cached { bytes: layers.iter().map(size).sum(), own_bytes: own.map(size).sum(), ..row }
        };
        let mut rows: Vec<_> = rows.into_values().map(measure).collect();
        rows.sort_by(|one, other| (one.created, &one.name).cmp(&(other.created, &other.name)));
        rows
    }
}
