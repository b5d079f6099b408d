//! Uses ptrace to have a sleeping process call `getitimer`, and then puts it back into the system call that it was in.
//! The process notices nothing.

use std::{io, mem};

use libc::{c_long, user_regs_struct};
use rustix::process::WaitStatus;

use crate::sys::checked;

/// The upper bits of the wait status, for the two kinds of stop that we cause.
const INTERRUPT_STOP: i32 = libc::PTRACE_EVENT_STOP << 8 | libc::SIGTRAP;
const SYSCALL_STOP: i32 = 0x80 | libc::SIGTRAP;
/// The kernel's results for "repeat this call unless a signal handler runs", and "go on with `restart_syscall`".
const ERESTARTNOHAND: i64 = 514;
const ERESTART_RESTARTBLOCK: i64 = 516;
const SYSCALL_INSTRUCTION_BYTES: u64 = 2;
/// The result goes this far below the stack pointer, which is past the 128 bytes that a function may use there.
const RESULT_OFFSET: u64 = 128 + size_of::<libc::itimerval>() as u64;

pub(super) struct Tracee {
    pid: i32,
    /// The registers to restore, once they have been changed.
    saved: Option<user_regs_struct>,
    next: Stop,
}

/// The stops that a tracee passes, in their order.
#[derive(Clone, Copy)]
enum Stop {
    Interrupted,
    EnteringCall,
    LeavingCall,
    /// The kernel repeats an interrupted call only after this kind of stop.
    InterruptedAgain {
        has_alarm: bool,
    },
}

impl Tracee {
    /// Returns `None` if the process may not be traced.
    pub(super) fn attach(pid: i32) -> Option<Self> {
        let tracee = Self { pid, saved: None, next: Stop::Interrupted };
        tracee.request(libc::PTRACE_SEIZE, libc::PTRACE_O_TRACESYSGOOD).ok()?;
        tracee.request(libc::PTRACE_INTERRUPT, 0).ok().map(|()| tracee)
    }

    pub(super) fn pid(&self) -> i32 {
        self.pid
    }

    /// Handles one stop. Once the process is released, returns whether it has an alarm or that could not be found out.
    pub(super) fn advance(&mut self, status: WaitStatus) -> Option<bool> {
        let stop = status.as_raw() >> 8;
        let next = match (self.next, stop) {
            (Stop::Interrupted, INTERRUPT_STOP) => self.begin_call().map(|()| Stop::EnteringCall),
            (Stop::EnteringCall, SYSCALL_STOP) => self.request(libc::PTRACE_SYSCALL, 0).map(|()| Stop::LeavingCall),
            (Stop::LeavingCall, SYSCALL_STOP) => self.end_call().map(|has_alarm| Stop::InterruptedAgain { has_alarm }),
            (Stop::InterruptedAgain { has_alarm }, INTERRUPT_STOP) => return self.release(0, has_alarm),
            // A signal has arrived, which the process must get.
            (_, ..SYSCALL_STOP) => return self.release(stop, true),
            _ => return self.release(0, true),
        };
        match next {
            Ok(next) => self.next = next,
            Err(_) => return self.release(0, true),
        }
        None
    }

    fn begin_call(&mut self) -> io::Result<()> {
        let mut saved = self.registers()?;
        if saved.orig_rax.cast_signed() < 0 {
            return Err(io::Error::other("the process is not in a system call"));
        }
        // The call has no timeout, so repeating it hides the interruption, and `/proc` shows the same call again.
        if [libc::EINTR.into(), ERESTART_RESTARTBLOCK].contains(&saved.rax.cast_signed().wrapping_neg()) {
            saved.rax = (-ERESTARTNOHAND).cast_unsigned();
        }
        self.saved = Some(saved);
        self.set_registers(&user_regs_struct {
            rip: saved.rip.wrapping_sub(SYSCALL_INSTRUCTION_BYTES),
            orig_rax: u64::MAX,
            rax: libc::SYS_getitimer.cast_unsigned(),
            rdi: libc::ITIMER_REAL.cast_unsigned().into(),
            rsi: saved.rsp.wrapping_sub(RESULT_OFFSET),
            ..saved
        })?;
        self.request(libc::PTRACE_SYSCALL, 0)
    }

    /// Returns whether the timer is set.
    fn end_call(&self) -> io::Result<bool> {
        let registers = self.registers()?;
        let mut has_alarm = registers.rax != 0;
        for offset in (0..size_of::<libc::itimerval>() as u64).step_by(size_of::<c_long>()) {
            let mut word: c_long = 0;
            // SAFETY: as a system call, this request writes one word to its last argument.
            unsafe { self.ptrace(libc::PTRACE_PEEKDATA, registers.rsi.wrapping_add(offset), &raw mut word as usize) }?;
            has_alarm |= word != 0;
        }
        self.request(libc::PTRACE_INTERRUPT, 0)?;
        self.request(libc::PTRACE_CONT, 0).map(|()| has_alarm)
    }

    /// Restores the process, lets it go on with `signal`, and returns `result`.
    fn release(&self, signal: i32, result: bool) -> Option<bool> {
        // These fail only if the process has been killed.
        let _ = self.saved.map(|saved| self.set_registers(&saved));
        let _ = self.request(libc::PTRACE_DETACH, signal);
        Some(result)
    }

    fn registers(&self) -> io::Result<user_regs_struct> {
        // SAFETY: all zeros is a valid value of this struct, and the request writes one.
        unsafe {
            let mut registers: user_regs_struct = mem::zeroed();
            self.ptrace(libc::PTRACE_GETREGS, 0, &raw mut registers as usize).map(|()| registers)
        }
    }

    fn set_registers(&self, registers: &user_regs_struct) -> io::Result<()> {
        // SAFETY: the request reads one such struct.
        unsafe { self.ptrace(libc::PTRACE_SETREGS, 0, &raw const *registers as usize) }
    }

    /// Makes a request whose argument is a number.
    fn request(&self, request: impl Into<c_long>, argument: i32) -> io::Result<()> {
        // SAFETY: the callers' requests touch none of our memory.
        unsafe { self.ptrace(request, 0, argument.cast_unsigned() as usize) }
    }

    /// # Safety
    ///
    /// If `request` takes `data` as a pointer, it must be valid for that request.
    unsafe fn ptrace(&self, request: impl Into<c_long>, address: u64, data: usize) -> io::Result<()> {
        // SAFETY: the caller has checked `data`, and `address` is one in the other process.
        checked(unsafe { libc::syscall(libc::SYS_ptrace, request.into(), c_long::from(self.pid), address, data) })
            .map(drop)
    }
}
