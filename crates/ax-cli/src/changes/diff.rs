//! Reads a comparison from the server.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Result, ensure};
use ax_proto::v1::DiffRequest;
use ax_snapshot::{Change, LARGEST_IN_PATCH};

use super::withheld::{self, RuleFiles};
use super::{listed, path_of};
use crate::client::Client;
use crate::output;
use crate::text;

/// Passes the patch to `write`, piece by piece. It fails at the end if a file was too large to be in it.
///
/// The patch must not weaken the ignore rules of any folder that has been sent, nor those of `applied_in`.
pub(crate) async fn patch(
    client: &Client,
    request: DiffRequest,
    applied_in: Option<&Path>,
    mut write: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    let (mut pieces, mut left_out) = (client.call(async |ax| ax.diff(request.clone()).await).await?, Vec::new());
    let rule_files = RuleFiles::load()?;
    while let Some(piece) = pieces.message().await? {
        if let Some(change) = &piece.change
            && let path = applied_in.unwrap_or(Path::new("")).join(path_of(&change.path))
            && rule_files.contains(&path)
        {
            applied_in.map_or(Ok(()), |folder| withheld::guard(folder, &path))?;
            withheld::guard_all()?;
        }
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

/// Prints the patch: unchanged for a program, and with control characters escaped for a terminal.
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

/// Returns the changes, without their contents.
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
