//! The Sandboxes that one `ax mcp` has made. A call can name no other run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_proto::v1::command_result::End;
use ax_proto::v1::file_item::Kind as Item;
use ax_proto::v1::write_file_request::{Open, Request};
use ax_proto::v1::{CreateTaskRequest, DiffRequest, ExecRequest, ForkRequest, ReadFilesRequest, Ref, WriteFileRequest};
use tokio::sync::{Mutex, OnceCell};
use tokio_util::sync::CancellationToken;

use super::command::{self, Ran};
use super::tools::{Action, Answer, Call, DEFAULT_TIMEOUT, MAIN, page};
use crate::changes::{Folder, diff};
use crate::client::{Client, Document, milliseconds, random_id};
use crate::profile::SandboxFlags;
use crate::status::{has_code, is_missing};
use crate::upload::{Consent, push};

const LARGEST_TEXT: usize = 16 << 20;
const PIECE_BYTES: usize = 1 << 20;
const LONGEST_NAME: usize = 40;
/// Redirects standard error to standard output, so that their lines stay in order.
const JOIN: &str = "exec 2>&1;";
const UNKNOWN: &str = "Outcome unknown: the command was cut off, and may have reached the network. Its changes to \
    files were undone.";

pub(super) struct Sandboxes<'a> {
    client: &'a Client,
    flags: &'a SandboxFlags,
    folder: Option<Folder>,
    /// The name of the main Sandbox. The names of the forks start with it.
    pub(super) prefix: String,
    /// The first call creates this, so an assistant that makes no call leaves nothing behind.
    main: OnceCell<Rc<Sandbox>>,
    forks: RefCell<BTreeMap<String, Rc<Sandbox>>>,
}

struct Sandbox {
    run: Ref,
    /// The seq at the start, and after each step. A call holds the lock, so calls on one sandbox keep their order.
    steps: Mutex<Vec<u64>>,
    /// While a command runs, the seq to rewind to in order to undo it.
    before_command: Cell<Option<u64>>,
}

impl Sandbox {
    fn new(document: &Document, steps: Vec<u64>) -> Rc<Self> {
        Rc::new(Self { run: document.pinned(), steps: Mutex::new(steps), before_command: None.into() })
    }
}

impl<'a> Sandboxes<'a> {
    pub(super) fn new(client: &'a Client, flags: &'a SandboxFlags) -> Result<Self> {
        let (folder, prefix) =
            (flags.dir.as_deref().map(Folder::open).transpose()?, format!("mcp-{}", &random_id()[24..]));
        Ok(Self { client, flags, folder, prefix, main: OnceCell::new(), forks: RefCell::default() })
    }

    pub(super) async fn answer(&self, Call { sandbox, action }: Call, cancelled: &CancellationToken) -> Result<Answer> {
        let sandbox = self.find(&sandbox).await?;
        let mut steps = sandbox.steps.lock().await;
        ensure!(!cancelled.is_cancelled(), "the call was cancelled");
        let text = match action {
            Action::Run { command: line, timeout_seconds } => {
                ensure!(!line.trim().is_empty(), "the command is empty");
                let seconds = timeout_seconds.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_TIMEOUT);
                return self.run(&sandbox, &mut steps, &line, Duration::from_secs(seconds), cancelled).await;
            }
            Action::WriteFile { path, content } => {
                ensure!(content.len() < LARGEST_TEXT, "the content is over the limit of 16 MiB for one message");
                let notes = self.push_edits(&sandbox).await?;
                steps.push(self.write(&sandbox, &path, &content).await?);
                format!("[Step {}: written.{notes}]", steps.len() - 1)
            }
            Action::ReadFile { path, first_line } => page(&self.read(&sandbox, &path).await?, first_line),
            Action::Diff { against, first_line } => page(&self.diff(&sandbox, against).await?, first_line),
            Action::Fork { name, step } => self.fork(&sandbox, &steps, name, step).await?,
            Action::Rewind { step } => {
                let seq = self.client.rewind(&sandbox.run, seq_of(&steps, step)?).await?;
                steps.push(seq);
                format!("[Step {}: the files are as after step {step}, and no process runs.]", steps.len() - 1)
            }
        };
        Ok(Answer::success(text))
    }

    /// Undoes the commands that still run, and ends the Sandboxes, so that no background process outlives the MCP
    /// client. Their logs and files stay.
    pub(super) async fn end(&self) -> Result<()> {
        let all: Vec<_> = self.forks.borrow().values().chain(self.main.get()).cloned().collect();
        let end = async |sandbox: &Rc<Sandbox>| {
            self.undo_command(sandbox).await?;
            self.client.extend(&sandbox.run, &Span::from(Duration::from_millis(1))).await
        };
        for ended in futures::future::join_all(all.iter().map(end)).await {
            match ended {
                // The user has deleted or cancelled it.
                Err(error) if is_missing(&error) || has_code(&error, tonic::Code::FailedPrecondition) => {}
                ended => drop(ended?),
            }
        }
        Ok(())
    }

    async fn find(&self, name: &str) -> Result<Rc<Sandbox>> {
        if name == MAIN {
            return self.main.get_or_try_init(|| self.create()).await.cloned();
        }
        let forks = self.forks.borrow();
        forks.get(name).cloned().with_context(|| {
            let known: Vec<_> = [MAIN].into_iter().chain(forks.keys().map(String::as_str)).collect();
            format!("there is no sandbox {name:?}, only {}; `fork` makes one", known.join(", "))
        })
    }

    async fn create(&self) -> Result<Rc<Sandbox>> {
        let mut files = self.flags.send(self.client, self.flags.dir.as_deref()).await?;
        // `--timeout` limits each command, and not the Sandbox's life.
        files.profile.budget.timeout = None;
        let request = CreateTaskRequest {
            atespace: self.client.atespace(),
            name: self.prefix.clone(),
            labels: self.flags.labels(),
            spec_json: serde_json::to_string(&files.profile)?,
            snapshot: files.snapshot.clone(),
            folder: files.folder.clone(),
            // If the Sandbox cannot start, a later call learns the cause again, and not that the name is taken.
            idempotency_key: self.prefix.clone(),
            ..CreateTaskRequest::default()
        };
        let created = self.client.call(async |ax| ax.sandboxes.create(request.clone()).await).await?;
        let created = Document::try_from(created)?;
        Ok(Sandbox::new(&created, vec![created.last_seq]))
    }

    /// Merges in the edits of the user's folder, and returns what the model should know of that.
    async fn push_edits(&self, sandbox: &Sandbox) -> Result<String> {
        let mut notes = String::new();
        // Only the main sandbox gets the user's edits, because a fork should keep the files that it started with.
        if let Some(folder) = self.folder.as_ref().filter(|_| sandbox.run.name == self.prefix) {
            // A flag that was set once in the assistant's settings is not consent to what an agent changes later.
            let (pushed, withheld) = push::push_quietly(self.client, &sandbox.run, folder, Consent::default()).await?;
            if !pushed.conflicts.is_empty() {
                let names = push::names(&pushed.conflicts);
                notes = format!(" The user's edits of {names} conflict with the sandbox's, and were left out.");
            }
            if !withheld.is_empty() {
                notes += " Files that were ignored before are still left out, though the ignore rules have changed.";
            }
        }
        Ok(notes)
    }

    async fn run(
        &self,
        sandbox: &Sandbox,
        steps: &mut Vec<u64>,
        line: &str,
        timeout: Duration,
        cancelled: &CancellationToken,
    ) -> Result<Answer> {
        let profile = self.flags.profile();
        let timeout = profile.budget.timeout.as_ref().map_or(timeout, |limit| timeout.min(limit.duration()));
        let request = ExecRequest {
            run: Some(sandbox.run.clone()),
            script: format!("{JOIN} {line}"),
            timeout_milliseconds: milliseconds(timeout),
            ..ExecRequest::default()
        };
        let (mut notes, step) = (self.push_edits(sandbox).await?, steps.len());
        let Ran { result, seq, printed, .. } = loop {
            sandbox.before_command.set(Some(self.client.get(&sandbox.run).await?.last_seq));
            let Some(ran) = cancelled.run_until_cancelled(command::run(self.client, request.clone())).await else {
                self.undo_command(sandbox).await?;
                bail!("the call was cancelled");
            };
            if !ran.as_ref().is_ok_and(|ran| ran.reconnected && ran.result.end() == End::Interrupted) {
                sandbox.before_command.set(None);
                break ran?;
            }
            // The server crashed. Without a network, the command's only effects were on files, so it can run again.
            let undone = self.undo_command(sandbox).await?;
            notes += " The server restarted, so earlier background processes are gone.";
            if profile.has_network() {
                steps.extend(undone);
                return Ok(Answer::failure(format!("{UNKNOWN}\n[Step {step}.{notes}]")));
            }
        };
        steps.push(seq);
        if !result.unsaved.is_empty() {
            notes += &format!(" Its files could not be saved: {}.", result.unsaved);
        }
        let end = match result.end() {
            End::Exited => format!("exit code {}", result.exit_code),
            End::TimedOut => format!("killed at its timeout of {}", Span::from(timeout)),
            End::NotStarted | End::Interrupted | End::Unspecified => result.message.clone(),
        };
        let text = format!("{}\n[Step {step}: {end}.{notes}]", printed.text().trim_end());
        let is_error = result.end() != End::Exited || result.exit_code != 0 || !result.unsaved.is_empty();
        Ok(Answer { text: text.trim_start_matches('\n').into(), is_error })
    }

    /// Stops and undoes the latest command, if that has not finished. Returns the seq of the rewind.
    async fn undo_command(&self, sandbox: &Sandbox) -> Result<Option<u64>> {
        let Some(before) = sandbox.before_command.get() else { return Ok(None) };
        let undone = self.client.rewind(&sandbox.run, before).await;
        sandbox.before_command.set(None);
        undone.map(Some)
    }

    async fn write(&self, sandbox: &Sandbox, path: &str, content: &str) -> Result<u64> {
        let open = Request::Open(Open {
            run: Some(sandbox.run.clone()),
            id: random_id(),
            path: path.into(),
            ..Open::default()
        });
        let data = content.as_bytes().chunks(PIECE_BYTES).map(|piece| Request::Data(piece.into()));
        let requests = [open].into_iter().chain(data).chain([Request::End(true)]);
        let requests: Vec<_> = requests.map(|request| WriteFileRequest { request: Some(request) }).collect();
        Ok(self
            .client
            .call(async |ax| ax.sandboxes.write_file(futures::stream::iter(requests.clone())).await)
            .await?
            .seq)
    }

    async fn read(&self, sandbox: &Sandbox, path: &str) -> Result<String> {
        let ask = async |listing| {
            let request = ReadFilesRequest { run: Some(sandbox.run.clone()), path: path.into(), at: 0, listing };
            self.client.call(async |ax| ax.read_files(request.clone()).await).await
        };
        let mut items = ask(false).await?;
        let first = items.message().await?.context("the server sent no files")?;
        let mut bytes = Vec::new();
        match first.kind() {
            Item::Link => bail!("{path} is a link to {}", String::from_utf8_lossy(&first.data)),
            Item::Folder => {
                items = ask(true).await?;
                while let Some(item) = items.message().await? {
                    bytes.extend([&item.path[..], if item.kind() == Item::Folder { b"/\n" } else { b"\n" }].concat());
                }
            }
            _ => {
                let size = usize::try_from(first.position).ok().filter(|size| *size <= LARGEST_TEXT);
                bytes.resize(
                    size.with_context(|| format!("{path} is over 16 MiB; look at a part of it with `run`"))?,
                    0,
                );
                while let Some(piece) = items.message().await? {
                    let place = bytes.iter_mut().skip(piece.position.try_into()?);
                    place.zip(piece.data).for_each(|(place, byte)| *place = byte);
                }
                ensure!(!bytes.contains(&0), "{path} is not text; look at it with `run`");
            }
        }
        Ok(String::from_utf8_lossy(&bytes).into())
    }

    async fn diff(&self, sandbox: &Sandbox, against: Option<String>) -> Result<String> {
        let request = match (against, &self.folder) {
            (Some(other), _) => {
                DiffRequest { from: Some(self.find(&other).await?.run.clone()), ..DiffRequest::default() }
            }
            // This leaves out the edits that came from the user's folder.
            (None, Some(folder)) => folder.unpulled().await?,
            (None, None) => DiffRequest::default(),
        };
        let request = DiffRequest { run: Some(sandbox.run.clone()), ..request };
        let mut patch = Vec::new();
        diff::patch(self.client, request, self.folder.as_ref().map(|folder| folder.path.as_path()), |piece| {
            patch.extend_from_slice(piece);
            ensure!(
                patch.len() <= LARGEST_TEXT,
                "the patch is over 16 MiB; `ax pull sandbox/{}` takes any size",
                sandbox.run.name
            );
            Ok(())
        })
        .await?;
        Ok(if patch.is_empty() { "No file differs.".into() } else { String::from_utf8_lossy(&patch).into() })
    }

    async fn fork(&self, source: &Sandbox, steps: &[u64], name: String, step: Option<usize>) -> Result<String> {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        ensure!(
            is_plain && (1..=LONGEST_NAME).contains(&name.len()),
            "a name has 1 to {LONGEST_NAME} letters, digits, - and _"
        );
        ensure!(name != MAIN && !self.forks.borrow().contains_key(&name), "there is a sandbox {name:?} already");
        let request = ForkRequest {
            source: Some(source.run.clone()),
            // Zero means now: background processes may have written since the latest step.
            seq: step.map_or(Ok(0), |step| seq_of(steps, step))?,
            name: fork_name(&self.prefix, &name),
            idempotency_key: random_id(),
            ..ForkRequest::default()
        };
        let fork = Document::try_from(self.client.call(async |ax| ax.fork(request.clone()).await).await?)?;
        let step = step.unwrap_or(steps.len() - 1);
        self.forks.borrow_mut().insert(name.clone(), Sandbox::new(&fork, steps[..=step].into()));
        Ok(format!("The sandbox {name} has the files after step {step}. To ax it is {}.", fork.reference()))
    }
}

fn seq_of(steps: &[u64], step: usize) -> Result<u64> {
    steps.get(step).copied().with_context(|| format!("there is no step {step}; the latest is {}", steps.len() - 1))
}

/// Returns the run's name for a fork. The model may use capitals and `_`, which a Sandbox's name cannot have, so a
/// hash keeps such names apart.
fn fork_name(prefix: &str, name: &str) -> String {
    let plain = format!("{prefix}-{name}");
    if Kind::Sandbox.check_name(&plain).is_ok() {
        return plain;
    }
    format!("{}-{}", plain.to_ascii_lowercase().replace('_', "-"), &blake3::hash(name.as_bytes()).to_hex()[..5])
}
