//! The server's end of the link to the relay in gVisor, out of which no descriptor can be passed.
//!
//! What the guest sends to the network is dialled again in the stage's network, where the gateway listens as it does
//! for any sandbox. So the guest reaches nothing that a native sandbox would not.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::{TcpStream, UdpSocket};
use tokio::sync::{Mutex, Semaphore};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::link::{Lane, Link, Receiver, Sender, Side, splice};
use crate::control::Control;
use crate::egress::DNS;
use crate::error::{Context, Error};
use crate::load::{Load, Waits};
use crate::process::Process;
use crate::spec::{Command, Spec, Stdio};
use crate::stream::{Input, Output};
use crate::wire::Request;

/// Further ones wait in the guest, so that it cannot use up the server's descriptors.
pub(crate) const MAX_CONNECTIONS: usize = 512;
/// How long what a command sent just before its end gets to leave.
const LAST_WORDS: Duration = Duration::from_secs(1);
const LONGEST_LOOKUP: Duration = Duration::from_secs(10);

/// What the server opens lanes for. The first item back is a `Result`.
#[derive(Serialize, Deserialize)]
pub(crate) enum Inward {
    /// The first on every link.
    Start(Box<Spec>),
    /// Has three lanes: [`Order`]s and the end of the command; stdin and stdout; and stderr. Answered with a pid and
    /// the [`Stdio`].
    Spawn {
        command: Command,
        as_init: bool,
    },
    /// Like `Spawn`, for the command that was detached.
    Resume,
    Measure,
    ListWaits,
    /// It lasts as long as the lane, and is given up if it takes longer than this to begin.
    Pause(std::time::Duration),
    /// Connections to this port of the guest's loopback are to come out as [`Outward::Dial`].
    Listen(u16),
    Connect(u16),
    /// Kills every process, and is answered once what they sent to the network is out.
    Finish,
}

/// What the guest opens a lane for.
#[derive(Serialize, Deserialize)]
pub(crate) enum Outward {
    Dial(SocketAddr),
    /// One packet each way.
    LookUp,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Signal(i32),
    KillAll,
    Resize {
        rows: u16,
        cols: u16,
    },
    /// Stops every process, cuts every connection, and keeps this command for the next link.
    Detach,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum End {
    Exited(i32),
    Detached,
}

/// A command on the far side.
#[derive(Debug)]
pub(crate) struct Remote {
    pub(crate) orders: Sender,
    reports: Mutex<Receiver>,
}

impl Remote {
    /// All that the command wrote has arrived by then.
    pub(crate) async fn end(&self) -> Result<End, Error> {
        self.reports.lock().await.answer().await
    }
}

#[derive(Debug)]
enum Pipes {
    InUse(JoinHandle<(Input, BufReader<Output>)>),
    Idle { _open: (Input, BufReader<Output>) },
}

#[derive(Debug)]
pub(crate) struct Tunnel {
    link: Arc<Link>,
    /// Once the link has ended. The relay would end if they closed.
    pipes: Mutex<Pipes>,
}

impl Tunnel {
    pub(crate) fn new(stage: Arc<Control>, mut input: Input, output: Output) -> Self {
        let ((link, frames), room) = (Link::new(Side::Server), Arc::new(Semaphore::new(2 * MAX_CONNECTIONS)));
        let accept = move |purpose, mut lanes: Vec<Lane>| {
            if let (Some(lane), Ok(place)) = (lanes.pop(), room.clone().try_acquire_owned()) {
                let stage = stage.clone();
                tokio::spawn(async move {
                    match purpose {
                        Outward::Dial(address) => dial(&stage, address, lane).await,
                        Outward::LookUp => drop(timeout(LONGEST_LOOKUP, look_up(&stage, lane)).await),
                    }
                    drop(place);
                });
            }
        };
        let running = link.clone();
        let pipes = tokio::spawn(async move {
            let mut output = BufReader::new(output);
            // However it ends, the sandbox is then seen as stopped.
            let _ = running.run(frames, &mut output, &mut input, accept).await;
            (input, output)
        });
        Self { link, pipes: Mutex::new(Pipes::InUse(pipes)) }
    }

    pub(crate) async fn start(&self, spec: Spec) -> Result<(), Error> {
        self.link.ask(&Inward::Start(Box::new(spec))).await.map(|((), _)| ())
    }

    /// `purpose` is `Spawn` or `Resume`.
    pub(crate) async fn attach(&self, purpose: &Inward) -> Result<Process, Error> {
        const ACTION: &str = "take over the command's streams";
        let [(orders, mut reports), (input, stdout), (_, stderr)] = self.link.open(purpose);
        let (pid, stdio) = reports.answer().await?;
        let (has_stdin, has_stderr) = match stdio {
            Stdio::Pipes { stdin, merge_stderr } => (stdin, !merge_stderr),
            Stdio::Terminal { .. } => (true, false),
        };
        let feed = || {
            let (read, write) = std::io::pipe()?;
            let mut read = Output::new(read.into())?;
            tokio::spawn(async move { input.carry(&mut read).await });
            Input::new(write.into())
        };
        let stdin = has_stdin.then(feed).transpose().context(ACTION)?;
        let remote = Remote { orders, reports: Mutex::new(reports) };
        Ok(Process::remote(pid, remote, stdin, stdout, has_stderr.then_some(stderr)))
    }

    pub(crate) async fn load(&self) -> Result<Load, Error> {
        Ok(self.link.ask(&Inward::Measure).await?.0)
    }

    pub(crate) async fn waits(&self) -> Result<Waits, Error> {
        Ok(self.link.ask(&Inward::ListWaits).await?.0)
    }

    pub(crate) async fn pause(&self, patience: std::time::Duration) -> Result<Lane, Error> {
        Ok(self.link.ask::<()>(&Inward::Pause(patience)).await?.1)
    }

    pub(crate) async fn listen(&self, port: u16) -> Result<(), Error> {
        self.link.ask(&Inward::Listen(port)).await.map(|((), _)| ())
    }

    pub(crate) async fn connect(&self, stage: &Control, port: u16) -> Result<TcpStream, Error> {
        let ((), lane) = self.link.ask(&Inward::Connect(port)).await?;
        let (near, far) = (stage.socket(false).await?, stage.socket(false).await?);
        let pair = async {
            far.bind((Ipv4Addr::LOCALHOST, 0).into())?;
            let listener = far.listen(1)?;
            let near = near.connect(listener.local_addr()?).await?;
            std::io::Result::Ok((near, listener.accept().await?.0))
        };
        let (near, mut far) = pair.await.context(format_args!("connect to port {port} in the sandbox"))?;
        tokio::spawn(async move { splice(&mut far, lane, ()).await });
        Ok(near)
    }

    pub(crate) async fn finish(&self) {
        // The sandbox is ended either way.
        let _ = timeout(LAST_WORDS, self.link.ask::<()>(&Inward::Finish)).await;
    }

    /// Leaves the pipes empty, and the relay waiting for another link.
    pub(crate) async fn close(&self) -> Result<(), Error> {
        self.link.say_goodbye();
        let mut pipes = self.pipes.lock().await;
        let Pipes::InUse(running) = &mut *pipes else { return Err(Error::Stopped) };
        let (input, mut output) = running.await.map_err(|_| Error::Stopped)?;
        let is_at_rest = output.read_u8().await;
        *pipes = Pipes::Idle { _open: (input, output) };
        is_at_rest.map(drop).map_err(|_| Error::Stopped)
    }
}

async fn dial(stage: &Control, address: SocketAddr, lane: Lane) {
    let dialled = async { stage.socket(address.is_ipv6()).await?.connect(address).await.context("connect") }.await;
    lane.0.tell(&dialled.as_ref().map(drop));
    if let Ok(mut stream) = dialled {
        splice(&mut stream, lane, ()).await;
    }
}

async fn look_up(stage: &Control, (sender, mut receiver): Lane) -> Option<()> {
    let socket = UdpSocket::from_std(stage.descriptor(Request::OpenDatagramSocket).await.ok()?.into()).ok()?;
    socket.send_to(&receiver.item().await?, DNS).await.ok()?;
    let mut answer = vec![0; 4096];
    let length = socket.recv(&mut answer).await.ok()?;
    sender.send(&answer[..length]);
    Some(())
}
