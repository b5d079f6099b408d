//! `ax run`: a Task without a manifest.

mod attach;
mod batch;
pub(super) mod input;
mod installation;
mod preset;
mod settings;

use std::path::Path;

use anyhow::{Result, bail};
use ax_core::event::Reason;
use ax_core::resource::Kind;
use ax_core::schedule::{Schedule, check_cron, check_zone};
use ax_core::spec::{Binding, GitRepo, ModelRef, Notify, Profile, Recovery, TaskSpec, Variable};
use ax_core::summary::{Phase, RunDocument};
use ax_proto::v1::{CreateTaskRequest, HelloRequest, Ref};
use tokio::sync::SetOnce;

use self::attach::AttachEnd;
pub(crate) use self::batch::defer_sandbox_flags;
use self::input::Source;
use self::preset::ResolvedPreset;
use crate::client::{Client, Document, random_id};
use crate::exit::{self, Code, usage};
use crate::interrupt::{Finish, Interrupts};
use crate::output::{Closed, note, say};
use crate::profile::{SandboxFlags, binding};
use crate::reference::Reference;
use crate::text;
use crate::view::cause;
use crate::{mount_advice, terminal};

#[derive(clap::Args)]
#[command(
    after_help = "Streams the command's output. Exits with the command's code, or with 125 where ax itself failed. \
    A Task that stays pending for a second says what it waits for.\n\n\
    Ctrl-C cancels the Task. If the client is killed, the Task goes on, and `ax logs -f NAME` picks it up."
)]
pub(super) struct Args {
    /// The command and its arguments, after `--`; with --preset, only the arguments [default: the image's]
    #[arg(last = true, required_unless_present_any = ["image", "preset", "per_case"], value_name = "CMD")]
    command: Vec<String>,
    /// Run a coding agent that is installed on this machine: claude, codex, gemini, or one from ax.yaml
    #[arg(long, value_name = "NAME")]
    preset: Option<String>,
    /// The Task's name [default: a new one]
    #[arg(long)]
    name: Option<String>,
    /// Print the Task's name and leave it running
    #[arg(short, long)]
    detach: bool,
    /// Allow `ax ssh`
    #[arg(long)]
    debug: bool,
    /// A model to reach through the gateway, which keeps the key: PROVIDER/NAME, or the name of a Model
    #[arg(long)]
    model: Option<String>,
    /// Answer from this Task's recording and call no model; fail if the requests differ
    #[arg(long, value_name = "task/NAME", conflicts_with = "model")]
    replay: Option<String>,
    /// After a crash of the server: restart, replay with answers from the log, or manual to wait for `ax resume`
    /// [default: restart]
    #[arg(long, value_name = "POLICY")]
    recovery: Option<Recovery>,
    /// Run the command at these times, each time on its last files and with the whole --timeout and --budget: minute,
    /// hour, day, month and weekday, such as "0 3 * * *". Implies --detach
    #[arg(long, value_name = "CRON", conflicts_with = "each", value_parser = |text: &str| check_cron(text).map(|()| text.to_owned()))]
    schedule: Option<String>,
    /// The time zone of --schedule, such as Europe/Berlin [default: UTC]
    #[arg(long, value_name = "ZONE", requires = "schedule", value_parser = zone)]
    time_zone: Option<String>,
    /// A webhook that is told when the Task needs a person, and when it or an occurrence ends
    #[arg(long, value_name = "URL")]
    notify: Option<String>,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    batch: batch::Flags,
}

// Where the command runs. In a batch, these flags may have a case's fields.
#[derive(clap::Args)]
struct Place {
    /// A Workspace to bind, at /workspace/NAME unless a path follows; the command starts in the first
    #[arg(short, long, value_name = "NAME[:PATH]", value_parser = binding)]
    workspace: Vec<Binding>,
    /// A git repository to clone as /workspace, or in place of the repositories of the first Workspace
    #[arg(long, value_name = "URL|PATH")]
    repo: Option<String>,
    /// The commit, branch or tag of --repo [default: its HEAD]
    #[arg(long, value_name = "REV", requires = "repo", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    commit: Option<String>,
    #[command(flatten)]
    sandbox: SandboxFlags,
}

/// An empty name is refused, since it is most likely a variable that was not set.
fn zone(name: &str) -> Result<String> {
    anyhow::ensure!(!name.is_empty(), "give an IANA name, such as Europe/Berlin");
    check_zone(name)?;
    Ok(name.into())
}

impl Place {
    fn bindings(&self) -> Result<Vec<Binding>> {
        let mut bindings = self.workspace.clone();
        let Some(mut repo) = self.repo.clone() else { return Ok(bindings) };
        if GitRepo::is_path(&repo) {
            let folder = std::fs::canonicalize(&repo).map_err(|why| usage(format!("--repo {repo}: {why}")))?;
            repo = folder.to_string_lossy().into();
        }
        let git =
            GitRepo { repo, branch: self.commit.clone().unwrap_or_default(), dir: ".".into(), ..GitRepo::default() };
        bindings.resize_with(bindings.len().max(1), Binding::default);
        bindings[0].git = vec![git];
        Ok(bindings)
    }
}

impl Args {
    pub(super) async fn execute(mut self, client: &Client) -> Result<Code> {
        if let Some(name) = &self.name {
            Kind::Task.check_name(name).map_err(usage)?;
        }
        if self.preset.is_some() && self.command.is_empty() && self.recovery == Some(Recovery::Replay) {
            return Err(usage(
                "what you type is not recorded, so a replay would undo the session's work; give the agent its prompt \
                 after --, or leave out --recovery replay",
            ));
        }
        self.detach |= self.schedule.is_some();
        if let Some(each) = self.batch.each.clone() {
            return self.run_batch(client, each).await;
        }
        let (profile, dir) = (self.place.sandbox.profile(), self.place.sandbox.dir.clone());
        let preset = self.preset(client, &profile, dir.as_deref()).await?;
        let sandbox = &self.place.sandbox;
        sandbox.check_workspaces(client, &self.place.bindings()?).await?;
        let source = if self.detach { Source::Nothing } else { Source::detect() };
        let replay = self.replayed(client)?;
        let mut files = sandbox.send(client, dir.as_deref()).await?;
        if let Some(preset) = &preset {
            settings::add(client, sandbox, &mut files, preset.files()).await?;
        }
        let mut spec = self.spec(&self.place, files.profile.clone(), source)?;
        preset.iter().for_each(|preset| preset.apply(&mut spec));
        let request = CreateTaskRequest {
            atespace: client.atespace(),
            name: self.name.clone().unwrap_or_default(),
            labels: sandbox.labels(),
            spec_json: serde_json::to_string(&spec)?,
            snapshot: files.snapshot.clone(),
            folder: files.folder.clone(),
            stdin: source != Source::Nothing,
            terminal: (source == Source::Terminal).then(terminal::size),
            idempotency_key: random_id(),
            credentials: client.credentials(),
            replay,
        };
        let create = async move {
            let created = client.call(async |ax| ax.create_task(request.clone()).await).await;
            drop(files);
            Document::try_from(created?)
        };
        if self.detach {
            let task = create.await?;
            say!("{}", task.metadata.name)?;
            explain_schedule(client, &task).await?;
            self.warn_if_missing(client, &profile);
            return Ok(exit::DONE);
        }

        // Until there is a server to talk to, Ctrl-C has nothing to cancel and should simply end this process.
        client.stub().await?;
        let mut interrupts = Interrupts::catch()?;
        let task: SetOnce<Ref> = SetOnce::new();
        let work = async {
            let created = create.await?.pinned();
            task.set(created.clone())?;
            match attach::attach(client, &created, source).await {
                // In a pipeline, a command ends when its reader does.
                Err(error) if error.is::<Closed>() => client.cancel(&created).await.and(Err(error)),
                end => end,
            }
        };
        match interrupts.cancelling(client, task.wait(), work).await? {
            Finish::Done(AttachEnd::Settled(task)) => exit_code(client, &task),
            Finish::Done(AttachEnd::Signalled(signal)) => Ok(exit::by_signal(signal)),
            Finish::Cancelled | Finish::Abandoned => Ok(exit::INTERRUPTED),
        }
    }

    /// Finds the preset, if there is one, and settles the model and its key.
    async fn preset(
        &mut self,
        client: &Client,
        profile: &Profile,
        dir: Option<&Path>,
    ) -> Result<Option<ResolvedPreset>> {
        let preset = match &self.preset {
            Some(name) => Some(ResolvedPreset::find(client, name, profile, dir).await?),
            None => None,
        };
        if let Some(preset) = preset.as_ref().filter(|_| self.replay.is_none()) {
            self.model = preset.model(self.model.take())?;
        }
        if self.model.as_ref().is_some_and(|model| !model.contains('/')) {
            client.add_model_keys().await?;
        }
        Ok(preset)
    }

    fn model_reference(&self) -> Option<ModelRef> {
        self.model.clone().map(|name| ModelRef { name })
    }

    fn replayed(&self, client: &Client) -> Result<Option<Ref>> {
        self.replay.as_deref().map(|task| Ok(Reference::parse(task)?.to_ref(client))).transpose()
    }

    /// Warns if the sandbox lacks the command, for a Task whose failure the user would not see. Images are not checked.
    fn warn_if_missing(&self, client: &Client, profile: &Profile) {
        let program = self.command.first().filter(|_| self.preset.is_none());
        let program = program.filter(|_| client.is_local() && profile.image.is_empty());
        if let Some(advice) = program.and_then(|program| mount_advice::advice(program, profile)) {
            note!("Warning: the sandbox lacks the command. {advice}");
        }
    }

    fn spec(&self, place: &Place, mut profile: Profile, source: Source) -> Result<TaskSpec> {
        profile.model = self.model_reference();
        if source == Source::Terminal
            && let Ok(value) = std::env::var("TERM")
            && !profile.env.iter().any(|variable| variable.name == "TERM")
        {
            profile.env.push(Variable { name: "TERM".into(), value });
        }
        let (command, recovery) = (self.command.clone(), self.recovery.unwrap_or_default());
        Ok(TaskSpec {
            command,
            profile,
            recovery,
            debug: self.debug,
            schedule: self
                .schedule
                .clone()
                .map(|cron| Schedule { cron, time_zone: self.time_zone.clone().unwrap_or_default() }),
            notify: self.notify.clone().map(|url| Notify { url }),
            workspaces: place.bindings()?,
            ..TaskSpec::default()
        })
    }
}

/// Says when a scheduled Task first runs, and what its server lacks for that.
async fn explain_schedule(client: &Client, task: &Document) -> Result<()> {
    let RunDocument { spec, status, .. } = task.run()?;
    let Some((schedule, next)) = spec.schedule.zip(status.schedule.and_then(|it| it.next_at)) else { return Ok(()) };
    note!("{} first runs at {}.", task.reference(), schedule.local(next));
    if client.call(async |ax| ax.hello(HelloRequest::default()).await).await?.on_demand {
        note!(
            "After a reboot it waits for your next ax command, unless you run: {}",
            client.hint(&["daemon", "install"])
        );
    }
    Ok(())
}

fn exit_code(client: &Client, task: &Document) -> Result<Code> {
    let RunDocument { spec, status, .. } = task.run()?;
    let (reference, why) = (task.reference(), cause(status.reason, &status.message));
    match (status.phase, status.exit_code) {
        (Phase::Suspended, _) if status.reason == Some(Reason::BudgetExceeded) => {
            bail!("{reference} is suspended: {why}")
        }
        (Phase::Suspended, _) => {
            bail!("{reference} is suspended: {why}\nGo on with: {}", client.hint(&["resume", &reference]))
        }
        (Phase::Completed, Some(code)) => Ok(code),
        // The command did not fail, so the failure is ax's own, such as files that could not be saved.
        (_, None | Some(0)) => bail!("{reference}: {why}"),
        (_, Some(code)) => {
            if status.reason != Some(Reason::Error) || !status.message.is_empty() {
                note!("Error: {reference}: {}", text::prose(&why));
            }
            if matches!(code, 126 | 127)
                && client.is_local()
                && let Some(advice) = mount_advice::advice_for_command(&spec.command, &spec.profile)
            {
                note!("{advice}");
            }
            Ok(code)
        }
    }
}
