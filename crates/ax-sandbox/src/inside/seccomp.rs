//! The system-call filter. It closes the parts of the kernel that ordinary programs do not need and exploits do.
//!
//! The program is assembled here because it needs several error codes and a range check in a single filter.

use std::io;
use std::mem::offset_of;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::LazyLock;

use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET, BPF_W, c_long, c_ulong, seccomp_data, sock_filter,
};
use rustix::process::Resource;
use rustix::thread::set_no_new_privs;

use super::rename;
use crate::sys::checked;

#[cfg(target_arch = "x86_64")]
const AUDIT_ARCH: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const AUDIT_ARCH: u32 = 0xc000_00b7;

const OPEN_TREE_ATTR: c_long = 467;
/// This is `file_setattr`. Later calls have not been reviewed, and x32's are numbered far above.
const LAST_KNOWN: c_long = 469;

const FORBIDDEN: &[c_long] = &[
    // Mounts and namespaces.
    libc::SYS_mount,
    libc::SYS_umount2,
    libc::SYS_pivot_root,
    libc::SYS_open_tree,
    OPEN_TREE_ATTR,
    libc::SYS_move_mount,
    libc::SYS_fsopen,
    libc::SYS_fsconfig,
    libc::SYS_fsmount,
    libc::SYS_fspick,
    libc::SYS_mount_setattr,
    libc::SYS_setns,
    libc::SYS_chroot,
    libc::SYS_open_by_handle_at,
    // Not confined by namespaces.
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_syslog,
    libc::SYS_quotactl,
    libc::SYS_quotactl_fd,
    // Large attack surfaces.
    libc::SYS_bpf,
    libc::SYS_userfaultfd,
    libc::SYS_perf_event_open,
    libc::SYS_fanotify_init,
    // The administration of the host, which the lack of capabilities already denies.
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_delete_module,
    libc::SYS_kexec_load,
    libc::SYS_reboot,
    libc::SYS_swapon,
    libc::SYS_swapoff,
    libc::SYS_acct,
    libc::SYS_settimeofday,
    libc::SYS_clock_settime,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_iopl,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_ioperm,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_modify_ldt,
];

/// Programs fall back to older calls when told that these do not exist. A filter cannot read `clone3`'s flags.
const ABSENT: &[c_long] =
    &[libc::SYS_clone3, libc::SYS_io_uring_setup, libc::SYS_io_uring_enter, libc::SYS_io_uring_register];

const NEW_NAMESPACES: i32 = libc::CLONE_NEWUSER
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWCGROUP;
/// Other families either ignore network namespaces, as vsock does, or load rarely used kernel modules.
const SOCKET_FAMILIES: [i32; 4] = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
/// A `prlimit64` or a `setresuid` with this as its unused fifth argument is never ignored. It grants no right.
pub(super) const OWN_CALL_KEY: u32 = u32::from_be_bytes(*b"mark");

/// The calls that fail where there is a single id, and that package managers insist on.
const ID_CHANGES: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_chown,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_lchown,
    libc::SYS_fchown,
    libc::SYS_fchownat,
    libc::SYS_setuid,
    libc::SYS_setgid,
    libc::SYS_setreuid,
    libc::SYS_setregid,
    libc::SYS_setresgid,
    libc::SYS_setgroups,
];

/// The calls whose first argument is a process to signal.
const SIGNALS: [c_long; 5] =
    [libc::SYS_kill, libc::SYS_tkill, libc::SYS_tgkill, libc::SYS_rt_sigqueueinfo, libc::SYS_rt_tgsigqueueinfo];
/// The `fcntl` that chooses the signal which a descriptor sends to its owner.
const F_SETSIG: i32 = 10;
/// The C library keeps the last two for itself.
const UNBLOCKABLE: [i32; 4] = [libc::SIGKILL, libc::SIGSTOP, 32, 33];

#[derive(Clone, Copy)]
pub(super) struct Rules {
    /// Changes to the limit on this succeed and do nothing.
    pub(super) mark: Resource,
    /// Allows `chroot`, and the entry to the commands' user namespace. No command has a right to enter another.
    pub(super) has_users: bool,
    /// Changes of ids and owners succeed and do nothing.
    pub(super) fakes_ids: bool,
    /// Drops the signals for PID 1, as Linux does and gVisor does not.
    pub(super) shields_init: bool,
}

/// Filters this process and all that descend from it. Each call for a hard link waits for an answer on the returned
/// descriptor, and with `hold_renames` each rename.
pub(super) fn install(hold_renames: bool, rules: Rules) -> io::Result<Option<OwnedFd>> {
    apply(&|hold| program(rules, hold), Some(hold_renames))
}

/// Like [`install`], but it holds no call, which gVisor cannot do.
pub(super) fn only_forbid(rules: Rules) -> io::Result<Option<OwnedFd>> {
    apply(&|hold| program(rules, hold), None)
}

/// Like [`install`], but it forbids nothing.
pub(super) fn only_hold(hold_renames: bool) -> io::Result<Option<OwnedFd>> {
    apply(&|hold| [vec![load(offset_of!(seccomp_data, nr))], hold, vec![ret(ALLOW)]].concat(), Some(hold_renames))
}

/// Whether a sandbox's PID 1 can hold renames. It cannot if a filter around ax holds calls already.
pub fn can_hold_renames() -> bool {
    static CAN: LazyLock<bool> = LazyLock::new(|| {
        // A filter and the flag that permits it apply only to the thread that sets them, and end with it.
        let is_taken = || set_no_new_privs(true).is_ok() && matches!(only_hold(false), Ok(None));
        // SAFETY: the call takes no pointers.
        let is_filtered = unsafe { libc::prctl(libc::PR_GET_SECCOMP) } > 0;
        !(is_filtered && std::thread::spawn(is_taken).join().unwrap_or(false))
    });
    *CAN
}

/// `assemble` gets the instructions that hold calls. If `hold_renames` is None, no call is held.
fn apply(
    assemble: &dyn Fn(Vec<sock_filter>) -> Vec<sock_filter>,
    hold_renames: Option<bool>,
) -> io::Result<Option<OwnedFd>> {
    let hold = |renames| {
        let calls = [rename::LINK_CALLS, if renames { rename::CALLS } else { &[] }].concat();
        if_any(BPF_JEQ, &calls, libc::SECCOMP_RET_USER_NOTIF)
    };
    let mut program = assemble(hold_renames.map(hold).unwrap_or_default());
    let program = libc::sock_fprog { len: narrow(program.len()), filter: program.as_mut_ptr() };
    let load = |flags: c_ulong| {
        // SAFETY: the struct and the instructions it points to outlive the call.
        checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program) })
    };
    if hold_renames.is_none() {
        return load(0).map(|_| None);
    }
    let listener = match load(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        // Before Linux 5.19, a signal can interrupt a rename for as long as it waits.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => load(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER),
        other => other,
    };
    match listener {
        // A process can have one listener, and some container runtimes take it. No call is then held.
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => apply(assemble, None),
        // SAFETY: the kernel has just made this descriptor for us.
        other => Ok(Some(unsafe { OwnedFd::from_raw_fd(narrow(other?)) })),
    }
}

fn program(rules: Rules, hold: Vec<sock_filter>) -> Vec<sock_filter> {
    let mark = rules.mark as u32;
    let (denied, absent) = (fail(libc::EPERM), fail(libc::ENOSYS));
    let mut program = vec![
        load(offset_of!(seccomp_data, arch)),
        jump(BPF_JEQ, AUDIT_ARCH, 1, 0),
        ret(libc::SECCOMP_RET_KILL_PROCESS),
        load(offset_of!(seccomp_data, nr)),
    ];
    program.extend(if_any(BPF_JGT, &[LAST_KNOWN], absent));
    let mut by_argument = |call: c_long, argument: usize, test: Vec<sock_filter>, otherwise: u32| {
        program.push(jump(BPF_JEQ, narrow(call), 0, test.len() + 2));
        program.push(load(lower_half(argument)));
        program.extend(test);
        program.push(ret(otherwise));
    };
    // Typing into a terminal, and the console's paste buffer.
    by_argument(libc::SYS_ioctl, 1, if_any(BPF_JEQ, &[libc::TIOCSTI, libc::TIOCLINUX], denied), ALLOW);
    by_argument(libc::SYS_clone, 0, if_any(BPF_JSET, &[NEW_NAMESPACES], denied), ALLOW);
    by_argument(libc::SYS_unshare, 0, if_any(BPF_JSET, &[NEW_NAMESPACES | libc::CLONE_NEWTIME], denied), ALLOW);
    for call in [libc::SYS_socket, libc::SYS_socketpair] {
        by_argument(call, 0, if_any(BPF_JEQ, &SOCKET_FAMILIES, ALLOW), fail(libc::EAFNOSUPPORT));
    }
    // Programs such as PAM reset every limit, and would fail if one were refused. But a call that also asks for the
    // old value has to fail, because a filter cannot give it.
    let ignored = fail(0);
    let on_mark = [
        if_word(lower_half(4), OWN_CALL_KEY, &[ret(ALLOW)]),
        if_null(2, ALLOW),
        if_null(3, ignored),
        vec![ret(denied)],
    ];
    // A CPU limit would be a way to kill PID 1.
    let on_prlimit = [if_any(BPF_JEQ, &[1], denied), if_word(lower_half(1), mark, &on_mark.concat())];
    by_argument(libc::SYS_prlimit64, 0, on_prlimit.concat(), ALLOW);
    by_argument(libc::SYS_setrlimit, 0, if_any(BPF_JEQ, &[mark], ignored), ALLOW);
    if rules.shields_init {
        SIGNALS.into_iter().for_each(|call| by_argument(call, 0, if_any(BPF_JEQ, &[1], ignored), ALLOW));
        let unblockable = [vec![load(lower_half(2))], if_any(BPF_JEQ, &UNBLOCKABLE, denied)].concat();
        by_argument(libc::SYS_fcntl, 1, if_word(lower_half(1), narrow(F_SETSIG), &unblockable), ALLOW);
        by_argument(libc::SYS_pidfd_send_signal, 0, Vec::new(), absent);
    }
    if rules.has_users {
        // gVisor lets anyone make a device. The mode of a block device has this bit too.
        let no_device = || if_any(BPF_JSET, &[libc::S_IFCHR], denied);
        #[cfg(target_arch = "x86_64")]
        by_argument(libc::SYS_mknod, 1, no_device(), ALLOW);
        by_argument(libc::SYS_mknodat, 2, no_device(), ALLOW);
        by_argument(libc::SYS_setns, 1, if_any(BPF_JEQ, &[libc::CLONE_NEWUSER], ALLOW), denied);
        by_argument(libc::SYS_chroot, 0, Vec::new(), ALLOW);
    }
    if rules.fakes_ids {
        by_argument(libc::SYS_setresuid, 4, if_any(BPF_JEQ, &[OWN_CALL_KEY], ALLOW), ignored);
        program.extend(if_any(BPF_JEQ, ID_CHANGES, ignored));
    }
    program.extend(if_any(BPF_JEQ, FORBIDDEN, denied));
    program.extend(if_any(BPF_JEQ, ABSENT, absent));
    program.extend(hold);
    program.push(ret(ALLOW));
    program
}

/// Ends with `verdict` if the loaded word passes `test` against one of `values`, and otherwise goes on.
fn if_any<T: Copy + TryInto<u32>>(test: u32, values: &[T], verdict: u32) -> Vec<sock_filter> {
    let last = values.len() - 1;
    let tests = values.iter().enumerate().map(|(i, value)| jump(test, narrow(*value), last - i, (i == last).into()));
    tests.chain([ret(verdict)]).collect()
}

/// Runs `then` if the word at `offset` equals `value`.
fn if_word(offset: usize, value: u32, then: &[sock_filter]) -> Vec<sock_filter> {
    [&[load(offset), jump(BPF_JEQ, value, 0, then.len())], then].concat()
}

/// Ends with `verdict` if an argument is a null pointer.
fn if_null(argument: usize, verdict: u32) -> Vec<sock_filter> {
    if_word(lower_half(argument), 0, &if_word(lower_half(argument) + 4, 0, &[ret(verdict)]))
}

/// Returns the offset of an argument's lower 32 bits, which are all that the kernel reads of an `int`.
fn lower_half(argument: usize) -> usize {
    offset_of!(seccomp_data, args) + 8 * argument
}

fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno.unsigned_abs()
}

fn load(offset: usize) -> sock_filter {
    sock_filter { code: narrow(BPF_LD | BPF_W | BPF_ABS), jt: 0, jf: 0, k: narrow(offset) }
}

fn jump(test: u32, value: u32, skip_if_true: usize, skip_if_false: usize) -> sock_filter {
    sock_filter { code: narrow(BPF_JMP | test), jt: narrow(skip_if_true), jf: narrow(skip_if_false), k: value }
}

fn ret(verdict: u32) -> sock_filter {
    sock_filter { code: narrow(BPF_RET), jt: 0, jf: 0, k: verdict }
}

fn narrow<T>(value: impl TryInto<T>) -> T {
    value.try_into().unwrap_or_else(|_| unreachable!("the filter is made of small constants"))
}
