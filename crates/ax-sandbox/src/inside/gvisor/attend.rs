//! Carries one command's streams, signals and exit over the link.

use std::io;
use std::os::fd::AsFd;

use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr};
use tokio::io::AsyncWriteExt;

use super::network::Network;
use super::relay::{Kept, Relay};
use crate::control::LONGEST_TO_PAUSE;
use crate::error::Context;
use crate::oci::link::{Lane, Receiver, Sender};
use crate::oci::tunnel::{End, Order};
use crate::process::{Handle, Process};
use crate::spec::Stdio;
use crate::stream::{Input, Output};

pub(super) struct Attached {
    pub(super) process: Process,
    pub(super) stdio: Stdio,
}

/// An output that is not carried any more is closed, as it would be by a reader on the host.
struct Carried {
    output: Option<Output>,
    sender: Option<Sender>,
}

impl Carried {
    async fn carry(&mut self) {
        if let (Some(output), Some(sender)) = (&mut self.output, &self.sender) {
            sender.carry(output).await;
        }
        (self.output, self.sender) = (None, None);
    }

    /// Sends what is in the pipe, so that it arrives ahead of the news of the command's end.
    fn flush(&mut self) {
        if let (Some(output), Some(sender)) = (&mut self.output, &self.sender) {
            sender.send(&output.drain());
        }
    }
}

pub(super) async fn attend(relay: &Relay, network: &Network, attached: Attached, control: Lane, streams: [Lane; 2]) {
    let Attached { process: Process { mut stdin, stdout, stderr, handle }, stdio } = attached;
    let ((reports, mut orders), [(out, input), (err, _)]) = (control, streams);
    let mut out = Carried { output: Some(stdout), sender: Some(out) };
    let mut err = Carried { output: stderr, sender: Some(err) };
    let (mut has_exited, mut has_orders) = (false, true);
    let sends_signals = relay.is_early_release && handle.terminal().is_some();
    {
        let mut feeding = Some(Box::pin(feed(input, &mut stdin, sends_signals.then_some(&handle))));
        loop {
            let is_carrying = out.sender.is_some() || err.sender.is_some();
            tokio::select! {
                biased;
                exit = handle.wait(), if !has_exited && (has_orders || is_carrying) => {
                    has_exited = true;
                    [&mut out, &mut err].into_iter().for_each(Carried::flush);
                    reports.tell(&exit.map(End::Exited));
                    // gVisor's terminals have no end of file.
                    if handle.terminal().is_some() {
                        out = Carried { output: None, sender: None };
                        feeding = None;
                    }
                }
                order = orders.message(), if has_orders => match order {
                    Some(Order::Signal(signal)) => handle.signal(signal),
                    Some(Order::KillAll) => handle.kill_all(),
                    Some(Order::Resize { rows, cols }) => {
                        handle.resize(rows, cols);
                        handle.signal_foreground(libc::SIGWINCH);
                    }
                    Some(Order::Detach) if !has_exited => break,
                    Some(Order::Detach) => {}
                    None => has_orders = false,
                },
                Some(()) = async { feeding.as_mut()?.await; Some(()) } => feeding = None,
                _ = async { tokio::join!(out.carry(), err.carry()) }, if is_carrying => {}
                // A terminal that nobody holds has been hung up.
                else => return handle.signal_foreground(libc::SIGHUP),
            }
        }
    }
    // A process that will not stand still is kept all the same, and may see its connections break.
    let pause = relay.init.pause(LONGEST_TO_PAUSE).await.ok();
    network.cut().await;
    [&mut out, &mut err].into_iter().for_each(Carried::flush);
    let keep = || {
        let stdout = out.output.map_or_else(Output::ended, Ok)?;
        let process = Process { stdin, stdout, stderr: err.output, handle }.parts()?;
        io::Result::Ok(Kept {
            process,
            stdio,
            _pause: pause.map(|pause| pause.as_fd().try_clone_to_owned()).transpose()?,
        })
    };
    let kept = keep().context("keep the command's streams");
    reports.tell(&kept.as_ref().map(|_| End::Detached));
    *relay.lasting.kept.lock().await = kept.ok();
}

async fn feed(mut input: Receiver, stdin: &mut Option<Input>, terminal: Option<&Handle>) {
    let Some(pipe) = stdin else { return };
    while let Some(mut bytes) = input.item().await {
        terminal.inspect(|handle| take_signals(handle, &mut bytes));
        if pipe.write_all(&bytes).await.is_err() {
            break;
        }
    }
    *stdin = None;
}

/// Does what a terminal does with Ctrl-C and Ctrl-\.
fn take_signals(handle: &Handle, bytes: &mut Vec<u8>) {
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
