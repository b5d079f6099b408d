//! Forwards one command's streams, signals and exit over the link.

use std::io;
use std::os::fd::AsFd;

use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr};
use tokio::io::AsyncWriteExt;

use super::network::Network;
use super::relay::{Detached, Relay};
use crate::control::PAUSE_TIMEOUT;
use crate::error::Context;
use crate::link::messages::{CommandRequest, End};
use crate::link::{Receiver, Sender, Substream};
use crate::process::{Handle, Process};
use crate::spec::Stdio;
use crate::stream::{Input, Output};

pub(super) struct Attached {
    pub(super) process: Process,
    pub(super) stdio: Stdio,
}

/// An output is closed once it is no longer forwarded, as a reader on the host would close it.
struct ForwardedOutput {
    output: Option<Output>,
    sender: Option<Sender>,
}

impl ForwardedOutput {
    async fn forward(&mut self) {
        if let (Some(output), Some(sender)) = (&mut self.output, &self.sender) {
            sender.send_from(output).await;
        }
        (self.output, self.sender) = (None, None);
    }

    /// Sends what is in the pipe, so that it arrives before the report of the command's end.
    fn flush(&mut self) {
        if let (Some(output), Some(sender)) = (&mut self.output, &self.sender) {
            sender.send(&output.drain());
        }
    }
}

pub(super) async fn forward(
    relay: &Relay,
    network: &Network,
    attached: Attached,
    control: Substream,
    streams: [Substream; 2],
) {
    let Attached { process: Process { mut stdin, stdout, stderr, handle }, stdio } = attached;
    let ((reports, mut requests), [(out, input), (err, _)]) = (control, streams);
    let mut out = ForwardedOutput { output: Some(stdout), sender: Some(out) };
    let mut err = ForwardedOutput { output: stderr, sender: Some(err) };
    let (mut has_exited, mut has_requests) = (false, true);
    let sends_signals = relay.is_early_release && handle.terminal().is_some();
    {
        let mut feeding = Some(Box::pin(feed(input, &mut stdin, sends_signals.then_some(&handle))));
        loop {
            let is_forwarding = out.sender.is_some() || err.sender.is_some();
            tokio::select! {
                biased;
                exit = handle.wait(), if !has_exited && (has_requests || is_forwarding) => {
                    has_exited = true;
                    [&mut out, &mut err].into_iter().for_each(ForwardedOutput::flush);
                    reports.send_message(&exit.map(End::Exited));
                    // gVisor's terminals have no end of file.
                    if handle.terminal().is_some() {
                        out = ForwardedOutput { output: None, sender: None };
                        feeding = None;
                    }
                }
                request = requests.message(), if has_requests => match request {
                    Some(CommandRequest::Signal(signal)) => handle.signal(signal),
                    Some(CommandRequest::KillAll) => handle.kill_all(),
                    Some(CommandRequest::Resize { rows, cols }) => {
                        handle.resize(rows, cols);
                        handle.signal_foreground(libc::SIGWINCH);
                    }
                    Some(CommandRequest::Detach) if !has_exited => break,
                    Some(CommandRequest::Detach) => {}
                    None => has_requests = false,
                },
                Some(()) = async { feeding.as_mut()?.await; Some(()) } => feeding = None,
                _ = async { tokio::join!(out.forward(), err.forward()) }, if is_forwarding => {}
                // A terminal that nobody holds has been hung up.
                else => return handle.signal_foreground(libc::SIGHUP),
            }
        }
    }
    // A process that does not stop is checkpointed anyway, and may see its connections break.
    let pause = relay.init.pause_processes(PAUSE_TIMEOUT).await.ok();
    network.disconnect().await;
    [&mut out, &mut err].into_iter().for_each(ForwardedOutput::flush);
    let keep = || {
        let stdout = out.output.map_or_else(Output::ended, Ok)?;
        let process = Process { stdin, stdout, stderr: err.output, handle }.parts()?;
        io::Result::Ok(Detached {
            process,
            stdio,
            _pause: pause.map(|pause| pause.as_fd().try_clone_to_owned()).transpose()?,
        })
    };
    let detached = keep().context("keep the command's streams");
    reports.send_message(&detached.as_ref().map(|_| End::Detached));
    *relay.persistent.detached.lock().await = detached.ok();
}

async fn feed(mut input: Receiver, stdin: &mut Option<Input>, terminal: Option<&Handle>) {
    let Some(pipe) = stdin else { return };
    while let Some(mut bytes) = input.item().await {
        terminal.inspect(|handle| turn_keys_into_signals(handle, &mut bytes));
        if pipe.write_all(&bytes).await.is_err() {
            break;
        }
    }
    *stdin = None;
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
