//! A blob on its way to disk. What has arrived stays there, so a later try or a later pull asks only for the rest.

use std::fs::{self, File};
use std::io::{self, SeekFrom};
use std::path::Path;

use reqwest::StatusCode;
use reqwest::header::CONTENT_RANGE;
use sha2::{Digest as _, Sha256};
use tokio::io::{AsyncSeekExt, AsyncWriteExt, BufWriter};

use crate::blocking::blocking;
use crate::digest::{Digest, Hashing};
use crate::error::Cause;
use crate::manifest::Descriptor;
use crate::registry::Registry;
use crate::retry::Failures;

struct Download {
    file: BufWriter<tokio::fs::File>,
    size: u64,
    hasher: Sha256,
    /// Whether the bytes have come from more than one response.
    is_pieced: bool,
}

/// Completes the file at `path`, and verifies it. `received` is told how many bytes it has.
pub(crate) async fn download(
    registry: &Registry,
    blob: &Descriptor,
    path: &Path,
    received: impl Fn(u64),
) -> Result<(), Cause> {
    let mut download = Download::open(path).await?;
    let (mut failures, mut most, mut may_start_over) = (Failures::default(), download.size, true);
    loop {
        let result = download.finish(registry, blob, &received).await;
        download.file.flush().await?;
        match result {
            Ok(()) => return Ok(()),
            Err(Cause::Damaged(_)) if download.is_pieced && may_start_over => {
                may_start_over = false;
                download.clear().await?;
            }
            Err(cause @ Cause::Damaged(_)) => return fs::remove_file(path).map_err(Into::into).and(Err(cause)),
            Err(Cause::Unavailable(_)) if download.size > most => {
                (failures, most) = (Failures::default(), download.size)
            }
            Err(cause) => registry.wait(&mut failures, cause).await?,
        }
    }
}

impl Download {
    async fn open(path: &Path) -> Result<Self, Cause> {
        let path = path.to_owned();
        blocking(move || {
            path.parent().map(fs::create_dir_all).transpose()?;
            let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            let mut earlier = Hashing::new(&file);
            let (size, hasher) = (io::copy(&mut earlier, &mut io::sink())?, earlier.into_hasher());
            Ok(Self { file: BufWriter::with_capacity(1 << 20, file.into()), size, hasher, is_pieced: false })
        })
        .await
    }

    async fn clear(&mut self) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(0)).await?;
        (self.size, self.hasher, self.is_pieced) = (0, Sha256::new(), false);
        self.file.get_ref().set_len(0).await
    }

    async fn finish(&mut self, registry: &Registry, blob: &Descriptor, received: impl Fn(u64)) -> Result<(), Cause> {
        let Descriptor { digest, size: promised, .. } = *blob;
        self.is_pieced |= self.size > 0;
        if self.size < promised {
            let mut response = registry.open_blob(digest, self.size).await?;
            let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
            let goes_on = range.is_some_and(|range| range.starts_with(&format!("bytes {}-", self.size)));
            match response.status() {
                StatusCode::OK => self.clear().await?,
                StatusCode::PARTIAL_CONTENT if goes_on => {}
                _ => return Err(Cause::Damaged(format!("the registry sent the wrong part of {digest}"))),
            }
            let is_all = response.status() == StatusCode::OK && response.content_length().is_some();
            while self.size <= promised
                && let Some(chunk) = registry.transport.chunk(&mut response).await?
            {
                self.hasher.update(&chunk);
                self.file.write_all(&chunk).await?;
                self.size += chunk.len() as u64;
                received(self.size);
            }
            if self.size < promised && !is_all {
                return Err(Cause::Unavailable(format!("the download of {digest} broke off")));
            }
        }
        if self.size != promised {
            Err(Cause::Damaged(format!("{digest} does not have the {promised} bytes that the manifest says")))
        } else if Digest::from(self.hasher.clone()) != digest {
            Err(Cause::Damaged(format!("what the registry sent does not match the digest {digest}")))
        } else {
            Ok(())
        }
    }
}
