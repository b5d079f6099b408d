//! The files that only a verifier may see: sending them, and keeping them out of what the agent gets.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{BufWriter, Write};
use std::ops::Bound;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ax_core::batch::NewCase;
use ax_core::event::HiddenCopy;
use ax_core::id::SnapshotId;
use ax_core::quantity::Span;
use ax_proto::v1::{Ref, Verifier};
use ax_snapshot::{git_output, git_reader};
use tempfile::NamedTempFile;

use super::{Record, fields};
use crate::changes::{bytes_of, listed, path_of, shown};
use crate::client::Client;
use crate::exit::usage;
use crate::output::note;
use crate::upload::{Consent, Upload, upload};

#[derive(clap::Args, Clone, Default)]
pub(crate) struct VerifierFlags {
    /// Grade each attempt with this shell command, in a fresh sandbox on its last files. The score is the number in
    /// /logs/verifier/reward.txt, or else 1 for exit code 0 and 0 for any other
    #[arg(long, value_name = "CMD")]
    pub(crate) verify: Option<String>,
    /// A file or folder that only the verifier gets, at the absolute path DEST. Both may have {{field}}
    #[arg(long, value_name = "SRC:DEST", requires = "verify", value_parser = copy)]
    pub(crate) verify_copy: Vec<(String, String)>,
    /// The verifier's time limit [default: 1h]
    #[arg(long, value_name = "DURATION", requires = "verify")]
    pub(crate) verify_timeout: Option<Span>,
}

fn copy(text: &str) -> Result<(String, String)> {
    let parts = text.rsplit_once(':').filter(|(source, to)| !source.is_empty() && to.starts_with('/'));
    let (source, to) = parts.context("write it as SRC:DEST, with an absolute DEST such as /tests")?;
    Ok((source.into(), to.into()))
}

impl VerifierFlags {
    pub(crate) fn request(&self) -> Option<Verifier> {
        let timeout = self.verify_timeout.as_ref().map(ToString::to_string).unwrap_or_default();
        self.verify.clone().map(|command| Verifier { command, timeout })
    }

    pub(super) fn has_fields(&self) -> bool {
        self.verify_copy.iter().any(|(source, to)| fields::has_any(source) || fields::has_any(to))
    }

    /// One case's copies, each as a real path of this machine and a path in the sandbox.
    pub(super) fn copies(&self, record: Option<&Record>, base: &Path) -> Result<Vec<(PathBuf, String)>> {
        let fill = |(source, to): &(String, String)| {
            let (source, mut to) = match record {
                Some(record) => (fields::fill_path(source, record, base, &[])?, fields::fill(to, record, &[])?),
                None => (base.join(source), to.clone()),
            };
            ensure!(to.split('/').all(|name| name != ".."), "a verifier's copy cannot go to {to:?}, which has \"..\"");
            let real = source.canonicalize().with_context(|| format!("cannot read {}", shown(&source)))?;
            if to.ends_with('/') && !real.is_dir() {
                to += &source.file_name().unwrap_or_default().to_string_lossy();
            }
            Ok((real, to))
        };
        self.verify_copy.iter().map(fill).collect()
    }
}

/// Refuses a command that names a field of `record`. It would get the braces, and every attempt would go wrong.
pub(super) fn check_command<'a>(words: impl IntoIterator<Item = &'a String>, record: &Record) -> Result<()> {
    if let Some(name) = words.into_iter().flat_map(|word| fields::names(word)).find(|name| record.find(name).is_some())
    {
        bail!(
            "a field never becomes part of a command, so {{{{{name}}}}} would stay as it is; read it from the JSON in \
             $AX_INPUT, or give it as a variable, as with --env 'VALUE={{{{{name}}}}}'"
        );
    }
    Ok(())
}

/// Uploads each path once, and keeps all of them on the server until this is dropped.
pub(super) struct Uploads<'a> {
    client: &'a Client,
    atespace: String,
    consent: Consent,
    /// The real paths that no agent may get.
    hidden: BTreeSet<PathBuf>,
    sent: HashMap<(PathBuf, Use), SnapshotId>,
    keeper: Option<Upload>,
    has_told: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Use {
    /// `--dir`, which follows the ignore rules.
    Workspace,
    Copy,
    Hidden,
}

/// The paths of `hidden` that are in `folder`.
pub(super) fn below<'a>(hidden: &'a BTreeSet<PathBuf>, folder: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
    let later = hidden.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
    later.take_while(move |path| path.starts_with(folder))
}

impl<'a> Uploads<'a> {
    pub(super) fn new(client: &'a Client, atespace: String, consent: Consent, hidden: BTreeSet<PathBuf>) -> Self {
        Self { client, atespace, consent, hidden, sent: HashMap::new(), keeper: None, has_told: false }
    }

    pub(super) async fn send(&mut self, path: &Path, used_as: Use) -> Result<SnapshotId> {
        if let Some(snapshot) = self.sent.get(&(path.into(), used_as)) {
            return Ok(*snapshot);
        }
        let left_out = if used_as == Use::Hidden { Vec::new() } else { self.hidden_in(&path.canonicalize()?) };
        self.client.keep_out(left_out);
        let sent = upload(self.client, self.atespace.clone(), path, used_as != Use::Workspace, self.consent).await;
        self.client.keep_out(Vec::new());
        let snapshot = self.keep(sent?).await?;
        self.sent.insert((path.into(), used_as), snapshot);
        Ok(snapshot)
    }

    async fn keep(&mut self, upload: Upload) -> Result<SnapshotId> {
        let snapshot = upload.snapshot.parse()?;
        match &mut self.keeper {
            Some(keeper) => keeper.keep(upload).await?,
            None => self.keeper = Some(upload),
        }
        Ok(snapshot)
    }

    /// The hidden paths in `folder`, and each `.git` there from which one of them could be read.
    fn hidden_in(&mut self, folder: &Path) -> Vec<PathBuf> {
        let (mut paths, mut repositories) = (Vec::new(), BTreeMap::<&Path, Vec<&Path>>::new());
        for path in below(&self.hidden, folder) {
            let above = path.ancestors().skip(1).take_while(|above| above.starts_with(folder));
            for top in above.filter(|above| above.join(".git").exists()) {
                repositories.entry(top).or_default().extend(path.strip_prefix(top));
            }
            paths.push(path.clone());
        }
        let tracking = repositories.iter().filter(|(top, paths)| is_in_git(top, paths));
        paths.splice(..0, Vec::from_iter(tracking.map(|(top, _)| top.join(".git"))));
        if !paths.is_empty() && !std::mem::replace(&mut self.has_told, true) {
            let names = listed(paths.iter().map(|path| path.strip_prefix(folder).unwrap_or(path)));
            note!("Left out of the agent's files, since they hold what only the verifier may see: {names}.");
        }
        paths
    }

    /// Uploads a file of [`NewCase`]s, and returns its snapshot in hex.
    pub(super) async fn send_cases(&mut self, cases: BufWriter<NamedTempFile>) -> Result<String> {
        let file = cases.into_inner()?;
        let sent = upload(self.client, self.atespace.clone(), file.path(), true, Consent::ANY_SIZE).await?;
        Ok(self.keep(sent).await?.to_string())
    }

    pub(super) async fn send_hidden(&mut self, copies: Vec<(PathBuf, String)>) -> Result<Vec<HiddenCopy>> {
        let mut sent = Vec::new();
        for (path, to) in copies {
            sent.push(HiddenCopy { to, snapshot: self.send(&path, Use::Hidden).await? });
        }
        Ok(sent)
    }
}

/// Whether the index or the history of the repository at `top` has one of `paths`. If git cannot tell, it may.
fn is_in_git(top: &Path, paths: &[&Path]) -> bool {
    let lines = paths.iter().flat_map(|path| [bytes_of(path), b"\n".into()]);
    let asked = [b"--\n".into()].into_iter().chain(lines).collect::<Vec<Vec<u8>>>().concat();
    let history =
        ["--literal-pathspecs", "rev-list", "--max-count=1", "--all", "--reflog", "--full-history", "--stdin"];
    let is_asked = |file: &[u8]| paths.iter().any(|path| path_of(file).starts_with(path));
    let index = git_output(git_reader(top).args(["ls-files", "-z"]), b"");
    !index.is_ok_and(|files| !files.split(|byte| *byte == 0).any(is_asked))
        || !git_output(git_reader(top).args(history), &asked).is_ok_and(|commit| commit.is_empty())
}

pub(super) fn write_line(file: &mut impl Write, value: &impl serde::Serialize) -> Result<()> {
    serde_json::to_writer(&mut *file, value)?;
    file.write_all(b"\n").context("cannot write a temporary file")
}

/// Uploads new copies for each case of a stored batch. Returns the `cases` of the request, which is empty if `flags`
/// name no copy, and what keeps the uploads.
pub(crate) async fn upload_for_regrading<'a>(
    client: &'a Client,
    batch: &Ref,
    flags: &VerifierFlags,
) -> Result<(String, impl Sized + use<'a>)> {
    let mut uploads = Uploads::new(client, client.atespace(), Consent::ANY_SIZE, BTreeSet::new());
    let (mut responses, base) =
        (client.call(async |ax| ax.read_cases(batch.clone()).await).await?, std::env::current_dir()?);
    let (mut cases, mut line) = (BufWriter::new(NamedTempFile::new()?), 0);
    while let Some(response) = responses.message().await? {
        for input in response.records {
            let record = serde_json::from_str::<Record>(&input).ok();
            let checked = record.iter().try_for_each(|record| check_command(&flags.verify, record));
            line += 1;
            let copies = checked.and_then(|()| flags.copies(record.as_ref(), &base));
            let copies = copies.map_err(|why| usage(format!("case {line} of {}: {why:#}", batch.name)))?;
            if copies.is_empty() {
                return Ok((String::new(), uploads));
            }
            write_line(
                &mut cases,
                &NewCase { line, input, hidden: uploads.send_hidden(copies).await?, ..NewCase::default() },
            )?;
        }
    }
    Ok((uploads.send_cases(cases).await?, uploads))
}
