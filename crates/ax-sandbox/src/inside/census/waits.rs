//! What the sleeping processes of the sandbox wait for.

use std::io;
use std::os::fd::OwnedFd;

use libc::c_long;

use super::{numbers, processes, read};
use crate::egress::PROXY;
use crate::inside::capture::REDIRECT_PORT;
use crate::load::Waits;

/// The state of a listening socket in `/proc/net/tcp`.
const LISTEN: &str = "0A";

pub(crate) fn waits(proc: &OwnedFd) -> io::Result<Waits> {
    let tables = ["net/tcp", "net/tcp6"].map(|table| read(proc, table).unwrap_or_default());
    let ports = tables.iter().flat_map(|table| table.lines()).filter_map(listening_port);
    let has_timer = processes(proc)?.iter().any(|process| {
        let threads = numbers(proc, &format!("{}/task", process.pid)).unwrap_or_default();
        // gVisor does not show the call, and nor does a process that keeps tracers out.
        let mut calls = threads.into_iter().map(|tid| read(proc, &format!("{}/task/{tid}/syscall", process.pid)));
        calls.any(|call| call.ok().and_then(|call| has_timeout(&call)).unwrap_or(true))
            || read(proc, &format!("{}/timers", process.pid)).is_ok_and(|timers| !timers.is_empty())
    });
    Ok(Waits { ports: ports.filter(|port| ![REDIRECT_PORT, PROXY.port()].contains(port)).collect(), has_timer })
}

fn listening_port(line: &str) -> Option<u16> {
    let [_, local, _, LISTEN, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    u16::from_str_radix(local.rsplit(':').next()?, 16).ok()
}

/// `call` is a system call's number and its arguments in hexadecimal.
fn has_timeout(call: &str) -> Option<bool> {
    let mut words = call.split_whitespace();
    let number: c_long = words.next()?.parse().ok()?;
    let mut argument = |index| u64::from_str_radix(words.nth(index)?.strip_prefix("0x")?, 16).ok();
    let is_set = |pointer: u64| pointer != 0;
    let is_finite = |milliseconds: u64| milliseconds & (1 << 31) == 0;
    match number {
        // A timed wait goes on as `restart_syscall` once it has been stopped for a snapshot.
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_restart_syscall => Some(true),
        libc::SYS_ppoll | libc::SYS_rt_sigtimedwait => argument(2).map(is_set),
        libc::SYS_futex | libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => argument(3).map(is_set),
        libc::SYS_pselect6 => argument(4).map(is_set),
        libc::SYS_epoll_pwait => argument(3).map(is_finite),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => argument(4).map(is_set),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => argument(2).map(is_finite),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => argument(3).map(is_finite),
        _ => Some(false),
    }
}
