//! Works out which conversation `ax exec` is about, and refuses the flags that cannot apply to it.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use ax_core::conversation::wants_input;
use ax_core::event::ConversationEvent::TurnStarted;
use ax_core::event::{Agent, Event};
use ax_core::resource::Kind;
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::{ForkRequest, Ref};

use super::Args;
use crate::client::{Client, Document, Follower, random_id};
use crate::exit::usage;
use crate::profile::SandboxFlags;
use crate::reference::Reference;
use crate::status::is_missing;
use crate::turn::Turn;

/// The conversation that `ax exec` works on, and how its first turn starts.
pub(super) struct Target {
    pub(super) conversation: Ref,
    /// This is set until the conversation exists.
    pub(super) to_create: Option<Creation>,
    /// Whether to go on with a turn rather than start one.
    pub(super) resumes: bool,
    pub(super) replay_after: Option<u64>,
    /// The id of the agent's question that the first input answers, and the seq at which it waits.
    pub(super) question: Option<(String, u64)>,
}

pub(super) struct Creation {
    pub(super) dir: Option<PathBuf>,
}

pub(super) async fn open(args: &Args, client: &Client) -> Result<Target> {
    args.input.as_deref().map(check_input).transpose()?;
    args.sandbox.check_workspace_paths(&args.workspace)?;
    let name = args.conversation.clone().unwrap_or_else(random_id);
    Kind::Conversation.check_name(&name).map_err(usage)?;
    if let Some(source) = &args.from {
        return fork(args, client, source, name).await;
    }
    if args.resume && (args.agent.is_some() || args.model.is_some()) {
        return Err(usage("--resume starts no turn, so --agent and --model cannot apply; --from forks with them"));
    }
    if args.conversation.is_none() && (args.resume || args.last_seq.is_some_and(|seq| seq > 0)) {
        return Err(usage("--resume and --last-seq need --conversation"));
    }

    let conversation = Reference::conversation(&name).to_ref(client);
    match (client.get(&conversation).await, args.last_seq) {
        (Ok(known), Some(seq)) if seq > known.last_seq => {
            bail!("--last-seq {seq} is past the end of {}, whose last event is {}", known.reference(), known.last_seq)
        }
        (Ok(known), _) if !args.workspace.is_empty() => Err(usage(format!(
            "{} exists, and keeps its files: --workspace is for a new conversation",
            known.reference()
        ))),
        (Ok(known), _) => {
            // Here --dir only says where the conversation's own folder is.
            refuse_sandbox_flags(&args.sandbox.without_dir(), &format!("{} exists", known.reference()))?;
            // In the command line of Google's AX, zero means that no event was missed.
            let replay_after = args.last_seq.filter(|&seq| seq > 0 || args.resume);
            let pending = known.run()?.status.pending_approval.filter(|_| !args.resume);
            let question = pending.filter(|asked| wants_input(&asked.id)).map(|asked| (asked.id, known.last_seq));
            Ok(Target { conversation: known.pinned(), to_create: None, resumes: args.resume, replay_after, question })
        }
        (Err(error), Some(seq @ 1..)) if is_missing(&error) => bail!(
            "there is no conversation {name:?}, so it has no event {seq}; to make it a fork of another \
             conversation at that event, add --from OTHER"
        ),
        (Err(error), _) if is_missing(&error) && !args.resume => {
            let to_create = Some(Creation { dir: dir(args, client)? });
            Ok(Target { conversation, to_create, resumes: false, replay_after: None, question: None })
        }
        (Err(error), _) => Err(error),
    }
}

pub(super) fn check_input(text: &str) -> Result<&str> {
    if text.trim().is_empty() {
        return Err(usage("the input is empty: give it with --input, or on standard input"));
    }
    Ok(text)
}

fn refuse_sandbox_flags(flags: &SandboxFlags, because: &str) -> Result<()> {
    if *flags == SandboxFlags::default() {
        return Ok(());
    }
    Err(usage(format!(
        "{because}, and keeps its sandbox: the flags under Sandbox in --help, such as --image, --mount and --copy, are \
         for a new conversation. To change a limit, use `ax resume conversation/ID --budget timeout=10m`"
    )))
}

fn dir(args: &Args, client: &Client) -> Result<Option<PathBuf>> {
    let is_planner = args.agent.as_deref().is_none_or(|agent| matches!(agent, "" | Agent::PLANNER | Agent::CODING));
    let has_files = args.sandbox.dir.is_some() || args.sandbox.snapshot.is_some() || !args.workspace.is_empty();
    if has_files || !is_planner || !client.is_local() {
        return Ok(args.sandbox.dir.clone());
    }
    std::env::current_dir().map(Some).context("cannot tell the current folder; name one with --dir")
}

async fn fork(args: &Args, client: &Client, source: &str, name: String) -> Result<Target> {
    refuse_sandbox_flags(&args.sandbox, "a fork starts from its source")?;
    let resumes = args.input.is_none();
    if resumes && (args.yes || args.agent_config.is_some()) {
        return Err(usage("--yes and --agent-config are for a new turn: add --input"));
    }
    client.add_model_keys().await?;
    let request = ForkRequest {
        source: Some(Reference::conversation(source).to_ref(client)),
        seq: args.last_seq.unwrap_or_default(),
        name,
        agent: args.agent.clone().unwrap_or_default(),
        model: args.model.as_ref().map(|model| model.name.clone()).unwrap_or_default(),
        credentials: client.credentials(),
        idempotency_key: random_id(),
        ..ForkRequest::default()
    };
    let fork = Document::try_from(client.call(async |ax| ax.fork(request.clone()).await).await?)?;
    Ok(Target {
        conversation: fork.pinned(),
        to_create: None,
        resumes,
        replay_after: resumes.then_some(fork.last_seq),
        question: None,
    })
}

/// Resumes the open turn, if there is one. Returns that turn, or else the last one, for the caller to follow.
pub(super) async fn resume<'a>(client: &'a Client, target: &mut Target) -> Result<Turn<'a>> {
    let conversation = client.resume(&target.conversation).await?;
    let after = match target.replay_after.take() {
        Some(seq) => seq,
        None => last_turn_start(client, &conversation).await?,
    };
    Ok(Turn::new(client, conversation.pinned(), after, conversation.last_seq))
}

/// Returns the seq at which the last turn started. It searches back from the end, so the cost depends only on that
/// turn's length.
async fn last_turn_start(client: &Client, conversation: &Document) -> Result<u64> {
    let mut reach = 32;
    loop {
        let after = conversation.last_seq.saturating_sub(reach);
        let mut follower = Follower::new(client, conversation.pinned(), after, Until::Now);
        let mut found = None;
        while let Some((entry, _)) = follower.next_event().await? {
            if matches!(entry.event, Event::Conversation(TurnStarted(_))) && entry.seq.0 <= conversation.last_seq {
                found = Some(entry.seq.0);
            }
        }
        if found.is_some() || after == 0 {
            return Ok(found.unwrap_or_default());
        }
        reach *= 4;
    }
}
