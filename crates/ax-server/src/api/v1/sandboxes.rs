//! `ax.v1.Sandboxes`: the life and the commands of Sandboxes. Their files are in `sandbox_files`.

use std::sync::Arc;

use ax_core::Timestamp;
use ax_core::event::{self, CommandEnd, Stream};
use ax_core::id::Seq;
use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_engine::caller::Caller;
use ax_engine::files::RunFiles;
use ax_engine::ingress::Ingress;
use ax_engine::requests::Requests;
use ax_engine::run::Run;
use ax_engine::sandboxes::{self, CommandFollower, Control, Exec, Update};
use ax_host::FileStore;
use ax_proto::v1::command_result::End;
use ax_proto::v1::control_request::Action;
use ax_proto::v1::sandboxes_server::Sandboxes;
use ax_proto::v1::{
    Command, CommandResult, CommandUpdate, ControlRequest, ControlResponse, CreateTaskRequest, Done, EditFilesRequest,
    ExecRequest, ExtendRequest, FileChanges, JoinRequest, ListCommandsResponse, PathRequest, Piece, Ref, Resource,
    RewindRequest, StatRequest, StatResponse, WriteFileRequest, command_update,
};
use tonic::{Request, Streaming};

use super::runs::RunsApi;
use super::{limit, resource, run_of, size};
use crate::api::split;
use crate::error::{Result, invalid};
use crate::replies::{Answer, Outbox, Replies, answer, stream};

pub(in crate::api) struct SandboxesApi {
    pub(in crate::api) requests: Arc<Requests>,
    pub(in crate::api) ingress: Arc<Ingress>,
    pub(in crate::api) files: Arc<RunFiles>,
    pub(in crate::api) file_store: Arc<FileStore>,
}

pub(super) async fn done(run: &Arc<Run>, seq: Seq) -> Result<Done> {
    Ok(Done { seq: seq.0, processes_lost_at: run.lock().await?.summary.status.processes_lost_at.0 })
}

fn describe(started: Timestamp, command: event::Command, lost_at: Seq) -> Command {
    let event::Command { id, argv, script, session, background, terminal, .. } = command;
    Command {
        id,
        argv,
        script,
        session,
        background,
        terminal,
        started_at: started.to_string(),
        processes_lost_at: lost_at.0,
    }
}

/// Sends a command's updates up to its result or, with `only_start`, just the first.
async fn relay(mut follower: CommandFollower, only_start: bool, outbox: Outbox<CommandUpdate>) -> Result<()> {
    loop {
        let (seq, update) = follower.next().await?;
        let (is_last, lost_at) = (only_start || matches!(update, Update::Finished(_)), follower.processes_lost_at());
        let update = match update {
            Update::Started(time, command) => command_update::Update::Started(describe(time, *command, lost_at)),
            Update::Output(Stream::Stdout, bytes) => command_update::Update::Stdout(bytes),
            Update::Output(Stream::Stderr, bytes) => command_update::Update::Stderr(bytes),
            Update::Dropped(bytes) => command_update::Update::Dropped(bytes),
            Update::Finished(result) => {
                let event::CommandResult { end, exit_code, message, unsaved, .. } = *result;
                let end = match end {
                    CommandEnd::Exited => End::Exited,
                    CommandEnd::TimedOut => End::TimedOut,
                    CommandEnd::NotStarted => End::NotStarted,
                    CommandEnd::Interrupted => End::Interrupted,
                };
                let result =
                    CommandResult { end: end.into(), exit_code, message, unsaved, processes_lost_at: lost_at.0 };
                command_update::Update::Result(result)
            }
        };
        outbox.send(CommandUpdate { seq: seq.0, update: Some(update) }).await?;
        if is_last {
            return Ok(());
        }
    }
}

impl SandboxesApi {
    pub(super) async fn open(&self, caller: Caller, run: Option<&Ref>) -> Result<Arc<Run>> {
        Ok(self.requests.runs.open(&run_of(&self.requests, caller, run).await?))
    }

    async fn create(&self, caller: Caller, request: CreateTaskRequest) -> Result<Resource> {
        if request.stdin || request.terminal.is_some() || request.replay.is_some() {
            return Err(invalid("a Sandbox has no command of its own, and so no input, terminal or replay"));
        }
        let (new, pins) = RunsApi { requests: self.requests.clone() }.new_task(caller, Kind::Sandbox, request).await?;
        let run = self.requests.runs.open(&self.requests.create_task(caller, new).await?);
        drop(pins);
        resource(&sandboxes::until_started(&run).await?)
    }

    async fn extend(&self, caller: Caller, request: ExtendRequest) -> Result<Resource> {
        let (run, ttl) = (self.open(caller, request.run.as_ref()).await?, request.ttl.parse::<Span>()?.duration());
        resource(&sandboxes::extend(&run, ttl).await?)
    }

    async fn rewind(&self, caller: Caller, request: RewindRequest) -> Result<Done> {
        let record = run_of(&self.requests, caller, request.run.as_ref()).await?;
        let run = self.requests.runs.open(&record);
        done(&run, sandboxes::rewind(&run, &record, &request.id, Seq(request.to)).await?).await
    }

    async fn exec(&self, caller: Caller, request: ExecRequest) -> Result<Replies<CommandUpdate>> {
        let ExecRequest { run, id, argv, script, session, cwd, env, input, open_input, terminal, background, .. } =
            request;
        let (run, timeout) =
            (self.open(caller, run.as_ref()).await?, limit(request.timeout_milliseconds).map(Span::from));
        let command = event::Command {
            id: id.clone(),
            argv,
            script,
            session,
            cwd,
            user: request.user,
            timeout,
            background,
            ..Default::default()
        };
        let (env, terminal) = (env.into_iter().collect(), terminal.map(size));
        sandboxes::exec(&run, Exec { command, env, input, keeps_input_open: open_input, terminal }).await?;
        let follow = |after| CommandFollower::new(&run, self.file_store.clone(), &id, Seq(after));
        let follower = follow(if background { 0 } else { request.after }).await?;
        // A caller who does not wait for the result must still hear that there is nothing to wait for.
        if background
            && follower.had_finished
            && let (_, Update::Finished(result)) = follow(u64::MAX).await?.next().await?
            && result.end == CommandEnd::NotStarted
        {
            return Err(invalid(format!("{}: {}", run.name, result.message)));
        }
        Ok(stream(|outbox| relay(follower, background, outbox)))
    }

    async fn join(&self, caller: Caller, request: JoinRequest) -> Result<Replies<CommandUpdate>> {
        let run = self.open(caller, request.run.as_ref()).await?;
        let follower = CommandFollower::new(&run, self.file_store.clone(), &request.id, Seq(request.after)).await?;
        Ok(stream(|outbox| relay(follower, false, outbox)))
    }

    async fn list_commands(&self, caller: Caller, run: Ref) -> Result<ListCommandsResponse> {
        let run = self.open(caller, Some(&run)).await?;
        let log = run.lock().await?;
        let (running, lost_at) =
            (sandboxes::state_of(&run, &log)?.running.iter(), log.summary.status.processes_lost_at);
        Ok(ListCommandsResponse {
            commands: running.map(|(time, command)| describe(*time, command.clone(), lost_at)).collect(),
        })
    }

    async fn control(&self, caller: Caller, request: ControlRequest) -> Result<ControlResponse> {
        let action = match request.action.ok_or_else(|| invalid("the request has no input, signal or size"))? {
            Action::Input(input) => Control::Input { data: input.data, close: input.close },
            Action::Signal(signal) => Control::Signal(signal),
            Action::Resize(terminal) => {
                let (rows, cols) = size(terminal);
                Control::Resize { rows, cols }
            }
        };
        sandboxes::control(&self.open(caller, request.run.as_ref()).await?, &request.command, request.id, action)
            .await?;
        Ok(ControlResponse {})
    }
}

/// Answers each RPC with the method of its name above, or in `sandbox_files`.
macro_rules! serve {
    ($($method:ident($request:ty) -> $reply:ty $(as $stream:ident)?;)+) => {
        #[tonic::async_trait]
        impl Sandboxes for SandboxesApi {$(
            $(type $stream = $reply;)?

            async fn $method(&self, request: Request<$request>) -> Answer<$reply> {
                let (caller, message) = split(request);
                answer(SandboxesApi::$method(self, caller, message)).await
            }
        )+}
    };
}

serve! {
    create(CreateTaskRequest) -> Resource;
    extend(ExtendRequest) -> Resource;
    rewind(RewindRequest) -> Done;
    exec(ExecRequest) -> Replies<CommandUpdate> as ExecStream;
    join(JoinRequest) -> Replies<CommandUpdate> as JoinStream;
    list_commands(Ref) -> ListCommandsResponse;
    control(ControlRequest) -> ControlResponse;
    read_file(PathRequest) -> Replies<Piece> as ReadFileStream;
    stat(StatRequest) -> StatResponse;
    write_file(Streaming<WriteFileRequest>) -> Done;
    edit_files(EditFilesRequest) -> Done;
    watch_files(PathRequest) -> Replies<FileChanges> as WatchFilesStream;
}
