//! Messages between the server, the zygote and PID 1: JSON and descriptors on packet sockets.
//!
//! Each request to PID 1 brings a socket of its own for the answer, so requests need no ids and can be abandoned.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::bundle::Bundle;
use crate::error::{Context, Error};
use crate::spec::{Command, Limits, Spec, Users};
use crate::sys::watch;

/// The zygote's command line.
pub(crate) const LAUNCHER_ARGV: [&str; 2] = ["ax-sandbox", "--internal-launcher"];
/// The command line of a process that prints the ids that a server would get, as JSON, to its standard error.
pub(crate) const ID_TRIAL_ARGV: [&str; 2] = ["ax-sandbox", "--internal-ids"];

const MAX_PACKET: usize = 4096;
const MAX_FDS: usize = 8;
/// This body says that the message was too long for a packet, and is in the last descriptor.
const IN_MEMFD: &[u8] = b"@";

/// What a spare is to prepare.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SpareSetup {
    pub(crate) network: bool,
    /// The limits of its cgroups.
    pub(crate) limits: Limits,
    /// None under an OCI runtime, or with an image's own PID 1. The tree is then built at the start.
    pub(crate) root: Option<RootKind>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum RootKind {
    /// A read-only root with the host's system.
    OfHost,
    /// A root that can be written, and the users that it has.
    Own(Option<Users>),
}

/// The first message to a spare. It comes with the files of the cgroups that were made for it.
#[derive(Serialize, Deserialize)]
pub(crate) struct PrepareRequest {
    pub(crate) setup: SpareSetup,
    /// The cgroups to show in `/sys`.
    pub(crate) cgroups: Vec<Shown>,
    /// The folders of those that are its own.
    pub(crate) cgroup_folders: Vec<PathBuf>,
}

/// The second message to a spare, and the first to any other PID 1. It comes with the files of the sandbox's cgroups.
#[derive(Serialize, Deserialize)]
pub(crate) struct BuildRequest {
    pub(crate) spec: Spec,
    pub(crate) bundle: Option<Bundle>,
    /// The cgroups to show in `/sys`.
    pub(crate) cgroups: Vec<Shown>,
}

/// A cgroup that the sandbox's `/sys` has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Shown {
    pub(crate) path: PathBuf,
    pub(crate) folder: PathBuf,
    /// If not, it is the server's, and is mounted but covered.
    pub(crate) is_own: bool,
}

/// What the server sends on a command's socket.
#[derive(Serialize, Deserialize)]
pub(crate) enum Signal {
    ToGroup(i32),
    /// Signals the youngest group of the command's session, which stands in for a terminal's foreground.
    ToForeground(i32),
    /// Kills the command and all that it has started. Its exit is reported once they are gone.
    KillAll,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Answered with a pid and descriptors: the report, stdout, then stdin and stderr if there are any. The socket
    /// then carries [`Signal`]s in, and the exit code out. A descriptor ahead of that socket becomes the command's stdin.
    ///
    /// On the report, the new process sends its pid, and then an error unless `exec` closes the socket.
    Spawn { command: Command, as_init: bool },
    /// Answered with a [`Load`](crate::Load).
    Measure,
    /// Answered with [`Waits`](crate::Waits).
    ListWaits,
    /// Answered with the paths of the files that processes have mapped into memory.
    ListMappedFiles,
    /// Answered once no folder is half rebuilt for a rename. No other is begun, so the sandbox may then be killed.
    EndRenames,
    /// Answered with the number of calls for a hard link so far, if this PID 1 holds those.
    CountLinkCalls,
    /// Answered once every other process has stopped, with whether there is none. They resume when the socket closes.
    Pause,
    /// Answered if no other process is left, and then PID 1 ends.
    ExitIfEmpty,
    /// Not answered. From now on the sandbox ends itself, unless another of these comes within that time.
    Heartbeat(std::time::Duration),
    /// Answered with a descriptor of `/`, and one of the commands' user namespace if that has more than one id.
    OpenRoot,
    /// Answered with an unbound TCP socket, which stays in the sandbox's network wherever it is passed.
    OpenSocket { ipv6: bool },
    /// The same for UDP and IPv4.
    OpenDatagramSocket,
}

pub(crate) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    if body.len() <= MAX_PACKET {
        return send_packet(socket, &body, fds);
    }
    let mut memfd = File::from(memfd_create("message", MemfdFlags::CLOEXEC)?);
    memfd.write_all(&body)?;
    memfd.rewind()?;
    send_packet(socket, IN_MEMFD, &[fds, &[memfd.as_fd()]].concat())
}

fn send_packet(socket: impl AsFd, body: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    assert!(rights.push(SendAncillaryMessage::ScmRights(fds)), "too many descriptors for one message");
    rustix::io::retry_on_intr(|| sendmsg(&socket, &[IoSlice::new(body)], &mut rights, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Answers a request. An requester that has gone away needs no answer.
pub(crate) fn answer<T: Serialize>(socket: impl AsFd, result: Result<(T, Vec<OwnedFd>), Error>) {
    let _ = match result {
        Ok((value, fds)) => send(socket, &Ok::<T, Error>(value), &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>()),
        Err(error) => send(socket, &Err::<T, Error>(error), &[]),
    };
}

/// Answers a request that gets no descriptors.
pub(crate) fn answer_value<T: Serialize>(socket: impl AsFd, result: Result<T, Error>) {
    answer(socket, result.map(|value| (value, Vec::new())));
}

/// Returns `None` once the other end has closed.
pub(crate) fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    let mut packet = [0; MAX_PACKET];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let mut was_reset = false;
    let received = loop {
        match recvmsg(&socket, &mut [IoSliceMut::new(&mut packet)], &mut rights, RecvFlags::CMSG_CLOEXEC) {
            // A peer that closed with unread messages is reported once, ahead of what it had sent.
            Err(Errno::CONNRESET) if !was_reset => was_reset = true,
            // gVisor reports it afterwards, and for ever.
            Err(Errno::CONNRESET) => return Ok(None),
            Err(Errno::INTR) => {}
            other => break other?,
        }
    };
    let mut fds = Vec::new();
    for message in rights.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = message {
            fds.extend(received);
        }
    }
    if received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE.into());
    }
    let message = match &packet[..received.bytes] {
        [] => return Ok(None),
        IN_MEMFD => {
            let mut body = Vec::new();
            File::from(fds.pop().ok_or(Errno::BADMSG)?).read_to_end(&mut body)?;
            serde_json::from_slice(&body)?
        }
        body => serde_json::from_slice(body)?,
    };
    Ok(Some((message, fds)))
}

/// The server's end of a socket. Every method is cancel-safe.
#[derive(Debug)]
pub(crate) struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    pub(crate) fn new(socket: OwnedFd) -> Result<Self, Error> {
        watch(socket, Interest::READABLE | Interest::WRITABLE).map(Self).context("watch a socket")
    }

    /// Returns a channel and the descriptor of its other end.
    pub(crate) fn open() -> Result<(Self, OwnedFd), Error> {
        let (ours, theirs) = pair().context("open a socket to the sandbox")?;
        Ok((Self::new(ours)?, theirs))
    }

    pub(crate) async fn send(&self, message: &impl Serialize, fds: &[BorrowedFd<'_>]) -> Result<(), Error> {
        match self.0.async_io(Interest::WRITABLE, |socket| send(socket, message, fds)).await {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET)) => Err(Error::Stopped),
            other => other.context("send a request to the sandbox"),
        }
    }

    /// Waits for what [`answer`] sent. A closed socket is [`Error::Stopped`].
    pub(crate) async fn answer<T: DeserializeOwned>(&self) -> Result<(T, Vec<OwnedFd>), Error> {
        let received = self.0.async_io(Interest::READABLE, |socket| receive::<Result<T, Error>>(socket)).await;
        let (result, fds) = received.context("read the sandbox's answer")?.ok_or(Error::Stopped)?;
        Ok((result?, fds))
    }

    /// Waits for an answer that consists of one descriptor.
    pub(crate) async fn descriptor(&self) -> Result<OwnedFd, Error> {
        let ((), mut fds) = self.answer().await?;
        fds.pop().ok_or(Errno::BADMSG).context("read the sandbox's answer")
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
