//! One command of a Sandbox: log the intent, run it, log its output, take a snapshot, log the result.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ax_core::event::SandboxEvent::{CommandFinished, CommandStarted};
use ax_core::event::{Command, CommandEnd, CommandResult, Event};
use ax_core::sandbox::{CallKind, check_id};
use ax_host::{Handle, Input, Output, Process, SandboxError, Stdio};
use futures::FutureExt;
use rustix::process::Signal;
use tokio::io::AsyncWriteExt;
use tokio::sync::OwnedMutexGuard;
use tokio_util::task::AbortOnDropHandle;

use super::{Entered, Entry, earlier, enter, shell, wake_for, watch};
use crate::clock::now;
use crate::error::{Error, Result};
use crate::output::Recorder;
use crate::run::{DiskWait, LiveCommand, Log, Run, RunHost, snapshot_events};
use crate::{actor, documents};

/// The exit codes of a shell and of `timeout`.
const CANNOT_EXECUTE: i32 = 126;
const TIMED_OUT: i32 = 124;
const KILLED: i32 = 137;
/// What a terminal takes for the end of the input.
const CTRL_D: u8 = 4;

/// A request to run a command.
pub struct Exec {
    /// Its `env` and `terminal` are set from the fields below.
    pub command: Command,
    pub env: BTreeMap<String, String>,
    pub input: Vec<u8>,
    pub keeps_input_open: bool,
    /// The rows and columns.
    pub terminal: Option<(u16, u16)>,
}

pub enum Control {
    Input { data: Vec<u8>, close: bool },
    Signal(i32),
    Resize { rows: u16, cols: u16 },
}

impl Exec {
    fn check(&self) -> Result<(), String> {
        let Command { argv, script, session, cwd, user, .. } = &self.command;
        if !user.is_empty() {
            ax_core::owner::check_user(user)?;
        }
        let texts = argv.iter().chain([script, cwd]).chain(self.env.keys()).chain(self.env.values());
        if argv.is_empty() == script.is_empty() {
            Err("a command has either arguments or a script".into())
        } else if !session.is_empty() && script.is_empty() {
            Err("a session runs scripts; give the command as one".into())
        } else if texts.into_iter().any(|text| text.contains('\0')) {
            Err("a command, its folder and its variables cannot hold a NUL; send such data as input".into())
        } else if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            Err(format!("{name:?} is not the name of a variable"))
        } else if session.is_empty() {
            Ok(())
        } else if let Some(name) = self.env.keys().find(|name| !shell::is_variable(name)) {
            Err(format!("{name:?} is not the name of a shell's variable, so a session cannot take it"))
        } else {
            check_id("the name of a session", session).map_err(|refusal| refusal.to_string())
        }
    }
}

/// Starts a command, unless the log has one with its id. It returns once the command runs or has failed to start, and
/// the command goes on without the caller. The result is its pid, if this call has started it.
pub async fn exec(run: &Arc<Run>, mut exec: Exec) -> Result<Option<i32>> {
    exec.check().map_err(|why| Error::Invalid(format!("{}: {why}", run.name)))?;
    (exec.command.env, exec.command.terminal) = (exec.env.keys().cloned().collect(), exec.terminal.is_some());
    let Entry::New(entered, log) = enter(run, &exec.command.id, CallKind::Command).await? else { return Ok(None) };
    // An intent must not be left without a process because its client went away.
    tokio::spawn(actor::inherit(start(run.clone(), entered, log, exec))).await?
}

async fn start(run: Arc<Run>, entered: Entered, log: Log, exec: Exec) -> Result<Option<i32>> {
    let (host, id) = (entered.host.clone(), exec.command.id.clone());
    let (variables, logged) = (documents::variables(&log).collect(), log.task().map_or(0, |task| task.output_bytes));
    let live =
        Arc::new(LiveCommand { env: exec.env.clone(), is_terminal: exec.command.terminal, ..LiveCommand::default() });
    // Input that a client sends meanwhile comes after that of the request.
    let input = live.input.clone().lock_owned().await;
    host.commands.running.lock().insert(id.clone(), live.clone());
    let command = Running { run, host, live, id };
    let logged_intent = log.append(vec![Event::Sandbox(CommandStarted(exec.command.clone().into()))]).await;
    command.or_stop_host(logged_intent).await?;
    // The next connection must be logged even if an earlier command made the same.
    let flushed = command.host.flush_connections().await.map_err(Error::from);
    command.or_stop_host(flushed).await?;
    let Process { handle, stdin, output } = match spawn(&command.host, &exec, variables).await {
        Ok(process) => process,
        Err(error) => {
            let code = error.exit_code().unwrap_or(CANNOT_EXECUTE);
            let result = CommandResult::new(&command.id, CommandEnd::NotStarted, code, error.to_string());
            return command.or_stop_host(command.log_result(result).await).await.map(|()| None);
        }
    };
    handle.keep_as(&command.id);
    let _ = command.live.handle.set(Some(handle.clone()));
    let Exec { command: Command { timeout, background, .. }, input: first, keeps_input_open, terminal, .. } = exec;
    let feeding = feed(input, stdin, first, keeps_input_open || terminal.is_some());
    // A command in the background lets its Sandbox be frozen.
    let Entered { in_use, _counted, .. } = entered;
    let held = (_counted, Some(in_use).filter(|_| !background), AbortOnDropHandle::new(tokio::spawn(feeding)));
    let (timeout, pid) = (timeout.map_or(Duration::MAX, |span| span.duration()), handle.pid());
    command.follow_in_background(handle, output, logged, (timeout, timeout), held);
    Ok(Some(pid))
}

/// Takes up a command of a host that was restored and has not resumed yet. Its timeout counts from its first start.
pub(super) async fn reattach(run: &Arc<Run>, host: &Arc<RunHost>, command: Command, logged: u64) -> Result<()> {
    let Process { handle, stdin, output } = host.reattach(&command.id).await.map_err(ax_host::Error::from)?;
    let (input, is_terminal) = (Arc::new(stdin.into()), command.terminal);
    let live = Arc::new(LiveCommand { input, is_terminal, ..LiveCommand::default() });
    let _ = live.handle.set(Some(handle.clone()));
    host.commands.running.lock().insert(command.id.clone(), live.clone());
    let timeout = command.timeout.map(|span| span.duration());
    let left = timeout.map_or(Duration::MAX, |_| Duration::ZERO);
    let running = Running { run: run.clone(), host: host.clone(), live, id: command.id };
    running.follow_in_background(
        handle,
        output,
        logged,
        (timeout.unwrap_or(Duration::MAX), left),
        host.commands.calls.token(),
    );
    Ok(())
}

async fn spawn(host: &RunHost, exec: &Exec, variables: Vec<(String, String)>) -> Result<Process, SandboxError> {
    let Command { argv, script, session, cwd, user, .. } = &exec.command;
    let stdio = match exec.terminal {
        Some((rows, cols)) => Stdio::Terminal { rows, cols },
        None => Stdio::Pipes { stdin: exec.keeps_input_open || !exec.input.is_empty(), merge_stderr: false },
    };
    let needs_account = !user.is_empty() && (cwd.starts_with('~') || !session.is_empty());
    let account = if needs_account { host.account_of(user).await? } else { host.account.clone() };
    let (mut command, cwd) = (host.command(argv.clone(), stdio), account.expand_home(cwd.as_ref()));
    command.user.clone_from(user);
    command.env.extend(variables);
    if session.is_empty() {
        command.env.extend(exec.env.clone());
    }
    let has_cwd = !cwd.as_os_str().is_empty();
    if has_cwd {
        command.cwd.push(&cwd);
    }
    if script.is_empty() {
        return host.spawn(command).await;
    }
    let with = |shell| {
        let argv = match session.as_str() {
            "" => shell::plain(shell, script),
            session if account.uid == host.account.uid => shell::in_session(shell, script, session, has_cwd, &exec.env),
            session => shell::in_session(shell, script, &format!("{session}.{}", account.uid), has_cwd, &exec.env),
        };
        host.spawn(ax_host::Command { argv, ..command.clone() })
    };
    match with("bash").await {
        // An image may have no bash.
        Err(error) if error.exit_code().is_some() => with("sh").await,
        started => started,
    }
}

async fn feed(mut slot: OwnedMutexGuard<Option<Input>>, stdin: Option<Input>, first: Vec<u8>, stays_open: bool) {
    let Some(mut stdin) = stdin else { return };
    // A command need not read its input.
    if stdin.write_all(&first).await.is_ok() && stays_open {
        *slot = Some(stdin);
    }
}

/// A command whose intent is logged. Dropping it takes the command out of its host's table.
struct Running {
    run: Arc<Run>,
    host: Arc<RunHost>,
    live: Arc<LiveCommand>,
    id: String,
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.live.handle.set(None);
        self.host.commands.running.lock().remove(&self.id);
        self.live.gone.cancel();
    }
}

impl Running {
    /// `timeout` is the command's time limit, and how much of it is left at least. `held` is dropped once the result is logged.
    fn follow_in_background(
        self,
        handle: Handle,
        output: Output,
        logged: u64,
        timeout: (Duration, Duration),
        held: impl Send + 'static,
    ) {
        tokio::spawn(async move {
            let followed = self.follow(&handle, output, logged, timeout).await;
            if let Err(error) = self.or_stop_host(followed).await {
                tracing::warn!("cannot log a command of {}: {error}", self.run.name);
            }
            drop(held);
        });
    }

    async fn follow(
        &self,
        handle: &Handle,
        mut output: Output,
        logged: u64,
        (limit, left): (Duration, Duration),
    ) -> Result<()> {
        let mut recorder =
            Recorder::new(&self.run, &self.host, Some(self.id.clone()), logged, self.host.commands.stopping.clone());
        let copying = async {
            loop {
                tokio::select! {
                    biased;
                    piece = output.next() => {
                        let Some((stream, bytes)) = piece? else { return recorder.finish().await };
                        self.host.usage.touch();
                        recorder.record(stream, &bytes).await?;
                    }
                    () = self.live.flush.notified() => {
                        recorder.finish().await?;
                        self.live.flushed.notify_one();
                    }
                }
            }
        };
        let ((exit, timed_out), ()) =
            tokio::try_join!(async { Ok(handle.wait_or_kill(self.until_timeout(left)).await) }, copying)?;
        let (end, code, message) = match exit? {
            _ if timed_out.is_some() => {
                (CommandEnd::TimedOut, TIMED_OUT, format!("it was killed after its timeout of {limit:?}"))
            }
            KILLED if self.host.oom_killed().await => (
                CommandEnd::Exited,
                KILLED,
                "the Sandbox has run out of memory; raise resources.limits.memory (--memory)".into(),
            ),
            code => (CommandEnd::Exited, code, String::new()),
        };
        self.log_result(CommandResult::new(&self.id, end, code, message)).await
    }

    /// Returns once the command has used its time, which takes at least `left`. Pauses do not count.
    async fn until_timeout(&self, mut left: Duration) {
        loop {
            tokio::time::sleep(left).await;
            let looking = async {
                self.run.until(|state| !state.summary.spec.paused).await.ok()?;
                self.run.lock().await.ok()?.sandbox()?.time_left(&self.id, now())
            };
            left = looking.await.unwrap_or_default();
            if left.is_zero() {
                return;
            }
        }
    }

    /// Logs the result in one commit with the files that there are now. On a full disk, it waits for room.
    async fn log_result(&self, result: CommandResult) -> Result<()> {
        let Self { run, host, .. } = self;
        watch::look_at_all(host).await;
        let mut waiting = DiskWait::default();
        while let Err(error) = self.try_log_result(result.clone()).await {
            let may_pass = matches!(error, Error::DiskFull(_));
            // The driver logs the end of a command whose host is stopped.
            match host
                .commands
                .stopping
                .run_until_cancelled(async { Ok::<_, Error>(may_pass && waiting.wait(run).await?) })
                .await
            {
                Some(Ok(true)) => {}
                Some(Err(stopping)) => return Err(stopping),
                _ if may_pass => return Ok(()),
                _ => return Err(error),
            }
        }
        Ok(())
    }

    async fn try_log_result(&self, mut result: CommandResult) -> Result<()> {
        let Self { run, host, .. } = self;
        let _saving = host.saving.lock().await;
        if host.commands.stopping.is_cancelled() {
            return Ok(());
        }
        let (snapshot, processes) = tokio::join!(host.snapshot(), host.process_count());
        if let Err(ax_host::Error::DiskFull(cause)) = snapshot {
            return Err(Error::DiskFull(cause));
        }
        let log = run.lock().await?;
        // Without its sandbox, what looked like the command's exit was the end of all processes.
        let (Ok(processes), true) = (processes, run.has_host(host)) else { return Ok(()) };
        result.others_running = processes > 0;
        result.unsaved = snapshot.as_ref().err().map(|error| log.unsaved_message(error)).unwrap_or_default();
        let events = [snapshot_events(&log, &snapshot), vec![Event::Sandbox(CommandFinished(result.into()))]].concat();
        log.append(events).await.map(drop)
    }

    /// A command whose story cannot be logged must not run on. The driver then logs the loss, as it does after a crash.
    async fn or_stop_host<T>(&self, result: Result<T>) -> Result<()> {
        match result {
            Err(error) if !self.host.commands.stopping.is_cancelled() => {
                self.host.kill().await;
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

/// Feeds, signals or resizes the command `command`, unless the call `id` has done so already.
pub async fn control(run: &Arc<Run>, command: &str, id: String, action: Control) -> Result<()> {
    check_id("the id of a call", &id).map_err(|refusal| Error::refused(&run.name, refusal))?;
    if earlier(run, &*run.lock().await?, command, CallKind::Command)?.is_none() {
        return Err(Error::NotFound(format!("{} has no command {command:?}", run.name)));
    }
    let _awake = wake_for(run, command).await?;
    let host = run.host();
    let live = host.as_ref().and_then(|host| host.commands.running.lock().get(command).cloned());
    host.iter().for_each(|host| host.usage.touch());
    let handle = match &live {
        Some(live) => live.handle.wait().await.clone(),
        None => None,
    };
    match (action, live.zip(handle)) {
        (Control::Signal(signal), _) if !(1..=64).contains(&signal) => {
            Err(Error::Invalid(format!("{signal} is not a signal")))
        }
        (Control::Input { data, .. }, None) if !data.is_empty() => {
            Err(Error::Conflict(format!("{}: the command {command:?} has ended, and takes no input", run.name)))
        }
        // As with `kill`, a caller cannot know whether the command has just ended.
        (_, None) => Ok(()),
        (Control::Input { data, close }, Some((live, _))) => tokio::spawn(give_input(live, id, data, close)).await?,
        (Control::Resize { rows, cols }, Some((_, handle))) => {
            handle.resize(rows, cols);
            Ok(())
        }
        // Its result is on its way to the log. A signal would reach only what it has left running on purpose.
        (Control::Signal(_), Some((_, handle))) if handle.wait().now_or_never().is_some() => Ok(()),
        (Control::Signal(signal), Some((live, handle))) => {
            match live.served.lock().insert(id) {
                true if signal == Signal::KILL.as_raw() => handle.kill_all(),
                true => handle.signal(signal),
                false => {}
            }
            Ok(())
        }
    }
}

async fn give_input(live: Arc<LiveCommand>, id: String, data: Vec<u8>, close: bool) -> Result<()> {
    let closed = || Error::Conflict("the command's input is closed; start it with its input open".into());
    let mut input = live.input.lock().await;
    if live.served.lock().contains(&id) || (data.is_empty() && input.is_none()) {
        return Ok(());
    }
    let data = if close && live.is_terminal { [&data[..], &[CTRL_D]].concat() } else { data };
    input.as_mut().ok_or_else(closed)?.write_all(&data).await.map_err(|_| closed())?;
    input.take_if(|_| close && !live.is_terminal);
    live.served.lock().insert(id);
    Ok(())
}
