//! The sandboxes that one `ax mcp` has made, each a conversation. A call can name no other run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use ax_proto::v1::file_item::Kind as Item;
use ax_proto::v1::step_request::{Command, Open};
use ax_proto::v1::{DiffRequest, ForkRequest, NewConversation, ReadFilesRequest, Ref};
use tokio::sync::{Mutex, OnceCell};
use tokio_util::sync::CancellationToken;

use super::step::{self, Recorded};
use super::tools::{Action, Answer, Call, DEFAULT_TIMEOUT, MAIN, ends, page};
use crate::changes::{Folder, diff};
use crate::client::{Client, Document, random_id};
use crate::profile::SandboxFlags;
use crate::reference::Reference;
use crate::upload::{Consent, push};

const LARGEST_TEXT: usize = 16 << 20;
const LONGEST_STEP_NAME: usize = 200;
const LONGEST_NAME: usize = 40;
/// Redirects standard error to standard output, so that their lines stay in order.
const JOIN: &str = "exec 2>&1;";
const WRITE: &str = r#"exec 2>&1; mkdir -p -- "$(dirname -- "$1")" && cat > "$1""#;

pub(super) struct Sandboxes<'a> {
    client: &'a Client,
    flags: &'a SandboxFlags,
    folder: Option<Folder>,
    /// The name of the main sandbox's conversation. The names of the forks start with it.
    pub(super) prefix: String,
    /// The first call creates this, so an assistant that makes no call leaves nothing behind.
    main: OnceCell<Rc<Sandbox>>,
    forks: RefCell<BTreeMap<String, Rc<Sandbox>>>,
}

struct Sandbox {
    run: Ref,
    /// The seq at the start, and after each step. A call holds the lock, so calls on one sandbox keep their order.
    steps: Mutex<Vec<u64>>,
    is_in_turn: Cell<bool>,
}

impl Sandbox {
    fn new(conversation: &Document, steps: Vec<u64>) -> Rc<Self> {
        Rc::new(Self { run: conversation.pinned(), steps: Mutex::new(steps), is_in_turn: false.into() })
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
        let command = |name: &str, script: &[&str], seconds: u64| Command {
            name: name.chars().take(LONGEST_STEP_NAME).collect(),
            argv: ["sh", "-c"].iter().chain(script).map(|word| (*word).into()).collect(),
            timeout_milliseconds: seconds.saturating_mul(1000),
            ..Command::default()
        };
        let text = match action {
            Action::Run { command: line, timeout_seconds } => {
                ensure!(!line.trim().is_empty(), "the command is empty");
                let seconds = timeout_seconds.filter(|seconds| *seconds > 0).unwrap_or(DEFAULT_TIMEOUT);
                return self
                    .run(&sandbox, &mut steps, command(&line, &[&format!("{JOIN} {line}")], seconds), cancelled)
                    .await;
            }
            Action::WriteFile { path, content } => {
                ensure!(content.len() < LARGEST_TEXT, "the content is over the limit of 16 MiB for one message");
                let write = Command {
                    stdin: content.into(),
                    ..command(&format!("write {path}"), &[WRITE, "sh", &path], DEFAULT_TIMEOUT)
                };
                return self.run(&sandbox, &mut steps, write, cancelled).await;
            }
            Action::ReadFile { path, first_line } => page(&self.read(&sandbox, &path).await?, first_line),
            Action::Diff { against, first_line } => page(&self.diff(&sandbox, against).await?, first_line),
            Action::Fork { name, step } => self.fork(&sandbox, &steps, name, step).await?,
        };
        Ok(Answer::success(text))
    }

    /// Cancels the commands that still run. It is called when the MCP client has gone.
    pub(super) async fn stop_commands(&self) -> Result<()> {
        let all: Vec<_> = self.forks.borrow().values().chain(self.main.get()).cloned().collect();
        for sandbox in all.iter().filter(|sandbox| sandbox.is_in_turn.get()) {
            self.client.cancel(&sandbox.run).await?;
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

    fn open(&self, conversation: &str) -> Open {
        Open { atespace: self.client.atespace(), conversation: conversation.into(), ..Open::default() }
    }

    async fn create(&self) -> Result<Rc<Sandbox>> {
        let files = self.flags.send(self.client, self.flags.dir.as_deref()).await?;
        let new = NewConversation {
            labels: self.flags.labels(),
            spec_json: serde_json::to_string(&files.profile)?,
            snapshot: files.snapshot.clone(),
            folder: files.folder.clone(),
        };
        step::create(self.client, Open { create: Some(new), ..self.open(&self.prefix) }).await?;
        let conversation = Reference::conversation(&self.prefix).get(self.client).await?;
        Ok(Sandbox::new(&conversation, vec![conversation.last_seq]))
    }

    async fn run(
        &self,
        sandbox: &Sandbox,
        steps: &mut Vec<u64>,
        command: Command,
        cancelled: &CancellationToken,
    ) -> Result<Answer> {
        let (client, mut notes) = (self.client, String::new());
        // This fails if the conversation was deleted. A turn would recreate it without the sandbox that the flags
        // describe.
        client.get(&sandbox.run).await?;
        // Only the main sandbox gets the user's edits, because a fork should keep the files that it started with.
        if let Some(folder) = self.folder.as_ref().filter(|_| sandbox.run.name == self.prefix) {
            // A flag that was set once in the assistant's settings is not consent to what an agent changes later.
            let (pushed, withheld) = push::push_quietly(client, &sandbox.run, folder, Consent::default()).await?;
            if !pushed.conflicts.is_empty() {
                let names = push::names(&pushed.conflicts);
                notes = format!(" The user's edits of {names} conflict with the sandbox's, and were left out.");
            }
            if !withheld.is_empty() {
                notes += " Files that were ignored before are still left out, though the ignore rules have changed.";
            }
        }
        sandbox.is_in_turn.set(true);
        let ran = cancelled.run_until_cancelled(step::run(client, self.open(&sandbox.run.name), command)).await;
        // An interrupted command leaves its turn open. The turn is cancelled, or the next command would count as a
        // replay.
        let conversation = match &ran {
            Some(Ok(_)) => client.get(&sandbox.run).await,
            _ => client.cancel(&sandbox.run).await,
        };
        sandbox.is_in_turn.set(false);
        let (ran, step) = (ran.context("the call was cancelled")??, steps.len());
        steps.push(conversation?.last_seq);
        let output = match ran {
            Recorded::Value(output) => output,
            Recorded::Error(why) => return Ok(Answer::failure(format!("{why}\n[Step {step}.{notes}]"))),
        };
        let (start, code) = (if output.truncated { "[The start is left out.]\n" } else { "" }, output.exit_code);
        // The shell reports a first line that it cannot parse before it has joined the streams.
        let printed = output.stdout + &output.stderr;
        let text = format!("{start}{}\n[Step {step}: exit code {code}.{notes}]", ends(printed.trim_end()));
        Ok(Answer { text: text.trim_start_matches('\n').into(), is_error: code != 0 })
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
                "the patch is over 16 MiB; `ax pull conversation/{}` takes any size",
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
        let (latest, is_now) = (steps.len() - 1, step.is_none());
        let step = step.unwrap_or(latest);
        let seq = *steps.get(step).with_context(|| format!("there is no step {step}; the latest is {latest}"))?;
        let request = ForkRequest {
            source: Some(source.run.clone()),
            // Background processes may have written since the latest step.
            seq: if is_now { 0 } else { seq },
            name: format!("{}-{name}", self.prefix),
            idempotency_key: random_id(),
            ..ForkRequest::default()
        };
        let fork = Document::try_from(self.client.call(async |ax| ax.fork(request.clone()).await).await?)?;
        self.forks.borrow_mut().insert(name.clone(), Sandbox::new(&fork, steps[..=step].into()));
        Ok(format!("The sandbox {name} has the files after step {step}. To ax it is {}.", fork.reference()))
    }
}
