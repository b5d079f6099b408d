//! Checks a whole data set, and only then sends it. The cases wait in a temporary file, so their number costs no memory.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Seek};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use ax_core::batch::{self, LONGEST_RECORD, NewCase, OwnSandbox};
use ax_core::resource::Tags;
use ax_core::selector::Labels;
use ax_core::spec::TaskSpec;
use ax_proto::v1::{CreateTaskRequest, StartBatchRequest};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use super::dataset::{self, Item};
use super::hidden::{Uploads, Use, below, check_command, write_line};
use super::{Record, VerifierFlags};
use crate::changes::{Folder, shown};
use crate::client::{Client, Document, random_id};
use crate::exit::usage;
use crate::upload::Consent;

/// A batch as flags or a manifest describe it.
pub(crate) struct Definition {
    pub(crate) each: PathBuf,
    /// The folder that the verifier's copies start from.
    pub(crate) base: PathBuf,
    pub(crate) id: Option<String>,
    pub(crate) show: Vec<String>,
    pub(crate) attempts: u32,
    pub(crate) parallel: u32,
    pub(crate) verifier: VerifierFlags,
    /// The fields that a sandbox depends on.
    pub(crate) fields: Vec<String>,
}

/// What a case's Task is made from, before its files are uploaded.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Sandbox {
    pub(crate) spec: TaskSpec,
    pub(crate) labels: Labels,
    pub(crate) dir: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct Draft {
    case: NewCase,
    /// Set if it differs from that of the case before.
    sandbox: Option<Box<Sandbox>>,
    hidden: Vec<(PathBuf, String)>,
}

/// A data set that has no mistake.
pub(crate) struct Checked {
    definition: Definition,
    drafts: File,
    /// The sandbox of the first case.
    pub(crate) first: Sandbox,
    /// Whether each case has a sandbox of its own.
    varies: bool,
    pub(crate) workspaces: BTreeSet<String>,
    /// The real paths that no agent may get.
    hidden: BTreeSet<PathBuf>,
}

/// What is kept while a data set is read.
#[derive(Default)]
struct Reading {
    count: u64,
    /// The line of each id, by its hash.
    ids: HashMap<[u8; 32], u64>,
    /// The fields that made the latest sandbox.
    values: Option<Vec<String>>,
    first: Option<Sandbox>,
    has_records: bool,
    workspaces: BTreeSet<String>,
    /// The paths that an agent gets whole.
    mounts: BTreeSet<PathBuf>,
    hidden: BTreeSet<PathBuf>,
}

impl Definition {
    /// Reads every case. `sandbox` makes a case's sandbox from its record, or from nothing for a line of text.
    pub(crate) fn check(self, sandbox: impl Fn(Option<&Record>) -> Result<Sandbox>) -> Result<Checked> {
        let is_graded = self.verifier.verify.is_some();
        let names_fields =
            self.id.is_some() || !self.show.is_empty() || !self.fields.is_empty() || self.verifier.has_fields();
        let (mut drafts, mut reading) = (BufWriter::new(tempfile::tempfile()?), Reading::default());
        let read = dataset::read(&self.each, is_graded || names_fields, |line, item| {
            write_line(&mut drafts, &self.draft(line, item, &sandbox, &mut reading)?)
        });
        read.map_err(|error| usage(format!("{error:#}")))?;
        let Reading { first, has_records, workspaces, mounts, mut hidden, .. } = reading;
        let first = first.ok_or_else(|| usage(format!("{}: there are no cases", self.each.display())))?;
        if has_records && (is_graded || !self.show.is_empty()) {
            hidden.extend(self.each.canonicalize());
        }
        for mount in mounts.iter().filter_map(|mount| mount.canonicalize().ok()) {
            if let Some(path) = below(&hidden, &mount).chain(hidden.get(&mount)).next() {
                let (mount, path) = (shown(&mount), shown(path));
                return Err(usage(format!("the mount {mount} would show the agent {path}; mount less, or move that")));
            }
        }
        let (mut drafts, varies) = (drafts.into_inner()?, has_records && !self.fields.is_empty());
        drafts.rewind()?;
        Ok(Checked { definition: self, drafts, first, varies, workspaces, hidden })
    }

    fn draft(
        &self,
        line: u64,
        item: Item,
        sandbox: &impl Fn(Option<&Record>) -> Result<Sandbox>,
        reading: &mut Reading,
    ) -> Result<Draft> {
        batch::check_size(reading.count + 1, self.attempts).map_err(anyhow::Error::msg)?;
        let (case, record) = match item {
            Item::Record(record) => (self.case(line, &record, reading)?, Some(record)),
            Item::Line(input) if self.id.is_none() && self.show.is_empty() => {
                (NewCase { line, input, ..NewCase::default() }, None)
            }
            Item::Line(_) => bail!("a line of text has no fields; name the file .jsonl or .csv"),
        };
        let values = record.iter().flat_map(|record| self.fields.iter().map(|name| record.text(name)));
        let values = Some(values.collect::<Result<Vec<_>>>()?);
        let mut own = None;
        if reading.values != values {
            let made = sandbox(record.as_ref())?;
            if let Some(problem) = made.spec.validate(&Tags { labels: made.labels.clone(), ..Tags::default() }).first()
            {
                bail!("{problem}");
            }
            record
                .iter()
                .try_for_each(|record| check_command(made.spec.command.iter().chain(&self.verifier.verify), record))?;
            let named = made.spec.workspaces.iter().map(|binding| binding.name.clone());
            reading.workspaces.extend(named.filter(|name| !name.is_empty()));
            reading.mounts.extend(made.spec.profile.mounts.iter().map(|mount| mount.path.clone()));
            reading.first.get_or_insert_with(|| made.clone());
            (reading.values, own) = (values, Some(made.into()));
        }
        let hidden = self.verifier.copies(record.as_ref(), &self.base)?;
        reading.hidden.extend(hidden.iter().map(|(path, _)| path.clone()));
        (reading.count, reading.has_records) = (reading.count + 1, record.is_some());
        Ok(Draft { case, sandbox: own, hidden })
    }

    /// A record often holds the answer, so with a verifier the agent gets only the fields that were named for it.
    fn case(&self, line: u64, record: &Record, reading: &mut Reading) -> Result<NewCase> {
        let (whole, id) = (record.json(), self.id.as_ref().map(|name| record.text(name)).transpose()?);
        ensure!(whole.len() <= LONGEST_RECORD, "it is over {} MiB; put long data in files", LONGEST_RECORD >> 20);
        if let Some(id) = &id {
            ensure!(!id.trim().is_empty(), "its id is empty");
            if let Some(earlier) = reading.ids.insert(blake3::hash(id.as_bytes()).into(), line) {
                bail!("its id {:?} is also that of line {earlier}", format!("{id:.80}"));
            }
        }
        let (input, record) = match self.verifier.verify.is_some() || !self.show.is_empty() {
            true => (record.only(&self.show)?.json(), Some(whole)),
            false => (whole, None),
        };
        Ok(NewCase { line, id, input, record, ..NewCase::default() })
    }
}

impl Checked {
    /// Uploads all files, and returns the request that starts the batch. `task` has the batch's name, and `finish`
    /// makes the last changes to each spec.
    pub(crate) async fn upload<'a, F: Fn(&mut TaskSpec)>(
        self,
        client: &'a Client,
        task: CreateTaskRequest,
        consent: Consent,
        finish: F,
    ) -> Result<impl Future<Output = Result<Document>> + use<'a, F>> {
        let Self { definition, drafts, varies, hidden, .. } = self;
        let mut uploads = Uploads::new(client, task.atespace.clone(), consent, hidden);
        let (mut cases, mut first, mut latest) = (BufWriter::new(NamedTempFile::new()?), None, None);
        for line in BufReader::new(drafts).lines() {
            let Draft { mut case, sandbox, hidden } = serde_json::from_str(&line?)?;
            if let Some(sandbox) = sandbox {
                let mut sent = send(&mut uploads, *sandbox).await?;
                finish(&mut sent.spec);
                first.get_or_insert_with(|| sent.clone());
                latest = varies.then(|| Box::new(sent));
            }
            (case.sandbox, case.hidden) = (latest.clone(), uploads.send_hidden(hidden).await?);
            write_line(&mut cases, &case)?;
        }
        let OwnSandbox { spec, labels, snapshot, folder } = first.unwrap_or_default();
        let task = CreateTaskRequest {
            labels: labels.into_iter().collect(),
            spec_json: serde_json::to_string(&spec)?,
            snapshot: snapshot.map(|snapshot| snapshot.to_string()).unwrap_or_default(),
            folder,
            idempotency_key: random_id(),
            credentials: client.credentials(),
            ..task
        };
        let request = StartBatchRequest {
            task: Some(task),
            inputs: Vec::new(),
            cases: uploads.send_cases(cases).await?,
            parallel: definition.parallel,
            attempts: definition.attempts,
            verifier: definition.verifier.request(),
        };
        Ok(async move {
            let started = client.call(async |ax| ax.start_batch(request.clone()).await).await;
            drop(uploads);
            Document::try_from(started.with_context(|| format!("nothing was run for {}", definition.each.display()))?)
        })
    }
}

async fn send(uploads: &mut Uploads<'_>, Sandbox { mut spec, labels, dir }: Sandbox) -> Result<OwnSandbox> {
    for copy in spec.profile.copies.iter_mut().filter(|copy| copy.text.is_none()) {
        copy.snapshot = Some(uploads.send(&copy.path, Use::Copy).await?);
    }
    let (snapshot, folder) = match dir {
        Some(dir) => (Some(uploads.send(&dir, Use::Workspace).await?), Folder::open(&dir)?.as_origin()),
        None => (None, String::new()),
    };
    Ok(OwnSandbox { spec, labels, snapshot, folder })
}
