//! `ax save`: writes a built image as an OCI archive.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ax_proto::v1::Ref;

use crate::changes::shown;
use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::{self, say};
use crate::text;

#[derive(clap::Args)]
#[command(after_help = "`--image oci:FILE` runs such an archive, and `podman load` reads it.")]
pub(super) struct Args {
    /// The name that `ax build` gave it
    image: String,
    /// The file to write, or - for standard output
    file: PathBuf,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let image =
            Ref { atespace: client.atespace(), kind: "image".into(), name: self.image.clone(), ..Ref::default() };
        let mut pieces = client.stub().await?.builds.save(image).await?.into_inner();
        if self.file == Path::new("-") {
            while let Some(piece) = pieces.message().await? {
                output::stdout(piece.data)?;
            }
            return Ok(exit::DONE);
        }
        let unwritable = || format!("cannot write {}", shown(&self.file));
        // A pipe or a device is written to, and never replaced. It may be standard output, so nothing is printed.
        if fs::metadata(&self.file).is_ok_and(|found| !found.is_file()) {
            let mut file = File::options().write(true).open(&self.file).with_context(unwritable)?;
            while let Some(piece) = pieces.message().await? {
                file.write_all(&piece.data).with_context(unwritable)?;
            }
            return Ok(exit::DONE);
        }
        let path = fs::canonicalize(&self.file).or_else(|_| std::path::absolute(&self.file))?;
        // An earlier file stays whole unless all of the new one arrives.
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path)).with_context(unwritable)?;
        while let Some(piece) = pieces.message().await? {
            file.write_all(&piece.data).with_context(unwritable)?;
        }
        file.persist(&path).map_err(|failed| failed.error).with_context(unwritable)?;
        say!("image/{} saved in {}", text::line(&self.image), shown(&self.file))?;
        Ok(exit::DONE)
    }
}
