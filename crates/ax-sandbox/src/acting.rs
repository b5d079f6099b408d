//! Lets the server work on a sandbox's files with just the rights of one of its users.
//!
//! Root inside may touch every file of the sandbox, and of the host's only what anyone may. No ids or capabilities in
//! the server's own user namespace come to the same, and a thread cannot enter another namespace. So the work is done
//! by a process that shares the server's memory and descriptors, while the thread that started it waits.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{io, mem, ptr};

use ax_core::owner::Account;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::error::{Context, Error};
use crate::identity::act_as_owner;
use crate::login::Login;
use crate::namespace;
use crate::spec::Users;
use crate::sys::checked;

pub(crate) const ACTION: &str = "work on the sandbox's files";
const STACK_BYTES: usize = 4 << 20;
/// This is a whole number of pages on any machine.
const GUARD_BYTES: usize = 64 << 10;

/// Calls `work` as `user`. `namespace` is that of the sandbox's commands, unless they share a single id. The calling
/// thread is good for nothing else afterwards.
pub(crate) fn as_user<T>(
    (users, user): (Option<&Users>, &str),
    (root, namespace): (OwnedFd, Option<OwnedFd>),
    work: impl FnOnce(BorrowedFd<'_>, &Account) -> T,
) -> Result<T, Error> {
    let find = || users.map_or_else(|| Login::agent(user), |users| Login::find(users, user, root.as_fd()));
    let Some(namespace) = namespace else {
        act_as_owner().context(ACTION)?;
        return Ok(work(root.as_fd(), &find()?.account));
    };
    // A change of ids clears the signal. Without it, the process would keep a killed server's lock and sockets.
    let assume = |login: &Login| login.assume().and_then(|()| Ok(set_parent_process_death_signal(Some(Signal::KILL))?));
    let act = || {
        namespace::enter(&namespace).and_then(|()| assume(&Login::root())).context(ACTION)?;
        let login = find()?;
        assume(&login).context(ACTION)?;
        Ok(work(root.as_fd(), &login.account))
    };
    in_own_process(act).context(ACTION)?
}

fn in_own_process<T>(work: impl FnOnce() -> T) -> io::Result<T> {
    extern "C" fn start(call: *mut c_void) -> c_int {
        // SAFETY: this is the pointer that `clone` was given below, whose target outlives the process.
        unsafe { (*call.cast::<&mut dyn FnMut()>())() };
        0
    }
    let (mut work, mut result) = (Some(work), None);
    let mut call: &mut dyn FnMut() =
        &mut || result = work.take().and_then(|it| catch_unwind(AssertUnwindSafe(it)).ok());
    let stack = Stack::new()?;
    // SAFETY: with CLONE_VFORK this thread sleeps until the process has ended, so its locals and its thread-local
    // storage have one user at a time. The process has a stack of its own, and with all signals blocked runs no handler.
    unsafe {
        let mut all = mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, ptr::null_mut());
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_VFORK;
        let pid = checked(libc::clone(start, stack.0.byte_add(STACK_BYTES), flags, (&raw mut call).cast()))?;
        checked(libc::waitpid(pid, ptr::null_mut(), libc::__WCLONE))?;
    }
    result.ok_or_else(|| io::Error::other("the process panicked"))
}

struct Stack(*mut c_void);

impl Stack {
    fn new() -> io::Result<Self> {
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: this makes a new mapping.
        let start = unsafe { libc::mmap(ptr::null_mut(), STACK_BYTES, access, kind | libc::MAP_STACK, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let stack = Self(start);
        // SAFETY: these are the first pages of that mapping.
        checked(unsafe { libc::mprotect(start, GUARD_BYTES, libc::PROT_NONE) }).map(|_| stack)
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the process that ran on it has ended.
        unsafe { libc::munmap(self.0, STACK_BYTES) };
    }
}
