//! The messages that the server and the relay in gVisor exchange over their link.

use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::spec::{Command, Spec};

/// Further connections wait in the guest, so that it cannot use up the server's descriptors.
pub(crate) const MAX_CONNECTIONS: usize = 512;

/// What the server opens substreams for. The first item that comes back is a `Result`.
#[derive(Serialize, Deserialize)]
pub(crate) enum ServerRequest {
    /// The first request whenever a link runs. It is answered with whether the guest can run on after a checkpoint.
    Start(Box<Spec>),
    /// Has three substreams: [`CommandRequest`]s and the command's exit code; stdin and stdout; and stderr. It is
    /// answered with a pid and the command's `Stdio`.
    Spawn {
        command: Command,
        as_init: bool,
    },
    /// Stops every process, cuts every connection, and keeps the commands for after a checkpoint. It is answered with
    /// the names of those that have not exited.
    Detach,
    /// Like `Spawn`, for a command of this name that was detached from another link.
    Reattach(String),
    /// Lets the processes go on after `Detach`.
    Resume,
    Measure,
    ListWaits,
    ListMappedFiles,
    /// The pause lasts as long as the substream. It fails if the processes take longer than this to stop.
    Pause(Duration),
    /// Has connections to this port of the guest's loopback come out as [`GuestRequest::Dial`].
    Listen(u16),
    Connect(u16),
    /// Kills every process, and is answered once what they sent to the network has left the guest.
    Finish,
}

/// What the guest opens a substream for.
#[derive(Serialize, Deserialize)]
pub(crate) enum GuestRequest {
    Dial(SocketAddr),
    /// A DNS query, with one packet each way.
    LookUp,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum CommandRequest {
    Signal(i32),
    KillAll,
    Resize {
        rows: u16,
        cols: u16,
    },
    /// Gives the command a name for [`ServerRequest::Reattach`].
    KeepAs(String),
}
