//! Forks and executes a command. Its streams are made here, so that they belong to the sandbox's user and
//! `/dev/stdout` can be opened again.

pub(super) mod descendants;
mod script;

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;

use ax_core::owner::Account;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, chmod, openat2, stat};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Resource, Rlimit, fchdir, getrlimit, ioctl_tiocsctty, setrlimit};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, ptsname, unlockpt};

use self::descendants::Mark;
use super::identities::Identities;
use super::{block_only, privileges};
use crate::error::{Context, Error};
use crate::spec::{Command, DEFAULT_PIDS, Stdio};
use crate::sys::{self, exit, set_terminal_size};
use crate::wire;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command's report socket, stdin, stdout and stderr.
pub(super) type Streams = [OwnedFd; 4];

/// The limits that each child of PID 1 puts on itself.
pub(super) struct CommandLimits {
    pub(super) identities: Identities,
    pub(super) cgroup_files: Vec<OwnedFd>,
    pub(super) pids: Option<u64>,
    pub(super) file_bytes: Option<u64>,
}

impl CommandLimits {
    pub(super) fn enter(&self) -> io::Result<()> {
        for file in &self.cgroup_files {
            rustix::io::write(file, b"0")?;
        }
        if let Some(wanted) = self.file_bytes {
            let limit = Some(wanted.min(getrlimit(Resource::Fsize).maximum.unwrap_or(u64::MAX)));
            setrlimit(Resource::Fsize, Rlimit { current: limit, maximum: limit })?;
        }
        limit_processes(self.pids)
    }
}

pub(super) fn limit_processes(pids: Option<u64>) -> io::Result<()> {
    // The kernel counts per user namespace, so this is the sandbox's total, of which PID 1 is one.
    let wanted = pids.unwrap_or(DEFAULT_PIDS).saturating_add(1);
    let limit = Some(wanted.min(getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX)));
    Ok(setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit })?)
}

/// Returns the command's ends, and the descriptors that [`Request::Spawn`](wire::Request::Spawn) promises the server.
pub(super) fn prepare(stdio: Stdio) -> Result<(Streams, Vec<OwnedFd>), Error> {
    let (for_server, report) = wire::pair().context("open a socket for the command")?;
    let mut for_server = vec![for_server];
    let [stdin, stdout, stderr] = open_streams(stdio, &mut for_server).context("open the command's streams")?;
    Ok(([report, stdin, stdout, stderr], for_server))
}

pub(super) fn fork(command: &Command, streams: Streams, limits: &CommandLimits, mark: Mark) -> Result<Pid, Error> {
    // SAFETY: PID 1 has one thread.
    let child = unsafe { sys::fork() }.context("start a process in the sandbox")?;
    Ok(child.unwrap_or_else(|| become_command(command, streams, limits, Some(mark))))
}

pub(super) fn become_command(
    command: &Command,
    [report, streams @ ..]: Streams,
    limits: &CommandLimits,
    mark: Option<Mark>,
) -> ! {
    wire::answer_value(&report, Ok(std::process::id()));
    let ready = privileges::drop_real_id().and_then(|()| limits.enter()).context("apply the sandbox's limits");
    let ready = ready.and_then(|()| mark.map_or(Ok(()), Mark::apply).context("mark the command"));
    let account = ready.and_then(|()| limits.identities.become_user(&command.user, &streams));
    let Err(error) = account.and_then(|account| execute(command, &account, streams));
    wire::answer_value::<()>(report, Err(error));
    exit(127)
}

/// Returns the command's stdin, stdout and stderr, and adds their other ends to `for_server`.
fn open_streams(stdio: Stdio, for_server: &mut Vec<OwnedFd>) -> io::Result<[OwnedFd; 3]> {
    match stdio {
        Stdio::Pipes { stdin, merge_stderr } => {
            let (read, stdout) = pipe_with(PipeFlags::CLOEXEC)?;
            for_server.push(read);
            let stdin = if stdin {
                let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
                for_server.push(write);
                read
            } else {
                File::open("/dev/null")?.into()
            };
            let stderr = if merge_stderr {
                stdout.try_clone()?
            } else {
                let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
                for_server.push(read);
                write
            };
            Ok([stdin, stdout, stderr])
        }
        Stdio::Terminal { rows, cols } => {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let master = openpt(flags)?;
            unlockpt(&master)?;
            set_terminal_size(&master, rows, cols)?;
            let terminal = match ioctl_tiocgptpeer(&master, flags) {
                // gVisor lacks that request.
                Err(Errno::NOTTY) => rustix::fs::open(ptsname(&master, Vec::new())?, flags.into(), Mode::empty()),
                other => other,
            }?;
            for_server.extend([master.try_clone()?, master]);
            Ok([terminal.try_clone()?, terminal.try_clone()?, terminal])
        }
    }
}

fn enter(folder: &Path) -> rustix::io::Result<()> {
    // An image chooses this folder, and must not reach PID 1's descriptors as /proc/self/fd/N.
    match openat2(CWD, folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_MAGICLINKS) {
        // gVisor lacks this call. There PID 1 holds no folder but the sandbox's own.
        Err(Errno::NOSYS) => rustix::process::chdir(folder),
        opened => opened.and_then(fchdir),
    }
}

/// Enters `folder`. A shell in a terminal stays in its folder after `chmod -R 644 .`, and can repair that. A new command has to enter it
/// again, so each folder on the way gets back its owner's right to search it.
fn enter_or_unlock(folder: &Path) -> rustix::io::Result<()> {
    match enter(folder) {
        Err(Errno::ACCESS) => {}
        other => return other,
    }
    for ancestor in folder.ancestors().collect::<Vec<_>>().into_iter().rev() {
        if enter(ancestor) == Err(Errno::ACCESS) {
            chmod(ancestor, Mode::from_raw_mode(stat(ancestor)?.st_mode) | Mode::XUSR).map_err(|_| Errno::ACCESS)?;
        }
    }
    enter(folder)
}

fn execute(command: &Command, account: &Account, [stdin, stdout, stderr]: [OwnedFd; 3]) -> Result<Infallible, Error> {
    let Some((program, arguments)) = command.argv.split_first() else {
        return Err(Error::CommandNotFound { program: String::new() });
    };
    let cannot_execute = |cause: String| Error::CannotExecute { program: program.clone(), cause };
    if let Some((name, _)) = command.env.iter().find(|(name, _)| name.is_empty() || name.contains('=')) {
        return Err(cannot_execute(format!("{name:?} is not a valid name for a variable")));
    }
    block_only(&[]).context("unblock signals")?;
    super::start_session().context("start a session")?;
    enter_or_unlock(&command.cwd)
        .map_err(|cause| Error::bad_path(&command.cwd, format!("cannot start there: {cause}")))?;
    let arguments = script::arguments_for(program, arguments).context("pass the script to its shell")?;
    let mut process = std::process::Command::new(program);
    process.env_clear().envs([("PATH", PATH), ("HOME", &account.home), ("LANG", "C.UTF-8")]);
    process.envs((!account.name.is_empty()).then_some(("USER", &account.name)));
    if let Stdio::Terminal { .. } = command.stdio {
        ioctl_tiocsctty(&stdin).context("take the terminal")?;
        process.env("TERM", "xterm");
    }
    let cause =
        process.envs(command.env.iter().cloned()).args(arguments).stdin(stdin).stdout(stdout).stderr(stderr).exec();
    Err(match cause.kind() {
        io::ErrorKind::NotFound if program.contains('/') && Path::new(program).exists() => {
            cannot_execute("its interpreter (the #! line, or the dynamic loader) is not in the sandbox".into())
        }
        io::ErrorKind::NotFound => Error::CommandNotFound { program: program.clone() },
        _ => cannot_execute(cause.to_string()),
    })
}
