//! The server's handle on one running sandbox.

use std::net::Ipv4Addr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use ax_core::owner::Account;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OnceCell, RwLock, RwLockWriteGuard, oneshot};
use tokio::time::timeout;

use crate::acting;
use crate::cgroup::{Cgroups, Membership};
use crate::control::{Control, PAUSE_TIMEOUT, not_paused};
use crate::egress::Egress;
use crate::error::{Context, Error};
use crate::load::{Load, Waits};
use crate::process::Process;
use crate::runtime::{self, Afterwards, Backend, Checkpoint, Pause};
use crate::spec::{Command, Spec, Users};
use crate::sys::{blocking, watch};
use crate::wire::Request;
use crate::zygote::Forked;

const BACKLOG: u32 = 1024;
/// A long write, or the copy of a large folder that is being renamed, has to end first.
const STANDSTILL_TIMEOUT: Duration = Duration::from_secs(30);

/// While this is held, no process runs and no command starts, so the sandbox's files do not change.
#[derive(Debug)]
pub struct Standstill<'a> {
    sandbox: &'a Sandbox,
    /// `None` if the sandbox has ended.
    pause: Option<Pause>,
    _no_starts: RwLockWriteGuard<'a, ()>,
}

impl Standstill<'_> {
    /// Resumes the processes, and returns whether all had stayed stopped. A timer that sends SIGCONT can wake one.
    pub async fn end(self) -> bool {
        self.pause.as_ref().is_none_or(|pause| pause.is_empty)
            || self.sandbox.load().await.map_or_else(|error| matches!(error, Error::Stopped), |load| load.is_stopped)
    }
}

/// A running sandbox. It ends when this value is dropped or the server dies.
#[derive(Debug)]
pub struct Sandbox {
    /// The socket of the outermost PID 1, which has the file tree and the network.
    control: Arc<Control>,
    /// The pidfd of that PID 1, which the kernel lets end only after every other process of the sandbox.
    init: AsyncFd<OwnedFd>,
    backend: Arc<dyn Backend>,
    cgroups: Arc<Cgroups>,
    egress: Option<Egress>,
    users: Option<Users>,
    /// Locked for reading while a command starts, and for writing by a [`Standstill`].
    starts: RwLock<()>,
    vacated: OnceCell<()>,
    /// The ports that [`Sandbox::listen`] has opened.
    own_ports: Mutex<Vec<u16>>,
}

impl Sandbox {
    pub(crate) async fn build(
        (cgroups, membership): (Cgroups, Membership),
        Forked { control, pidfd }: Forked,
        spec: &Spec,
    ) -> Result<Self, Error> {
        let init = watch(pidfd, Interest::READABLE).context("watch the sandbox")?;
        let (control, cgroups) = (Arc::new(Control(control)), Arc::new(cgroups));
        let (egress, starts, vacated, own_ports) = Default::default();
        // The value exists before the start, so that a start that fails or is cancelled is cleaned up.
        let mut sandbox = Self {
            backend: control.clone(),
            control,
            init,
            cgroups,
            egress,
            users: spec.users.clone(),
            starts,
            vacated,
            own_ports,
        };
        match runtime::start(&sandbox.control, &membership, spec).await {
            Ok((backend, sockets)) => (sandbox.backend, sandbox.egress) = (backend, Egress::from_sockets(sockets)),
            Err(error) => {
                sandbox.stop().await;
                return Err(error);
            }
        }
        Ok(sandbox)
    }

    /// Returns the gateway's sockets on the first call, if the sandbox has [`Spec::network`].
    pub fn take_egress(&mut self) -> Option<Egress> {
        self.egress.take()
    }

    /// Returns once the command's program has been executed. Any number of commands may run at once.
    pub async fn spawn(&self, command: Command) -> Result<Process, Error> {
        let _starting = self.starts.read().await;
        self.backend.spawn(command, false).await
    }

    /// Runs the command as PID 1, which needs [`Spec::replaceable_init`]. Other commands can still be spawned, and
    /// the sandbox ends when this one does. Like any PID 1, it gets only SIGKILL and the signals that it handles.
    pub async fn replace_init(&self, command: Command) -> Result<Process, Error> {
        let _starting = self.starts.read().await;
        self.backend.spawn(command, true).await
    }

    /// Whether [`checkpoint`](Self::checkpoint) works with [`Afterwards::RunOn`].
    pub fn can_run_on(&self) -> bool {
        self.backend.can_run_on()
    }

    /// Writes the state of every process into the empty folder [`Spec::memory`], which needs gVisor. Connections to
    /// the outside are cut. If a process has recently connected without the proxy, up to a minute passes first, with
    /// the processes stopped.
    ///
    /// A sandbox in which this future is dropped is good only for stopping.
    pub async fn checkpoint(&self, afterwards: Afterwards) -> Result<Checkpoint, Error> {
        let _no_starts = self.starts.write().await;
        self.backend.checkpoint(afterwards).await
    }

    /// Returns the command that was [kept](crate::Handle::keep_as) as `name`, in a sandbox that [`Spec::restores`] and
    /// has not resumed yet.
    pub async fn reattach(&self, name: &str) -> Result<Process, Error> {
        self.backend.reattach(name).await
    }

    /// Lets the processes of a restored sandbox go on. A command to which nobody has reattached loses its streams.
    pub async fn resume(&self) -> Result<(), Error> {
        self.backend.resume().await
    }

    /// Listens on 127.0.0.1 inside the sandbox. Port 0 picks a free one.
    pub async fn listen(&self, port: u16) -> Result<TcpListener, Error> {
        let socket = self.control.socket(false).await?;
        let (port, listener) = socket
            .set_reuseaddr(true)
            .and_then(|()| socket.bind((Ipv4Addr::LOCALHOST, port).into()))
            .and_then(|()| Ok((socket.local_addr()?.port(), socket.listen(BACKLOG)?)))
            .context(format_args!("listen on port {port} in the sandbox"))?;
        self.backend.expose_port(port).await?;
        self.own_ports().push(port);
        Ok(listener)
    }

    /// Connects to a port on the sandbox's loopback.
    pub async fn connect(&self, port: u16) -> Result<TcpStream, Error> {
        self.backend.connect(port).await
    }

    /// Whether the kernel has killed a process for lack of memory, in a sandbox with a memory limit. This also works
    /// after [`stop`](Self::stop).
    pub async fn was_oom_killed(&self) -> bool {
        let cgroups = self.cgroups.clone();
        blocking(move || Ok(cgroups.oom_killed())).await.unwrap_or(false)
    }

    /// The blocking form of [`was_oom_killed`](Self::was_oom_killed).
    pub fn oom_killed(&self) -> bool {
        self.cgroups.oom_killed()
    }

    /// The number of live processes other than PID 1.
    pub async fn process_count(&self) -> Result<usize, Error> {
        Ok(self.load().await?.processes)
    }

    pub async fn load(&self) -> Result<Load, Error> {
        self.backend.load().await
    }

    pub async fn waits(&self) -> Result<Waits, Error> {
        let mut waits = self.backend.waits().await?;
        waits.ports.retain(|port| !self.own_ports().contains(port));
        Ok(waits)
    }

    /// Lets the sandbox live for at least `time`. After its first heartbeat, it ends itself if the next one is late.
    pub async fn heartbeat(&self, time: Duration) -> Result<(), Error> {
        self.control.request(Request::Heartbeat(time), &[]).await.map(drop)
    }

    /// Returns once every process has stopped. A command that is spawned later is not paused.
    pub async fn pause(&self) -> Result<Pause, Error> {
        self.backend.pause(PAUSE_TIMEOUT).await
    }

    /// Like [`pause`](Self::pause), but new commands wait too, and it works on a sandbox that has ended.
    pub async fn stand_still(&self) -> Result<Standstill<'_>, Error> {
        let starts = timeout(STANDSTILL_TIMEOUT, self.starts.write()).await;
        let _no_starts = starts.map_err(|_| not_paused(STANDSTILL_TIMEOUT))?;
        let pause = match self.backend.pause(STANDSTILL_TIMEOUT).await {
            Err(Error::Stopped) => None,
            pause => Some(pause?),
        };
        Ok(Standstill { sandbox: self, pause, _no_starts })
    }

    /// Has the kernel reclaim what memory it can, if the sandbox has a memory limit. This blocks.
    pub fn reclaim_memory(&self) {
        self.cgroups.reclaim_memory();
    }

    /// Runs `f` on a thread of its own that acts as `user`, who is named as in a [`Command`], with a descriptor of the
    /// sandbox's `/`. The tree is the agent's, so `f` must resolve paths with `RESOLVE_IN_ROOT`. Owners have the
    /// sandbox's own ids for `f`, except that a single id is the host's.
    pub async fn in_root<T: Send + 'static>(
        &self,
        user: &str,
        f: impl FnOnce(BorrowedFd<'_>, &Account) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let mut fds = self.control.request(Request::OpenRoot, &[]).await?.answer::<()>().await?.1.into_iter();
        let fds = (fds.next().ok_or(Error::Stopped)?, fds.next());
        let (users, user, (sender, result)) = (self.users.clone(), user.to_owned(), oneshot::channel());
        let work = move || drop(sender.send(acting::as_user((users.as_ref(), &user), fds, f)));
        thread::Builder::new().name("sandbox-files".into()).spawn(work).context(acting::ACTION)?;
        result.await.map_err(|_| io::Error::other("the thread panicked")).context(acting::ACTION)?
    }

    /// Opens the sandbox's `/` for the server itself. Its mounts last as long as the descriptor.
    pub async fn open_root(&self) -> Result<std::os::fd::OwnedFd, Error> {
        let (_, fds) = self.control.request(Request::OpenRoot, &[]).await?.answer::<()>().await?;
        fds.into_iter().next().ok_or(Error::Stopped)
    }

    /// How often its processes have asked for a hard link, if that is known.
    pub async fn link_calls(&self) -> Option<u64> {
        self.backend.link_calls().await
    }

    /// Returns once no command is left and none can start. If none was left anyway, this is faster than
    /// [`stop`](Self::stop): it does not wait for the namespaces to go, and leaves the cgroups to `stop` or the drop.
    pub async fn vacate(&self) {
        let vacate = async || {
            if !self.backend.exit_if_empty().await {
                self.stop().await;
            }
        };
        self.vacated.get_or_init(vacate).await;
    }

    /// Kills every process, and returns once none is left and the cgroups are removed.
    pub async fn stop(&self) {
        self.backend.prepare_to_stop().await;
        self.kill();
        // These fail only while the async runtime shuts down.
        let _ = self.init.readable().await;
        if !self.cgroups.are_removed() {
            let cgroups = self.cgroups.clone();
            let _ = tokio::task::spawn_blocking(move || cgroups.remove()).await;
        }
    }

    fn own_ports(&self) -> MutexGuard<'_, Vec<u16>> {
        self.own_ports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn kill(&self) {
        // This fails only if PID 1 has ended already.
        let _ = pidfd_send_signal(&self.init, Signal::KILL);
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        self.kill();
        if !self.cgroups.are_removed()
            && let Ok(init) = self.init.get_ref().try_clone()
        {
            let cgroups = self.cgroups.clone();
            // Cgroups can be removed only after their last process. If this fails, the next sweep removes them.
            let _ = thread::Builder::new().name("sandbox-cleanup".into()).spawn(move || {
                let _ = retry_on_intr(|| poll(&mut [PollFd::new(&init, PollFlags::IN)], None));
                cgroups.remove();
            });
        }
    }
}
