//! `ax fork`.

use anyhow::{Context, Result};
use ax_core::resource::Kind;
use ax_core::spec::{Budget, HostCopy, ModelRef};
use ax_proto::v1::{ForkRequest, Message, SnapshotRequest, StartTurnRequest};
use futures::{StreamExt, stream};

use crate::client::{CONCURRENT_CALLS, Client, Document, random_id};
use crate::exit::{self, Code, usage};
use crate::output::say;
use crate::profile::{self, SandboxFlags};
use crate::reference::{One, Reference};
use crate::text;
use crate::upload::Consent;

#[derive(clap::Args)]
#[command(after_help = "Prints the name of each fork. A Task's fork starts at once, a Sandbox's with its first \
    command, and a conversation's with --input.")]
pub(super) struct Args {
    /// The run to fork: task/NAME, sandbox/NAME or conversation/ID
    #[arg(value_name = "REF", required_unless_present = "src_conversation")]
    source: Vec<String>,
    /// The last event that the fork shares [default: the latest, with the files as they are now]
    #[arg(long, visible_alias = "src-seq", value_name = "SEQ")]
    at: Option<u64>,
    /// The fork's name; with --count, forks are NEW-1, NEW-2 and so on [default: a new one]
    #[arg(long, visible_alias = "dest-conversation", value_name = "NEW")]
    name: Option<String>,
    /// How many forks to make
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    count: Option<u32>,
    /// For a Sandbox under gVisor: the forks go on from its running processes
    #[arg(long, conflicts_with = "at")]
    live: bool,
    /// For a conversation: never run the tool calls that the model had asked for and that had not started
    #[arg(long)]
    drop_pending: bool,
    /// The agent that takes the source's place
    #[arg(long, value_name = "ID")]
    agent: Option<String>,
    /// PROVIDER/NAME or a Model, which takes the source's place
    #[arg(long, value_name = "MODEL")]
    model: Option<ModelRef>,
    /// For a conversation, a turn to start; for a Task, the value of AX_INPUT
    #[arg(long, value_name = "TEXT")]
    input: Option<String>,
    /// Approve the tool calls of the turn that --input starts
    #[arg(short, long, requires = "input")]
    yes: bool,
    /// An environment variable, added to the source's
    #[arg(long, value_name = "K=V", value_parser = profile::pair)]
    env: Vec<(String, String)>,
    /// A label, added to the source's, or several with commas between them
    #[arg(short, long, value_name = "K=V", value_parser = profile::label, value_delimiter = ',')]
    label: Vec<(String, String)>,
    /// A file or folder to copy into the fork's home folder [default DEST: where it is in yours]
    #[arg(long, value_name = "SRC[:DEST]", value_parser = profile::parse_copy)]
    copy: Vec<HostCopy>,
    #[command(flatten)]
    consent: Consent,
    /// A budget of its own for each fork [default: they draw on the source's]
    #[arg(long, value_name = "K=V", value_parser = Budget::parse, value_delimiter = ',')]
    budget: Vec<Budget>,
    /// For a Task, the command that takes the place of its own, after `--`
    #[arg(last = true, value_name = "CMD")]
    command: Vec<String>,
    /// The same as the REF conversation/ID
    #[arg(long, value_name = "ID", conflicts_with = "source")]
    src_conversation: Option<String>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        if self.model.is_some() || self.input.is_some() {
            client.add_model_keys().await?;
        }
        let source = match &self.src_conversation {
            Some(id) => Reference::conversation(id),
            None => One::parse_words(&self.source)?,
        };
        let source = source.get_run(client).await?;
        let is_task = source.kind == Kind::Task;
        if is_task && self.yes {
            return Err(usage("--yes is for a conversation's tool calls, and a Task makes none"));
        }
        if source.kind == Kind::Sandbox && self.input.is_some() {
            return Err(usage("a Sandbox takes no --input; send its forks commands with `ax ssh`"));
        }
        if source.kind != Kind::Sandbox && self.live {
            return Err(usage(format!("--live is for a sandbox, not for a {}", source.kind)));
        }
        // The server keeps the uploads for as long as `copied` lives.
        let copied = SandboxFlags::of_copies(self.copy.clone(), self.consent).send(client, None).await?;
        let copies_json =
            if self.copy.is_empty() { String::new() } else { serde_json::to_string(&copied.profile.copies)? };
        let variable = self.input.clone().filter(|_| is_task).map(|input| ("AX_INPUT".to_owned(), input));
        let mut seq = self.at.unwrap_or(0);
        // The seq is fixed first, so that all forks of a running source start with the same files and memory.
        if seq == 0 && self.count.is_some_and(|count| count > 1) {
            let request = SnapshotRequest { run: Some(source.pinned()), transient: false, memory: self.live };
            seq = client.call(async |ax| ax.snapshot(request.clone()).await).await?.seq;
        }
        let budget_json = super::resume::budget_json(&self.budget)?;
        let fork = async |number: u32| {
            let request = ForkRequest {
                source: Some(source.pinned()),
                seq,
                name: match (&self.name, self.count) {
                    (Some(name), Some(_)) => format!("{name}-{number}"),
                    (name, _) => name.clone().unwrap_or_default(),
                },
                agent: self.agent.clone().unwrap_or_default(),
                model: self.model.as_ref().map(|model| model.name.clone()).unwrap_or_default(),
                credentials: client.credentials(),
                idempotency_key: random_id(),
                command: self.command.clone(),
                labels: self.label.iter().cloned().collect(),
                copies_json: copies_json.clone(),
                live: self.live,
                drop_pending: self.drop_pending,
                env: self.env.iter().cloned().chain(variable.clone()).collect(),
                budget_json: budget_json.clone(),
            };
            let fork = Document::try_from(client.call(async |ax| ax.fork(request.clone()).await).await?)?;
            if let Some(input) = self.input.clone().filter(|_| !is_task) {
                let turn = StartTurnRequest {
                    atespace: client.atespace(),
                    conversation: fork.metadata.name.clone(),
                    inputs: vec![Message::text(input)],
                    approve_all: self.yes,
                    credentials: client.credentials(),
                    idempotency_key: random_id(),
                    ..StartTurnRequest::default()
                };
                let started = client.call(async |ax| ax.start_turn(turn.clone()).await).await;
                started.with_context(|| format!("{} was made, but its turn did not start", fork.reference()))?;
            }
            anyhow::Ok(fork)
        };
        let mut forks = std::pin::pin!(stream::iter(1..=self.count.unwrap_or(1)).map(fork).buffered(CONCURRENT_CALLS));
        let mut code = exit::DONE;
        while let Some(fork) = forks.next().await {
            match fork {
                Ok(fork) => say!("{}", text::line(&fork.metadata.name))?,
                Err(error) => code = exit::report(&error, exit::FAILED),
            }
        }
        Ok(code)
    }
}
