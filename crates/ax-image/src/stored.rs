//! Built images. Each is a snapshot in its atespace's store, so every worker can read it, and layers are kept once.
//!
//! ```text
//! manifest.json, config.json
//! DIFF_ID/layer.tar    each layer, the base's too, with no compression but the store's own
//! owner-only           an empty file, if the base was one that only the server's owner could fetch
//! ```

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;

use ax_core::id::SnapshotId;
use ax_core::manifest::ImageSpec;
use ax_snapshot::{Item, Lease, Space};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::cache::{Cache, read_json};
use crate::digest::{Digest, Hashing};
use crate::error::Cause;
use crate::image::{Image, shown_process};
use crate::layer::{self, Packed};
use crate::manifest::{self, CONFIG_TYPES, Config, MAX_DOCUMENT_BYTES, MEDIA_TYPES, Manifest, ManifestNode};
use crate::scope::Audience;

const MANIFEST: &str = "manifest.json";
const CONFIG: &str = "config.json";
const ARCHIVE: &str = "layer.tar";
const OWNER_ONLY: &str = "owner-only";
/// The file in a cached layer's folder that says which snapshot its archive makes.
const STORED_AS: &str = "stored";
const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";
const BLOCK: u64 = 512;

/// A layer's archive in a snapshot store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredLayer {
    pub diff_id: String,
    pub bytes: u64,
    pub snapshot: SnapshotId,
}

pub(crate) fn write_layer(
    cache: &Cache,
    (space, lease): (&Space, &Lease),
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<StoredLayer, Cause> {
    let mut file = tempfile::tempfile_in(cache.work())?;
    let mut out = BufWriter::with_capacity(1 << 17, Hashing::new(&file));
    write(&mut out)?;
    let diff_id = out.into_inner().map_err(io::IntoInnerError::into_error)?.finish().to_string();
    let bytes = file.stream_position()?;
    file.rewind()?;
    Ok(StoredLayer { diff_id, bytes, snapshot: space.from_file(lease, ARCHIVE, &file, bytes)? })
}

/// Stores a layer of the cache, unless an earlier build has.
fn write_cached_layer(
    cache: &Cache,
    (space, lease): (&Space, &Lease),
    dir: &Path,
) -> Result<(StoredLayer, Lease), Cause> {
    if let Some(known) = read_json::<StoredLayer>(&dir.join(STORED_AS))
        && let Some(lease) = space.lease_if_stored(known.snapshot)?
    {
        return Ok((known, lease));
    }
    let mut archive = layer::repack(dir)?;
    let stored = write_layer(cache, (space, lease), |out| io::copy(&mut archive, out).map(drop))?;
    fs::write(dir.join(STORED_AS), json!(stored).to_string())?;
    Ok((stored, lease.clone()))
}

pub(crate) fn write_image(
    cache: &Cache,
    (space, lease): (&Space, &Lease),
    base: Option<&Image>,
    added: &[StoredLayer],
    mut config: Value,
) -> Result<ImageSpec, Cause> {
    let (mut layers, mut leases) = (Vec::new(), Vec::new());
    if let Some(base) = base {
        let listed = Config::parse(base.config.as_bytes(), Digest::of(&base.config), base.unpacked.len())?;
        for (dir, diff_id) in base.unpacked.iter().zip(listed.rootfs.diff_ids) {
            let (layer, lease) = write_cached_layer(cache, (space, lease), dir)?;
            if layer.diff_id != diff_id.to_string() {
                return Err(Cause::Refused(
                    "its base has changed in the cache; delete that image and build again".into(),
                ));
            }
            layers.push(layer);
            leases.push(lease);
        }
    }
    layers.extend_from_slice(added);
    let fields = config.as_object_mut().ok_or_else(|| Cause::Damaged("its config is not an object".into()))?;
    fields.entry("os").or_insert("linux".into());
    fields.entry("architecture").or_insert(manifest::architecture().into());
    let diff_ids: Vec<_> = layers.iter().map(|layer| &layer.diff_id).collect();
    fields.insert("rootfs".into(), json!({"type": "layers", "diff_ids": diff_ids}));
    let config = config.to_string();
    let diff_ids = Config::parse(config.as_bytes(), Digest::of(&config), layers.len())?.rootfs.diff_ids;
    let describe = |layer: &StoredLayer| json!({"mediaType": LAYER_TYPE, "digest": layer.diff_id, "size": layer.bytes});
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MEDIA_TYPES[1],
        "config": descriptor(CONFIG_TYPES[0], config.as_bytes()),
        "layers": layers.iter().map(describe).collect::<Value>(),
    });
    let (manifest, owner_only) = (manifest.to_string(), base.is_some_and(|base| base.audience == Audience::Owner));
    let mut files = vec![(MANIFEST, manifest.as_bytes()), (CONFIG, config.as_bytes())];
    files.extend(owner_only.then_some((OWNER_ONLY, &[][..])));
    let folders: Vec<_> = diff_ids.iter().zip(&layers).map(|(id, layer)| (id.hex(), layer.snapshot)).collect();
    Ok(ImageSpec {
        digest: Digest::of(&manifest).to_string(),
        snapshot: Some(space.from_parts(lease, &files, &folders)?),
        bytes: layers.iter().map(|layer| layer.bytes).sum(),
        owner_only,
        process: shown_process(&config),
        ..ImageSpec::default()
    })
}

fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": Digest::of(bytes), "size": bytes.len()})
}

/// Writes the stored file at `path` to `out`, and returns its size. An import may have brought the snapshot, so it is
/// refused if it is larger than `most` or is no file.
fn copy(space: &Space, snapshot: SnapshotId, path: &Path, most: u64, out: &mut dyn Write) -> Result<u64, Cause> {
    let (mut size, mut written) = (None, 0);
    let zeros = |count: u64, out: &mut dyn Write| io::copy(&mut io::repeat(0).take(count), out).map(drop);
    space.walk(snapshot, path, |item| match item {
        Item::File { size: declared, .. } if declared <= most => {
            size = Some(declared);
            Ok(())
        }
        Item::Data { offset, bytes } => {
            zeros(offset - written, out)?;
            written = offset + bytes.len() as u64;
            out.write_all(&bytes)
        }
        _ => Err(io::Error::other(format!("{path:?} of the stored image is too large, or is no file"))),
    })?;
    let size = size.unwrap_or_default();
    zeros(size - written, out)?;
    Ok(size)
}

fn document(space: &Space, snapshot: SnapshotId, name: &str) -> Result<Vec<u8>, Cause> {
    let mut bytes = Vec::new();
    copy(space, snapshot, name.as_ref(), MAX_DOCUMENT_BYTES, &mut bytes).map(|_| bytes)
}

fn read_documents(space: &Space, snapshot: SnapshotId, digest: Digest) -> Result<(Vec<u8>, Manifest, Config), Cause> {
    let text = document(space, snapshot, MANIFEST)?;
    let ManifestNode::Image(manifest) = manifest::read_node(&text, digest, 0)? else {
        return Err(Cause::Damaged("its stored manifest is an index".into()));
    };
    let config = Config::parse(&document(space, snapshot, CONFIG)?, manifest.config.digest, manifest.layers.len())?;
    Ok((text, *manifest, config))
}

/// Returns a stored image's config, and who may use the image.
pub(crate) fn read(space: &Space, snapshot: SnapshotId, digest: Digest) -> Result<(Config, Audience), Cause> {
    let is_mark = |item: &Item| matches!(item, Item::File { path, .. } if path == Path::new(OWNER_ONLY));
    let is_owners = space.list(snapshot, Path::new(""))?.iter().any(is_mark);
    Ok((read_documents(space, snapshot, digest)?.2, if is_owners { Audience::Owner } else { Audience::Atespace }))
}

/// Copies a stored layer into an anonymous file in `work`.
pub(crate) fn read_layer(space: &Space, snapshot: SnapshotId, diff_id: Digest, work: &Path) -> Result<Packed, Cause> {
    let (mut file, disk): (File, _) = (tempfile::tempfile_in(work)?, rustix::fs::statvfs(work)?);
    let room = disk.f_bavail.saturating_mul(disk.f_frsize) / 2;
    copy(space, snapshot, &Path::new(&diff_id.hex()).join(ARCHIVE), room, &mut file)?;
    file.rewind()?;
    Ok(Packed { content: Box::new(file), digest: None })
}

/// Writes a stored image as a tar archive that is an OCI layout, and that `docker load` reads too.
pub(crate) fn save(space: &Space, spec: &ImageSpec, names: [&str; 2], out: &mut dyn Write) -> Result<(), Cause> {
    let snapshot = spec.snapshot.ok_or_else(|| Cause::Refused("only a built image can be saved".into()))?;
    let (text, manifest, config) = read_documents(space, snapshot, spec.digest.parse()?)?;
    let ([familiar, whole], blob) = (names, |digest: Digest| format!("blobs/sha256/{}", digest.hex()));
    let mut entry = descriptor(MEDIA_TYPES[1], &text);
    let tag = familiar.rsplit(':').next();
    entry["annotations"] = json!({"io.containerd.image.name": whole, "org.opencontainers.image.ref.name": tag});
    let layers: Vec<_> = manifest.layers.iter().map(|layer| blob(layer.digest)).collect();
    let for_docker = json!([{"Config": blob(manifest.config.digest), "RepoTags": [familiar], "Layers": layers}]);
    let documents = [
        ("oci-layout".into(), json!({"imageLayoutVersion": "1.0.0"}).to_string().into_bytes()),
        ("index.json".into(), json!({"schemaVersion": 2, "manifests": [entry]}).to_string().into()),
        (MANIFEST.into(), for_docker.to_string().into()),
        (blob(manifest.config.digest), config.text.into()),
        (blob(Digest::of(&text)), text),
    ];
    for (name, bytes) in documents {
        append(out, &name, bytes.len() as u64, |out| Ok(out.write_all(&bytes)?))?;
    }
    for (index, layer) in manifest.layers.iter().enumerate() {
        if !layers[..index].contains(&layers[index]) {
            let path = Path::new(&layer.digest.hex()).join(ARCHIVE);
            append(out, &layers[index], layer.size, |out| copy(space, snapshot, &path, layer.size, out).map(drop))?;
        }
    }
    Ok(out.write_all(&[0; 1024])?)
}

/// Writes one file of a tar archive. The tar crate's builder wants a reader, and a snapshot is read by callbacks.
fn append(
    out: &mut dyn Write,
    name: &str,
    size: u64,
    content: impl FnOnce(&mut dyn Write) -> Result<(), Cause>,
) -> Result<(), Cause> {
    let mut header = tar::Header::new_gnu();
    header.set_path(name)?;
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header.set_cksum();
    out.write_all(header.as_bytes())?;
    content(out)?;
    Ok(io::copy(&mut io::repeat(0).take(size.next_multiple_of(BLOCK) - size), out).map(drop)?)
}
