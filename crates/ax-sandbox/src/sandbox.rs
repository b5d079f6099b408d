//! The server's hold on one running sandbox.

use std::net::Ipv4Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, mem, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, RwLock, RwLockWriteGuard, oneshot};
use tokio::time::timeout;

use crate::cgroup::Cgroups;
use crate::control::{Control, LONGEST_TO_PAUSE, not_paused};
use crate::egress::Egress;
use crate::error::{Context, Error};
use crate::identity::act_as_owner;
use crate::load::{Load, Waits};
use crate::oci::link::Lane;
use crate::oci::tunnel::Inward;
use crate::oci::{self, Guest};
use crate::process::{Handle, Process};
use crate::spec::{Command, Spec};
use crate::stream::watch;
use crate::wire::{Channel, Plan, Request};
use crate::zygote::Forked;

const BACKLOG: u32 = 1024;
/// A long write, or the copy of a large folder that is being renamed, has to end first.
const LONGEST_TO_STAND_STILL: Duration = Duration::from_secs(30);

/// The processes of a sandbox stand still until every one of these is dropped.
#[derive(Debug)]
pub struct Pause {
    _near: Option<Channel>,
    _far: Option<Lane>,
}

/// No process runs and no command starts, so the sandbox's files are those of one moment.
#[derive(Debug)]
pub struct Standstill<'a> {
    sandbox: &'a Sandbox,
    /// None where the sandbox has ended.
    pause: Option<Pause>,
    _no_starts: RwLockWriteGuard<'a, ()>,
}

impl Standstill<'_> {
    /// Lets the processes go on, and returns whether all had stayed stopped. A timer that sends SIGCONT can wake one.
    pub async fn end(self) -> bool {
        self.pause.is_none()
            || self.sandbox.load().await.map_or_else(|error| matches!(error, Error::Stopped), |load| load.is_stopped)
    }
}

/// A running sandbox. It ends when this value is dropped or the server dies.
#[derive(Debug)]
pub struct Sandbox {
    /// To the outermost PID 1, which has the file tree and the network.
    control: Arc<Control>,
    guest: Guest,
    /// The pidfd of that PID 1, which the kernel lets end only after every other process of the sandbox.
    init: AsyncFd<OwnedFd>,
    egress: Option<Egress>,
    /// Read while a command starts, and written by a [`Standstill`].
    starts: RwLock<()>,
    vacated: OnceCell<()>,
    accounts: Mutex<Accounts>,
}

#[derive(Debug)]
struct Accounts {
    cgroups: Cgroups,
    /// What the cgroups said before they were removed.
    oom_killed: bool,
    /// Those of [`Sandbox::listen`].
    own_ports: Vec<u16>,
}

impl Sandbox {
    pub(crate) async fn build(Forked { control, pidfd }: Forked, cgroups: Cgroups, spec: Spec) -> Result<Self, Error> {
        let init = watch(pidfd, Interest::READABLE).context("watch the sandbox")?;
        let (entrances, control) = (cgroups.entrances()?, Arc::new(Control(control)));
        let (near, accounts) =
            (Guest::Near(control.clone()), Mutex::new(Accounts { cgroups, oom_killed: false, own_ports: Vec::new() }));
        let (starts, vacated) = Default::default();
        let mut sandbox = Self { control: control.clone(), guest: near, init, egress: None, starts, vacated, accounts };
        let built = match &spec.runtime {
            Some(runtime) => oci::start(&control, &entrances, runtime, &spec).await,
            None => {
                let sockets = control.build(&Plan { spec, stage: None }, &entrances).await;
                sockets.map(|sockets| (Guest::Near(control), sockets))
            }
        };
        match built {
            Ok((guest, sockets)) => (sandbox.guest, sandbox.egress) = (guest, Egress::from_sockets(sockets)),
            Err(error) => {
                sandbox.stop().await;
                return Err(error);
            }
        }
        Ok(sandbox)
    }

    /// Returns them once, for a sandbox with [`Spec::network`].
    pub fn take_egress(&mut self) -> Option<Egress> {
        self.egress.take()
    }

    /// Returns once the command's program has been executed. Any number of commands may run at once.
    pub async fn spawn(&self, command: Command) -> Result<Process, Error> {
        self.start(command, false).await
    }

    /// Runs the command as PID 1, which needs [`Spec::replaceable_init`]. Other commands can still be spawned, and
    /// the sandbox ends when this one does. Like any PID 1, it gets only SIGKILL and the signals that it handles.
    pub async fn replace_init(&self, command: Command) -> Result<Process, Error> {
        self.start(command, true).await
    }

    async fn start(&self, command: Command, as_init: bool) -> Result<Process, Error> {
        let _starting = self.starts.read().await;
        match &self.guest {
            Guest::Near(init) => init.spawn(command, as_init).await,
            Guest::Far(tunnel, _) => tunnel.attach(&Inward::Spawn { command, as_init }).await,
        }
    }

    /// Writes the state of every process into the empty folder [`Spec::memory`], which needs gVisor. Connections to
    /// the outside are cut, and of all commands only `command` keeps its streams. Up to a minute passes first, with the
    /// processes stopped, where one of them has lately connected past the proxy.
    ///
    /// Nothing runs afterwards, whether it works or not, unless `command` had ended already.
    pub async fn checkpoint(&self, command: &Handle) -> Result<(), Error> {
        let Guest::Far(tunnel, memory) = &self.guest else { return Err(Error::NoCheckpoints) };
        command.detach().await?;
        tunnel.close().await?;
        memory.write(&self.control).await
    }

    /// Lets the processes of a sandbox that [`Spec::restores`] go on, and returns the command of its checkpoint.
    pub async fn resume(&self) -> Result<Process, Error> {
        let Guest::Far(tunnel, _) = &self.guest else { return Err(Error::NoCheckpoints) };
        tunnel.attach(&Inward::Resume).await
    }

    /// Listens on 127.0.0.1 inside the sandbox. Port 0 picks a free one.
    pub async fn listen(&self, port: u16) -> Result<TcpListener, Error> {
        let socket = self.control.socket(false).await?;
        let (port, listener) = socket
            .set_reuseaddr(true)
            .and_then(|()| socket.bind((Ipv4Addr::LOCALHOST, port).into()))
            .and_then(|()| Ok((socket.local_addr()?.port(), socket.listen(BACKLOG)?)))
            .context(format_args!("listen on port {port} in the sandbox"))?;
        if let Guest::Far(tunnel, _) = &self.guest {
            tunnel.listen(port).await?;
        }
        self.accounts().own_ports.push(port);
        Ok(listener)
    }

    /// Connects to a port on the sandbox's loopback.
    pub async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        match &self.guest {
            Guest::Near(init) => init.connect(port).await,
            Guest::Far(tunnel, _) => tunnel.connect(&self.control, port).await,
        }
    }

    /// Whether the kernel has killed a process for want of memory, in a sandbox with a memory limit. It can still be
    /// asked after [`stop`](Self::stop).
    pub fn oom_killed(&self) -> bool {
        let accounts = self.accounts();
        accounts.oom_killed || accounts.cgroups.oom_killed()
    }

    /// The number of live processes other than PID 1.
    pub async fn process_count(&self) -> Result<usize, Error> {
        Ok(self.load().await?.processes)
    }

    pub async fn load(&self) -> Result<Load, Error> {
        match &self.guest {
            Guest::Near(init) => init.load().await,
            Guest::Far(tunnel, _) => tunnel.load().await,
        }
    }

    pub async fn waits(&self) -> Result<Waits, Error> {
        let mut waits = match &self.guest {
            Guest::Near(init) => init.waits().await,
            Guest::Far(tunnel, _) => tunnel.waits().await,
        }?;
        waits.ports.retain(|port| !self.accounts().own_ports.contains(port));
        Ok(waits)
    }

    /// Lets the sandbox live for at least `time`. Once it has had a heartbeat, it ends itself for want of the next.
    pub async fn heartbeat(&self, time: Duration) -> Result<(), Error> {
        self.control.ask(Request::Heartbeat(time), &[]).await.map(drop)
    }

    /// Returns once every process has stopped. A command that is spawned later is not held.
    pub async fn pause(&self) -> Result<Pause, Error> {
        self.pause_within(LONGEST_TO_PAUSE).await
    }

    /// Like [`pause`](Self::pause), but new commands wait too, and it works on a sandbox that has ended.
    pub async fn stand_still(&self) -> Result<Standstill<'_>, Error> {
        let starts = timeout(LONGEST_TO_STAND_STILL, self.starts.write()).await;
        let _no_starts = starts.map_err(|_| not_paused(LONGEST_TO_STAND_STILL))?;
        let pause = match self.pause_within(LONGEST_TO_STAND_STILL).await {
            Err(Error::Stopped) => None,
            pause => Some(pause?),
        };
        Ok(Standstill { sandbox: self, pause, _no_starts })
    }

    async fn pause_within(&self, patience: Duration) -> Result<Pause, Error> {
        Ok(match &self.guest {
            Guest::Near(init) => Pause { _near: Some(init.pause(patience).await?), _far: None },
            Guest::Far(tunnel, _) => Pause { _near: None, _far: Some(tunnel.pause(patience).await?) },
        })
    }

    /// Has the kernel take back what memory it can, where the sandbox has a limit on it. It blocks.
    pub fn reclaim_memory(&self) {
        let request = self.accounts().cgroups.reclaim_request();
        // It fails where less could be taken than was asked for, which is all.
        let _ = request.map(|(file, value)| std::fs::write(file, value));
    }

    /// Runs `f` on a thread of its own that acts as [`host_owner`](crate::host_owner), with a descriptor of the
    /// sandbox's `/`. The tree is the agent's, so `f` must resolve paths with `RESOLVE_IN_ROOT`.
    pub async fn in_root<T: Send + 'static>(
        &self,
        f: impl FnOnce(BorrowedFd<'_>) -> T + Send + 'static,
    ) -> Result<T, Error> {
        const ACTION: &str = "work on the sandbox's files";
        let root = self.control.descriptor(Request::OpenRoot).await?;
        let (sender, result) = oneshot::channel();
        let work = move || {
            let result = act_as_owner().map(|()| f(root.as_fd()));
            drop(root);
            let _ = sender.send(result);
        };
        thread::Builder::new().name("sandbox-files".into()).spawn(work).context(ACTION)?;
        result.await.unwrap_or_else(|_| Err(io::Error::other("the thread panicked"))).context(ACTION)
    }

    /// Like [`stop`](Self::stop), but where no command is left it does not wait for the kernel to take the sandbox apart.
    pub async fn vacate(&self) {
        let vacate = async || match &self.guest {
            Guest::Near(init) if init.leave().await => self.close_accounts(),
            _ => self.stop().await,
        };
        self.vacated.get_or_init(vacate).await;
    }

    /// Kills every process, and returns once none is left and the cgroups are removed.
    pub async fn stop(&self) {
        match &self.guest {
            Guest::Near(init) => init.end_renames().await,
            Guest::Far(tunnel, _) => {
                self.control.end_renames().await;
                tunnel.finish().await;
            }
        }
        self.kill();
        // Fails only while the runtime shuts down.
        let _ = self.init.readable().await;
        self.close_accounts();
    }

    fn close_accounts(&self) {
        let mut accounts = self.accounts();
        accounts.oom_killed |= mem::take(&mut accounts.cgroups).oom_killed();
    }

    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn kill(&self) {
        // Fails only if PID 1 has ended already.
        let _ = pidfd_send_signal(&self.init, Signal::KILL);
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.kill();
        let cgroups = mem::take(&mut self.accounts().cgroups);
        if !cgroups.is_empty()
            && let Ok(init) = self.init.get_ref().try_clone()
        {
            // They can go only after the last process. Should this fail, they fall to the next sweep.
            let _ = thread::Builder::new().name("sandbox-cleanup".into()).spawn(move || {
                let _ = retry_on_intr(|| poll(&mut [PollFd::new(&init, PollFlags::IN)], None));
                drop(cgroups);
            });
        }
    }
}
