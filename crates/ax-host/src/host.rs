//! One live sandbox.

mod samples;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ax_core::event::{Files, Memory, Outcome};
use ax_core::id::SnapshotId;
use ax_core::idle::{IdleState, Policy};
use ax_core::owner::{Account, Accounts, MAX_ACCOUNTS_BYTES};
use ax_sandbox::{Afterwards, Checkpoint, Command, Egress, Error as SandboxError, Stdio};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::task::AbortOnDropHandle;

pub use self::samples::Sample;
use self::samples::Samples;
use crate::backend::{Launch, Sandbox};
use crate::disk::DiskLimit;
use crate::error::{Error, Result};
use crate::file_store::{FileStore, FilesWanted, Pin};
use crate::files::FileApi;
use crate::idle::IdleWatcher;
use crate::memory::MemoryFolder;
use crate::network::{Network, NetworkSpec};
use crate::process::{Handle, Process, ProcessTable, Spooled};
use crate::usage::UseTracker;
use crate::volumes::Volumes;

/// How long a command that has asked to sleep gets to receive its answer before its checkpoint.
const LAST_ANSWER: Duration = Duration::from_secs(1);

/// How long a call that has just been answered gets to end, before its host counts as in use.
const LAST_CALL: Duration = Duration::from_millis(20);

/// The name by which a checkpoint keeps the main command.
const MAIN: &str = "main";

type Variables = Vec<(String, String)>;

/// The variables of a host's commands. A later group overrides an earlier one.
#[derive(Default)]
pub(crate) struct Environment {
    pub(crate) of_image: Variables,
    pub(crate) provided: Variables,
    pub(crate) asked: Variables,
}

/// Dropping a host ends its processes and removes its folders.
pub struct Host {
    pub(crate) sandbox: Arc<dyn Sandbox>,
    /// The sockets for a gateway, until that starts.
    pub(crate) egress: Option<Egress>,
    pub(crate) network: Option<Network>,
    pub(crate) processes: ProcessTable,
    pub(crate) env: Environment,
    /// Who runs the commands that name no user.
    pub account: Account,
    /// Whether all of its files have one owner on the disk.
    pub(crate) has_single_id: bool,
    pub(crate) cwd: PathBuf,
    /// The image's `Entrypoint` and `Cmd`.
    pub image_command: Vec<String>,
    /// Whether it started from a checkpoint, so that its processes are already there, and wait for [`Host::resume`].
    pub is_restored: bool,
    pub(crate) has_runner: bool,
    pub(crate) has_memory_limit: bool,
    pub(crate) memory: Option<MemoryFolder>,
    pub(crate) disk: Arc<DiskLimit>,
    pub(crate) _enforcing: AbortOnDropHandle<()>,
    pub usage: UseTracker,
    pub(crate) samples: parking_lot::Mutex<Samples>,
    pub(crate) volumes: Volumes,
    pub(crate) _image: Option<ax_image::Lease>,
}

impl Host {
    /// Sets a variable for every command. The profile's variables override it.
    pub fn provide_variable(&mut self, name: &str, value: String) {
        self.env.provided.push((name.into(), value));
    }

    /// A command with the host's user, variables and working folder.
    pub fn command(&self, argv: Vec<String>, stdio: Stdio) -> Command {
        let Environment { of_image, provided, asked } = &self.env;
        Command {
            argv,
            env: [&of_image[..], provided, asked].concat(),
            cwd: self.cwd.clone(),
            user: String::new(),
            stdio,
        }
    }

    pub async fn spawn(&self, command: Command) -> Result<Process, SandboxError> {
        self.processes.start(&*self.sandbox, Launch::Spawn(command)).await
    }

    /// Starts the host's main command, or resumes it if the host was restored from a checkpoint.
    pub async fn spawn_main(&self, command: Command) -> Result<Process, SandboxError> {
        if self.is_restored {
            let main = self.reattach(MAIN).await?;
            return self.resume().await.map(|()| main);
        }
        let launch = if self.has_runner { Launch::AsInit(command) } else { Launch::Spawn(command) };
        self.processes.start(&*self.sandbox, launch).await
    }

    /// Returns the command that the checkpoint of a restored host has kept as `name`.
    pub async fn reattach(&self, name: &str) -> Result<Process, SandboxError> {
        self.processes.start(&*self.sandbox, Launch::Reattach(name.into())).await
    }

    /// Lets the processes of a restored host go on. A command to which nobody has reattached loses its streams.
    pub async fn resume(&self) -> Result<(), SandboxError> {
        self.sandbox.resume().await
    }

    /// Starts a background process whose output goes to files. [`Host::spooled`] finds it by its id.
    pub async fn spawn_spooled(&self, command: Command, timeout: Option<Duration>) -> Result<Arc<Spooled>> {
        match self.spawn(command).await {
            Ok(process) => self.processes.spool(process, self.volumes.folder(), timeout),
            Err(error @ SandboxError::System { .. }) => Err(error.into()),
            Err(error) => Err(Error::Invalid(error.to_string())),
        }
    }

    pub fn spooled(&self, id: &str) -> Result<Arc<Spooled>> {
        self.processes.find(id)
    }

    /// The number of live processes. It fails once the sandbox has ended.
    pub async fn process_count(&self) -> Result<usize> {
        Ok(self.sandbox.load().await?.processes)
    }

    /// Whether the kernel has killed a process for want of memory.
    pub async fn oom_killed(&self) -> bool {
        self.sandbox.oom_killed().await
    }

    /// Lets the sandbox live for at least `time`. After the first heartbeat, the sandbox ends itself if the next is
    /// late.
    pub async fn heartbeat(&self, time: Duration) -> Result<()> {
        Ok(self.sandbox.heartbeat(time).await?)
    }

    /// The files, as the host's own user may read and write them.
    pub fn files(&self) -> FileApi<'_> {
        self.files_as("")
    }

    /// `user` is a `NAME|UID[:GROUP|GID]` of the sandbox, or empty for the host's own user.
    pub fn files_as<'a>(&'a self, user: &'a str) -> FileApi<'a> {
        let (space, only_owner) = (self.volumes.store.space(&self.volumes.atespace), self.account.ids());
        FileApi {
            sandbox: &*self.sandbox,
            space,
            writers: &self.volumes.writers,
            cwd: &self.cwd,
            user,
            only_owner: self.has_single_id.then_some(only_owner),
        }
    }

    /// Looks `user` up as the start of a command would now.
    pub async fn account_of(&self, user: &str) -> Result<Account, SandboxError> {
        let (sender, account) = tokio::sync::oneshot::channel();
        self.sandbox.in_root(user, Box::new(move |_, account| drop(sender.send(account.clone())))).await?;
        account.await.map_err(|_| SandboxError::Stopped)
    }

    /// The sandbox's users and groups as they are now. A file that cannot be read counts as empty.
    pub async fn accounts(&self) -> Accounts {
        let read = async |path: &str| {
            let text = self.files().read(Path::new(path), MAX_ACCOUNTS_BYTES).await.unwrap_or_default();
            String::from_utf8_lossy(&text).into_owned()
        };
        Accounts { passwd: read("/etc/passwd").await, group: read("/etc/group").await }
    }

    /// Takes a consistent snapshot of all volumes. It is durable, and stays pinned until the next snapshot.
    pub async fn snapshot(&self) -> Result<Files> {
        self.volumes.snapshot(&self.sandbox, &self.disk).await
    }

    /// Takes a snapshot, and returns that of the volume in which commands start.
    pub async fn snapshot_workspace(&self) -> Result<(SnapshotId, Pin)> {
        let files = self.snapshot().await?;
        let snapshot = files.get(&*self.cwd.to_string_lossy()).copied().unwrap_or_else(ax_snapshot::empty);
        Ok((snapshot, self.volumes.store.pin(&self.volumes.atespace, snapshot)))
    }

    /// The latest snapshot, or None if that failed or there is none. No other is taken while the guard is held.
    pub async fn latest_snapshot(&self) -> impl std::ops::Deref<Target = Option<Files>> + Send + '_ {
        self.volumes.latest.lock().await
    }

    /// Whether the files may differ from the latest snapshot. This stops no process.
    pub async fn may_have_changed(&self) -> bool {
        self.volumes.may_have_changed().await
    }

    pub fn file_store(&self) -> &Arc<FileStore> {
        &self.volumes.store
    }

    /// Returns the disk limit in bytes.
    pub fn disk_limit(&self) -> u64 {
        self.disk.limit
    }

    /// The failure to report, if the host has passed its disk limit.
    pub fn over_disk_limit(&self) -> Option<Outcome> {
        self.disk.exceeded()
    }

    pub async fn until_over_disk_limit(&self) -> Outcome {
        self.disk.until_exceeded().await
    }

    pub fn can_keep_memory(&self) -> bool {
        self.memory.is_some()
    }

    /// Saves the memory of all processes. This ends them.
    pub async fn checkpoint(&self, main: &Handle) -> Result<()> {
        // A command that has asked to sleep finds its answer when it wakes.
        let pause = self.sandbox.pause().await;
        if pause.is_ok() && self.usage.answer_sleeper() {
            let _ = tokio::time::timeout(LAST_ANSWER, self.usage.until(|usage| !usage.is_waiting())).await;
        }
        main.keep_as(MAIN);
        if self.sandbox.checkpoint(Afterwards::End).await?.commands.is_empty() {
            return Err(Error::Conflict("the command has ended".into()));
        }
        Ok(())
    }

    /// Whether [`Host::checkpoint_and_run_on`] can work.
    pub fn can_run_on(&self) -> bool {
        self.can_keep_memory() && self.sandbox.can_run_on()
    }

    /// Saves the memory of all processes, which go on once the result is dropped, or if this fails. A host in which
    /// this future is dropped is good only for stopping.
    pub async fn checkpoint_and_run_on(&self) -> Result<Checkpoint> {
        self.memory.as_ref().ok_or(SandboxError::NoCheckpoints)?.clear().await?;
        Ok(self.sandbox.checkpoint(Afterwards::RunOn).await?)
    }

    /// Stores and pins the checkpoint. Call this after the last snapshot, because a later one would drop the pins.
    pub async fn store_memory(&self) -> Result<Memory> {
        let memory = self.memory.as_ref().ok_or_else(|| Error::Internal("the sandbox keeps no memory".into()))?;
        let stored = memory.store(&self.volumes).await;
        memory.clear().await.and(stored)
    }

    /// Starts the gateway of a host that was started with a network.
    pub fn start_gateway(&mut self, spec: NetworkSpec) -> Result<()> {
        let egress = self.egress.take().ok_or_else(|| Error::Internal("the sandbox has no network".into()))?;
        self.env.provided.extend(spec.model.iter().flat_map(|model| model.variables()));
        self.network = Some(Network::start(egress, spec)?);
        Ok(())
    }

    pub fn has_network(&self) -> bool {
        self.network.is_some()
    }

    /// Has the gateway log its counts of repeated connections, so that the next connection is logged before it is
    /// dialled.
    pub async fn flush_connections(&self) -> Result<()> {
        let Some(network) = &self.network else { return Ok(()) };
        network.hooks.flush().await.map_err(Error::Io)
    }

    /// Listens on the sandbox's loopback.
    pub async fn listen(&self, port: u16) -> Result<TcpListener> {
        Ok(self.sandbox.listen(port).await?)
    }

    /// Connects to a port on the sandbox's loopback.
    pub async fn connect(&self, port: u16) -> Result<TcpStream, SandboxError> {
        self.sandbox.connect(port).await
    }

    /// Waits until `policy` says to suspend the host, and returns how long it was idle. Returns None if the sandbox has
    /// ended. `on_freeze` is called with Some on a freeze and with None on a thaw. Dropping the future thaws the host.
    pub async fn until_idle(
        &self,
        policy: &Policy,
        on_freeze: &(dyn Fn(Option<IdleState>) + Sync),
    ) -> Option<Duration> {
        let meter = self.network.as_ref().map(|network| &*network.meter);
        let (sandbox, usage, reclaims_memory) = (&self.sandbox, &self.usage, self.has_memory_limit);
        IdleWatcher { sandbox, usage, meter, reclaims_memory, on_freeze }.watch(policy).await
    }

    /// Whether no request of the sandbox's waits for its answer, and no open connection has had traffic for `time`.
    pub fn has_been_quiet_for(&self, time: Duration) -> bool {
        self.network
            .as_ref()
            .map(|network| network.meter.read())
            .is_none_or(|now| now.unanswered == 0 && (now.open_connections == 0 || now.last_traffic.elapsed() >= time))
    }

    /// Stops every process until the result is dropped.
    pub async fn stop_processes(&self) -> Result<Box<dyn Send>> {
        Ok(self.sandbox.pause().await?)
    }

    /// Waits until another host could share this one's upper folders, and this one can end at no loss: nothing runs in it
    /// or uses it, and `claim` gives something. It is then closed to new uses. The other host waits until the request is
    /// dropped, which the caller does once it has ended this host and taken its last snapshot.
    pub async fn until_files_wanted<T>(&self, claim: impl Fn() -> Option<T>) -> (FilesWanted, T) {
        loop {
            let request = self.volumes.uppers.until_asked().await;
            let _ = tokio::time::timeout(LAST_CALL, self.usage.until(|usage| !usage.is_visited())).await;
            let since = tokio::time::Instant::now();
            if let Some(claimed) = claim()
                && self.sandbox.load().await.is_ok_and(|load| load.processes == 0 && !load.has_shared_memory)
                && self.usage.claim_if_unused_since(since)
            {
                return (request, claimed);
            }
        }
    }

    /// Ends every process. If none is left, this does not wait for the kernel to tear the sandbox down.
    pub async fn end_processes(&self) {
        self.usage.close();
        self.sandbox.vacate().await;
        self.volumes.has_no_processes.store(true, Ordering::Release);
    }

    /// Ends every process, and returns once nothing of the sandbox is left. The files stay.
    pub async fn kill(&self) {
        self.usage.close();
        self.sandbox.stop().await;
        self.volumes.has_no_processes.store(true, Ordering::Release);
    }

    /// Closes the gateway, once the processes have ended. Its hooks may still be called until this returns.
    pub async fn close_gateway(&self) {
        if let Some(network) = &self.network {
            network.close().await;
        }
    }

    /// Ends every process and the gateway, and removes the folders before it returns.
    pub async fn discard(&self) {
        self.kill().await;
        self.close_gateway().await;
        self.volumes.discard().await;
    }
}
