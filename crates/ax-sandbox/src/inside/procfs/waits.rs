//! What the sleeping processes of the sandbox wait for, as far as `/proc` shows it.

use std::io;
use std::os::fd::OwnedFd;

use libc::c_long;
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::{numbers, processes, read};
use crate::egress::PROXY;
use crate::inside::capture::REDIRECT_PORT;

/// The state of a listening socket in `/proc/net/tcp`.
const LISTEN: &str = "0A";

/// Returns the TCP ports on which something listens, without the gateway's.
pub(crate) fn listening_ports(proc: &OwnedFd) -> Vec<u16> {
    let tables = ["net/tcp", "net/tcp6"].map(|table| read(proc, table).unwrap_or_default());
    let ports = tables.iter().flat_map(|table| table.lines()).filter_map(listening_port);
    ports.filter(|port| ![REDIRECT_PORT, PROXY.port()].contains(port)).collect()
}

fn listening_port(line: &str) -> Option<u16> {
    let [_, local, _, LISTEN, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    u16::from_str_radix(local.rsplit(':').next()?, 16).ok()
}

/// Whether a process is in a timed wait, or has a POSIX timer or a running timerfd. It is also true if a process cannot
/// be examined, as under gVisor or if it keeps tracers out.
pub(crate) fn shows_timer(proc: &OwnedFd) -> io::Result<bool> {
    Ok(processes(proc)?.iter().any(|process| has_timer(proc, process.pid).unwrap_or(true)))
}

fn has_timer(proc: &OwnedFd, pid: i32) -> Option<bool> {
    for tid in numbers(proc, &format!("{pid}/task")).ok()? {
        if has_timeout(pid, &read(proc, &format!("{pid}/task/{tid}/syscall")).ok()?)? {
            return Some(true);
        }
    }
    let is_running_timerfd = |fd: i32| {
        let info = read(proc, &format!("{pid}/fdinfo/{fd}")).unwrap_or_default();
        info.lines().filter_map(|line| line.strip_prefix("it_value: ")).any(|left| left != "(0, 0)")
    };
    let has_posix_timer = !read(proc, &format!("{pid}/timers")).ok()?.is_empty();
    Some(has_posix_timer || numbers(proc, &format!("{pid}/fdinfo")).ok()?.into_iter().any(is_running_timerfd))
}

/// `call` is a system call's number, and its arguments in hexadecimal.
fn has_timeout(pid: i32, call: &str) -> Option<bool> {
    let mut words = call.split_whitespace();
    let number: c_long = words.next()?.parse().ok()?;
    let mut argument = |index| u64::from_str_radix(words.nth(index)?.strip_prefix("0x")?, 16).ok();
    let is_set = |pointer: u64| pointer != 0;
    let is_finite = |milliseconds: u64| milliseconds & (1 << 31) == 0;
    match number {
        // A timed wait goes on as `restart_syscall` once it has been stopped for a snapshot.
        libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_restart_syscall => Some(true),
        libc::SYS_ppoll | libc::SYS_rt_sigtimedwait => argument(2).map(is_set),
        libc::SYS_futex | libc::SYS_futex_waitv | libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => {
            argument(3).map(is_set)
        }
        libc::SYS_pselect6 | libc::SYS_mq_timedreceive | libc::SYS_mq_timedsend | libc::SYS_io_getevents => {
            argument(4).map(is_set)
        }
        libc::SYS_epoll_pwait => argument(3).map(is_finite),
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
        | libc::SYS_accept
        | libc::SYS_accept4 => socket_has_timeout(pid, argument(0)?, Timeout::Recv),
        libc::SYS_write | libc::SYS_writev | libc::SYS_sendto | libc::SYS_sendmsg | libc::SYS_connect => {
            socket_has_timeout(pid, argument(0)?, Timeout::Send)
        }
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => argument(4).map(is_set),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => argument(2).map(is_finite),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => argument(3).map(is_finite),
        _ => Some(false),
    }
}

/// Whether a process's descriptor is a socket with `SO_RCVTIMEO` or `SO_SNDTIMEO`.
fn socket_has_timeout(pid: i32, fd: u64, direction: Timeout) -> Option<bool> {
    let process = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
    let copy = pidfd_getfd(process, fd.try_into().ok()?, PidfdGetfdFlags::empty()).ok()?;
    Some(socket_timeout(copy, direction).is_ok_and(|timeout| timeout.is_some()))
}
