//! Reads a comparison from the server.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use ax_proto::v1::{DiffRequest, DiffResponse, Ref};
use ax_snapshot::{Change, LARGEST_IN_PATCH};

use super::withheld::{self, RuleFiles};
use super::{identity, listed, path_of};
use crate::client::Client;
use crate::output;
use crate::text;

/// Passes the patch to `write`, piece by piece. It fails at the end if a file was too large to be in it. `applied_in` is
/// a folder in which the patch may be applied, like the one that the run was given. It must not weaken their ignore rules.
pub(crate) async fn patch(
    client: &Client,
    request: DiffRequest,
    applied_in: Option<&Path>,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    // The paths of another workspace do not start from the folder that the run was given.
    let is_whole = request.workspace.is_empty();
    if let Some(run) = request.run.as_ref().filter(|_| !is_whole) {
        guard_origin(client, run, request.at).await?;
    }
    let (mut pieces, mut left_out) = (client.call(async |ax| ax.diff(request.clone()).await).await?, Vec::new());
    let guards = Guards::new()?;
    while let Some(piece) = pieces.message().await? {
        guards.note(&piece, applied_in, is_whole)?;
        write(&piece.patch)?;
        left_out.extend(piece.change.filter(|_| piece.too_large).map(|change| change.path));
    }
    ensure!(
        left_out.is_empty(),
        "the patch is without {}: it holds no file over {} MiB, but `ax pull` and `ax cp` take any size",
        listed(left_out.iter().map(|path| path_of(path))),
        LARGEST_IN_PATCH >> 20
    );
    Ok(())
}

/// Keeps the ignore files that a run has changed from widening what its folder sends, however they get there.
pub(crate) async fn guard_origin(client: &Client, run: &Ref, at: u64) -> Result<()> {
    let request = DiffRequest { run: Some(run.clone()), at, names_only: true, ..DiffRequest::default() };
    let (mut pieces, guards) = (client.call(async |ax| ax.diff(request.clone()).await).await?, Guards::new()?);
    while let Some(piece) = pieces.message().await? {
        guards.note(&piece, None, true)?;
    }
    Ok(())
}

/// Guards the ignore files in a comparison.
struct Guards {
    rule_files: RuleFiles,
    /// The folder that the run was given, once the server has named it.
    origin: OnceLock<Option<PathBuf>>,
}

impl Guards {
    fn new() -> Result<Self> {
        Ok(Self { rule_files: RuleFiles::load()?, origin: OnceLock::new() })
    }

    fn note(&self, piece: &DiffResponse, also_in: Option<&Path>, in_origin: bool) -> Result<()> {
        let Some(change) = &piece.change else { return Ok(()) };
        if in_origin && self.origin.get().is_none() {
            let _ = self.origin.set(identity::locate(&piece.folder)?);
        }
        let origin = self.origin.get().and_then(Option::as_deref).filter(|origin| Some(*origin) != also_in);
        for folder in origin.into_iter().chain(also_in) {
            let path = folder.join(path_of(&change.path));
            if self.rule_files.contains(&path) {
                withheld::guard(folder, &path)?;
            }
        }
        Ok(())
    }
}

/// Exact for a program, and harmless for a terminal.
pub(crate) async fn print(client: &Client, request: DiffRequest) -> Result<()> {
    let for_terminal = io::stdout().is_terminal();
    let write = |bytes: &[u8]| {
        if for_terminal {
            output::stdout(coloured(&text::prose(&String::from_utf8_lossy(bytes))))
        } else {
            output::stdout(bytes)
        }
    };
    let here = std::env::current_dir().ok().filter(|_| !for_terminal);
    patch(client, request, here.as_deref(), write).await
}

fn coloured(patch: &str) -> String {
    const STYLES: [(&str, u8); 4] = [("diff ", 1), ("@@", 36), ("+", 32), ("-", 31)];
    let wanted = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let colour = |line: &str| match STYLES.iter().find(|(start, _)| wanted && line.starts_with(start)) {
        Some((_, style)) => format!("\x1b[{style}m{line}\x1b[0m"),
        None => line.into(),
    };
    patch.split('\n').map(colour).collect::<Vec<_>>().join("\n")
}

/// What changed, without contents.
pub(crate) async fn list(client: &Client, request: DiffRequest) -> Result<Vec<Change>> {
    let request = DiffRequest { names_only: true, ..request };
    let (mut pieces, mut changes) = (client.call(async |ax| ax.diff(request.clone()).await).await?, Vec::new());
    while let Some(piece) = pieces.message().await? {
        changes.extend(piece.change.map(Change::try_from).transpose()?);
    }
    Ok(changes)
}

pub(crate) fn verb(change: &Change) -> &'static str {
    match (&change.old, &change.new) {
        (None, _) => "added",
        (_, None) => "deleted",
        _ => "modified",
    }
}
