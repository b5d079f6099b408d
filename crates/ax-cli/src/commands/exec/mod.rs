//! `ax exec`: a turn of an agent and, on a terminal, the turns after it.

mod editor;
mod folder;
mod target;

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use ax_core::spec::{Binding, ModelRef, TaskSpec};
use ax_proto::v1::{Message, NewConversation, StartTurnRequest};
use tonic::Code::FailedPrecondition;

use self::editor::{Editor, Typed};
use self::target::Target;
use crate::changes::Folder;
use crate::client::{Client, Document, random_id};
use crate::exit::{self, Code, usage};
use crate::interrupt::{Finish, Interrupts};
use crate::output::note;
use crate::profile::{SandboxFlags, UploadedFiles, binding};
use crate::status::has_code;
use crate::terminal::Prompt;
use crate::text;
use crate::turn::{self, Turn, TurnStop, Verdict};

#[derive(clap::Args)]
#[command(after_help = "The agent's text goes to standard output. Standard error gets `Conversation: ID` first. Then \
    come thoughts, tool calls, the first 20 lines of each result, sub-agents' output, retries and \
    the tokens used. The last line is `seq=N`, the latest event shown.\n\n\
    A new conversation of the planner on the local server gets a copy of the current folder, unless it has \
    --snapshot or --workspace. That default is refused in your home folder and in /. The first turn sets the \
    sandbox, and later turns refuse the sandbox flags.\n\n\
    On a terminal, ax prompts for the next turn. There /diff shows the agent's changes, /pull merges them into \
    your folder, and q or Ctrl-D quits. Ctrl-C cancels the turn, and the conversation stays usable. Without a \
    terminal, a turn that needs an approval exits with 3.")]
pub(super) struct Args {
    /// What to tell the agent [default: a prompt on a terminal, or else standard input]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    input: Option<String>,
    /// The conversation to continue or start [default: a new one]
    #[arg(long, value_name = "ID")]
    conversation: Option<String>,
    /// An agent from ax.yaml, coding or gemini [default: the last turn's, or the planner]
    #[arg(long, value_name = "ID")]
    agent: Option<String>,
    /// Handed to a remote agent as it is
    #[arg(long, value_name = "TEXT")]
    agent_config: Option<String>,
    /// PROVIDER/NAME or a Model, for this and later turns [default: from ax.yaml, the atespace's Model, or by the key that is set]
    #[arg(long, value_name = "MODEL")]
    model: Option<ModelRef>,
    /// Grant every approval that the turn asks for
    #[arg(short, long)]
    yes: bool,
    /// Start no turn: show the open or last one, and let it go on
    #[arg(long, conflicts_with_all = ["input", "agent_config", "yes"])]
    resume: bool,
    /// Show the events after this one first; with --from, the event to fork at
    #[arg(long, value_name = "SEQ")]
    last_seq: Option<u64>,
    /// Make the conversation as a fork of this one
    #[arg(long, value_name = "ID")]
    from: Option<String>,
    /// A Workspace for a new conversation, with its MCP servers and skills, at /workspace/NAME unless a path follows
    #[arg(short, long, value_name = "NAME[:PATH]", value_parser = binding, conflicts_with = "from")]
    workspace: Vec<Binding>,
    #[command(flatten)]
    sandbox: SandboxFlags,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let target = target::open(&self, client).await?;
        client.add_model_keys().await?;
        let prompt = Prompt::open();
        let input = match &self.input {
            None if prompt.is_none() && !target.resumes => {
                let text = io::read_to_string(io::stdin()).context("cannot read the input from standard input")?;
                Some(target::check_input(text.trim_end_matches(['\r', '\n']))?.to_owned())
            }
            input => input.clone(),
        };
        let interrupts = Interrupts::catch()?;
        let editor = prompt.as_ref().and_then(|_| Editor::open());
        let folder = folder::find(client, &target, self.sandbox.dir.as_deref()).await?;
        Session { args: &self, client, target, prompt, editor, folder, interrupts, announced: false }.run(input).await
    }
}

struct Session<'a> {
    args: &'a Args,
    client: &'a Client,
    /// The first turn consumes the fields of this that apply only once.
    target: Target,
    prompt: Option<Prompt>,
    editor: Option<Editor>,
    /// The user's folder, which is synchronised with the conversation's files.
    folder: Option<Folder>,
    interrupts: Interrupts,
    announced: bool,
}

/// What `ax exec` may do after a turn.
enum AfterTurn {
    /// Another turn may follow.
    Ended(Code),
    Leave(Code),
}

impl<'a> Session<'a> {
    async fn run(mut self, mut input: Option<String>) -> Result<Code> {
        loop {
            let after = if std::mem::take(&mut self.target.resumes) {
                let turn = target::resume(self.client, &mut self.target).await?;
                self.announce();
                self.follow_turn(turn).await?
            } else {
                let typed = match input.take() {
                    Some(text) => Typed::Line(text),
                    None => self.ask_for_input().await?,
                };
                match typed {
                    Typed::Line(text) if self.is_chat() && self.run_slash_command(&text).await => continue,
                    Typed::Line(text) => self.take_turn(text).await?,
                    Typed::End => return Ok(self.quit(exit::DONE)),
                    Typed::Interrupt => return Ok(self.quit(exit::INTERRUPTED)),
                }
            };
            match after {
                AfterTurn::Ended(_) if self.is_chat() => {}
                AfterTurn::Ended(code) | AfterTurn::Leave(code) => return Ok(code),
            }
        }
    }

    fn is_chat(&self) -> bool {
        self.prompt.is_some() && io::stdout().is_terminal()
    }

    fn announce(&mut self) {
        if !std::mem::replace(&mut self.announced, true) {
            note!("Conversation: {}", text::line(&self.target.conversation.name));
        }
    }

    fn quit(&self, code: Code) -> Code {
        if self.target.to_create.is_none() {
            note!("Go on with: {}", self.hint_with_folder(&["exec", "--conversation", &self.target.conversation.name]));
        }
        code
    }

    /// Prompts until the user types something for the agent, or quits.
    async fn ask_for_input(&mut self) -> Result<Typed> {
        let prompt = self.prompt.as_mut().ok_or_else(|| usage("there is no input: give --input"))?;
        loop {
            let typed = match &mut self.editor {
                Some(editor) => editor.read("> ").await?,
                None => tokio::select! {
                    answer = prompt.ask("> ") => answer?.map_or(Typed::End, Typed::Line),
                    () = self.interrupts.next() => {
                        note!("");
                        Typed::Interrupt
                    }
                },
            };
            match typed {
                Typed::Line(text) if text.is_empty() => {}
                Typed::Line(text) if matches!(&*text, "q" | "/quit" | "/exit") => return Ok(Typed::End),
                Typed::Line(text) if text == "/help" || text == "?" => {
                    note!("Each line goes to the agent. Ctrl-C cancels its turn, and q or Ctrl-D quits.");
                }
                typed => return Ok(typed),
            }
        }
    }

    async fn take_turn(&mut self, input: String) -> Result<AfterTurn> {
        let (args, client) = (self.args, self.client);
        if let Some((id, seq)) = self.target.question.take() {
            turn::decide(client, &self.target.conversation, &id, None, Verdict::Answer(input)).await?;
            self.announce();
            let after = self.target.replay_after.take().unwrap_or(seq);
            return self.follow_turn(Turn::new(client, self.target.conversation.clone(), after, seq)).await;
        }
        let new = self.target.to_create.take();
        let sending = async {
            if let Some(new) = &new {
                return args.sandbox.send(client, new.dir.as_deref()).await;
            }
            folder::send_edits(client, &self.target.conversation, self.folder.as_ref(), args.sandbox.consent).await;
            Ok(UploadedFiles::default())
        };
        let files = tokio::select! {
            files = sending => files?,
            () = self.interrupts.next() => return Ok(AfterTurn::Leave(exit::INTERRUPTED)),
        };
        let spec =
            TaskSpec { profile: files.profile.clone(), workspaces: args.workspace.clone(), ..TaskSpec::default() };
        let create = NewConversation {
            folder: files.folder.clone(),
            labels: args.sandbox.labels(),
            spec_json: serde_json::to_string(&spec)?,
            snapshot: files.snapshot.clone(),
        };
        let request = StartTurnRequest {
            atespace: client.atespace(),
            conversation: self.target.conversation.name.clone(),
            inputs: vec![Message::text(input)],
            agent: args.agent.clone().unwrap_or_default(),
            agent_config: args.agent_config.clone().unwrap_or_default().into(),
            model: args.model.as_ref().map(|model| model.name.clone()).unwrap_or_default(),
            approve_all: args.yes,
            create: new.map(|_| create),
            credentials: client.credentials(),
            idempotency_key: random_id(),
        };
        // From here on, Ctrl-C is remembered and cancels the turn once it has started.
        let started = client.call(async |ax| ax.start_turn(request.clone()).await).await?;
        drop(files);
        self.target.conversation = Document::try_from(started.conversation.unwrap_or_default())?.pinned();
        self.announce();
        let seq = started.seq;
        let after = self.target.replay_after.take().unwrap_or(seq);
        self.follow_turn(Turn::new(client, self.target.conversation.clone(), after, seq)).await
    }

    /// Follows the turn, and asks the user its questions if there is a terminal.
    async fn follow_turn(&mut self, mut turn: Turn<'a>) -> Result<AfterTurn> {
        let (client, conversation) = (self.client, turn.conversation().clone());
        loop {
            let stop = match self.interrupts.cancelling(client, async { &conversation }, turn.follow()).await? {
                Finish::Done(stop) => stop,
                Finish::Cancelled => break,
                Finish::Abandoned => return Ok(AfterTurn::Leave(exit::INTERRUPTED)),
            };
            let (TurnStop::Asks(approval), Some(prompt)) = (&stop, &mut self.prompt) else {
                let offers = turn.changed_files && matches!(stop, TurnStop::Ended(_));
                // Without a chat, `seq=` stays the last line.
                let early = self.is_chat().then(|| turn.report(&stop));
                if offers && let Err(error) = self.offer_pull().await {
                    note!("Error: {}", exit::explain(&error));
                }
                let code = early.unwrap_or_else(|| turn.report(&stop));
                return Ok(if matches!(stop, TurnStop::Ended(_)) {
                    AfterTurn::Ended(code)
                } else {
                    AfterTurn::Leave(code)
                });
            };
            prompt.forget_typing()?;
            turn::show_question(approval);
            let verdict = tokio::select! {
                verdict = ask_for_verdict(prompt, &approval.id) => verdict?,
                () = self.interrupts.next() => {
                    note!("");
                    client.cancel(&conversation).await?;
                    break;
                }
            };
            let Some(verdict) = verdict else { return Ok(AfterTurn::Leave(turn.report(&stop))) };
            match turn::decide(client, &conversation, &approval.id, Some(approval), verdict).await {
                // Another client answered or cancelled in the meantime. Following the log shows the result.
                Err(error) if has_code(&error, FailedPrecondition) => note!("{}", exit::explain(&error)),
                decided => drop(decided?),
            }
        }
        note!("The turn was cancelled.");
        Ok(AfterTurn::Ended(exit::INTERRUPTED))
    }
}

/// Asks for the answer to an approval. Returns `None` at the end of input.
async fn ask_for_verdict(prompt: &mut Prompt, question: &str) -> Result<Option<Verdict>> {
    if ax_core::conversation::wants_input(question) {
        loop {
            match prompt.ask("Answer: ").await? {
                Some(words) if words.is_empty() => {}
                words => return Ok(words.map(Verdict::Answer)),
            }
        }
    }
    while let Some(answer) = prompt.ask("Approve? [y/n/a] ").await? {
        let (word, comment) = answer.split_once([' ', ',']).unwrap_or((&answer, ""));
        match (word.to_ascii_lowercase().as_str(), comment.trim()) {
            ("y" | "yes", "") => return Ok(Some(Verdict::Yes)),
            ("a" | "always", "") => return Ok(Some(Verdict::Always)),
            ("n" | "no", comment) => return Ok(Some(Verdict::No(comment.into()))),
            _ => note!(
                "Type y; a to always allow this tool in this conversation; or n and, if you like, a reason for the agent."
            ),
        }
    }
    Ok(None)
}
