//! Forwards one command's streams, signals and exit over the link, and keeps them through a checkpoint.

use std::io;

use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr};
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;

use crate::error::Error;
use crate::link::messages::CommandRequest;
use crate::link::{Receiver, Sender, Substream};
use crate::process::{Handle, Parts, Process};
use crate::spec::Stdio;
use crate::stream::{Input, Output};

/// The link's side of a command, which belongs to no event loop. A stream that has ended is `None`.
pub(super) struct Attachment {
    name: Option<String>,
    pid: i32,
    stdio: Stdio,
    has_exited: bool,
    reports: Sender,
    requests: Option<Receiver>,
    input: Option<Receiver>,
    /// Input that has arrived, and that the command's pipe has not taken yet.
    unwritten: Vec<u8>,
    out: Option<Sender>,
    err: Option<Sender>,
}

/// A command as a checkpoint holds it.
pub(super) struct Detached {
    process: Parts,
    attachment: Attachment,
}

impl Attachment {
    /// Also answers the request that the substreams came with.
    pub(super) fn new(pid: i32, stdio: Stdio, substreams: [Substream; 3]) -> Self {
        let [(reports, requests), (out, input), (err, _)] = substreams;
        reports.send_message(&Ok::<_, Error>((pid, stdio)));
        let (requests, input, out, err) = (Some(requests), Some(input), Some(out), Some(err));
        Self { name: None, pid, stdio, has_exited: false, reports, requests, input, unwritten: Vec::new(), out, err }
    }
}

impl Detached {
    /// The command's name, unless it has exited.
    pub(super) fn name(&self) -> Option<&str> {
        self.attachment.name.as_deref().filter(|_| !self.attachment.has_exited)
    }

    /// Takes what is left of a link that will not run again.
    pub(super) fn leave_link(&mut self) {
        let Attachment { has_exited, input, unwritten, out, err, .. } = &mut self.attachment;
        unwritten.extend(input.iter_mut().flat_map(Receiver::drain));
        input.take_if(|input| input.has_ended());
        // What the command has left running would die of writing to a closed pipe.
        if *has_exited {
            (*out, *err) = (None, None);
        }
    }

    /// Moves the command to the substreams of a new link.
    pub(super) fn reattach(&mut self, substreams: [Substream; 3]) {
        let old = &mut self.attachment;
        let stdio = match old.stdio {
            Stdio::Pipes { merge_stderr, .. } => Stdio::Pipes { stdin: old.input.is_some(), merge_stderr },
            terminal @ Stdio::Terminal { .. } => terminal,
        };
        let mut new = Attachment::new(old.pid, stdio, substreams);
        (new.name, new.unwritten) = (old.name.take(), std::mem::take(&mut old.unwritten));
        new.input.take_if(|_| old.input.is_none());
        *old = new;
    }

    pub(super) fn resume(self) -> Result<(Process, Attachment), Error> {
        Ok((Process::from_parts(self.process)?, self.attachment))
    }
}

/// Returns the command once it is `detaching`, or `None` once nothing of it is left to forward. With `sends_signals`,
/// this does the work of a terminal that sends none.
pub(super) async fn forward(
    process: Process,
    mut attachment: Attachment,
    sends_signals: bool,
    detaching: &mut watch::Receiver<bool>,
) -> Option<Detached> {
    let Process { mut stdin, stdout, mut stderr, handle } = process;
    let mut stdout = Some(stdout);
    let Attachment { name, has_exited, reports, requests, input, unwritten, out, err, .. } = &mut attachment;
    loop {
        let is_feeding = stdin.is_some() || input.is_some();
        let is_forwarding = stdout.is_some() || stderr.is_some() || out.is_some() || err.is_some();
        if requests.is_none() && !is_feeding && !is_forwarding {
            // A terminal that nobody holds has been hung up.
            handle.signal_foreground(libc::SIGHUP);
            return None;
        }
        tokio::select! {
            biased;
            exit = handle.wait(), if !*has_exited => {
                *has_exited = true;
                flush(&mut stdout, out.as_ref());
                flush(&mut stderr, err.as_ref());
                reports.send_message(&exit);
                // gVisor's terminals have no end of file.
                if handle.terminal().is_some() {
                    (stdout, *out, stdin, *input) = (None, None, None, None);
                }
            }
            Some(request) = async { Some(requests.as_mut()?.message().await) } => match request {
                Some(CommandRequest::Signal(signal)) => handle.signal(signal),
                Some(CommandRequest::KillAll) => handle.kill_all(),
                Some(CommandRequest::Resize { rows, cols }) => {
                    handle.resize(rows, cols);
                    handle.signal_foreground(libc::SIGWINCH);
                }
                Some(CommandRequest::KeepAs(given)) => *name = Some(given),
                None => *requests = None,
            },
            () = async { drop(detaching.wait_for(|is_detaching| *is_detaching).await) } => break,
            () = feed(input, unwritten, &mut stdin, sends_signals.then_some(&handle)), if is_feeding => {}
            _ = async { tokio::join!(pass_on(&mut stdout, out), pass_on(&mut stderr, err)) }, if is_forwarding => {}
        }
    }
    flush(&mut stdout, out.as_ref());
    flush(&mut stderr, err.as_ref());
    let stdout = stdout.map_or_else(Output::ended, io::Result::Ok).ok()?;
    Some(Detached { process: Process { stdin, stdout, stderr, handle }.parts().ok()?, attachment })
}

/// Sends an output on, or discards it if it has no sender. It is closed once it is no longer wanted, as a reader on the
/// host would close it. This is cancel-safe.
async fn pass_on(output: &mut Option<Output>, sender: &mut Option<Sender>) {
    match (output.as_mut(), sender.as_ref()) {
        (Some(output), Some(sender)) => sender.send_from(output).await,
        (Some(output), None) => drop(tokio::io::copy(output, &mut tokio::io::sink()).await),
        (None, _) => {}
    }
    (*output, *sender) = (None, None);
}

/// Sends what is in the pipe, so that it arrives before the next report or answer.
fn flush(output: &mut Option<Output>, sender: Option<&Sender>) {
    if let (Some(output), Some(sender)) = (output, sender) {
        sender.send(&output.drain());
    }
}

/// Writes the input to the command until either ends. This is cancel-safe.
async fn feed(input: &mut Option<Receiver>, unwritten: &mut Vec<u8>, stdin: &mut Option<Input>, keys: Option<&Handle>) {
    while let Some(pipe) = stdin {
        if unwritten.is_empty() {
            let Some(receiver) = input else { break };
            let Some(bytes) = receiver.item().await else { break };
            *unwritten = bytes;
            keys.inspect(|handle| turn_keys_into_signals(handle, unwritten));
        } else {
            let Ok(count) = pipe.write(unwritten).await else { break };
            unwritten.drain(..count);
        }
    }
    (*stdin, *input, *unwritten) = (None, None, Vec::new());
}

/// Does what a terminal does with Ctrl-C and Ctrl-\.
fn turn_keys_into_signals(handle: &Handle, bytes: &mut Vec<u8>) {
    let modes = handle.terminal().and_then(|terminal| tcgetattr(terminal).ok());
    let Some(modes) = modes.filter(|modes| modes.local_modes.contains(LocalModes::ISIG)) else { return };
    for (code, signal) in [(SpecialCodeIndex::VINTR, libc::SIGINT), (SpecialCodeIndex::VQUIT, libc::SIGQUIT)] {
        let key = modes.special_codes[code];
        if key != 0 && bytes.contains(&key) {
            bytes.retain(|byte| *byte != key);
            // A shell that edits a line has no job in the foreground.
            if modes.local_modes.contains(LocalModes::ICANON) {
                handle.signal_foreground(signal)
            } else {
                handle.signal(signal)
            }
        }
    }
}
