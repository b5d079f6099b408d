//! The processes of the sandbox, as PID 1 sees them in its `/proc`.

mod waits;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, RawDir, openat};

pub(super) use self::waits::{listening_ports, shows_timer};
use crate::load::Load;
use crate::sys::checked;

/// `PF_FORKNOEXEC`.
const FORKED_WITHOUT_EXEC: u64 = 0x40;
const LISTING_BYTES: usize = 64 << 10;

pub(super) struct Process {
    pub(super) pid: i32,
    pub(super) parent: i32,
    pub(super) group: i32,
    pub(super) session: i32,
    /// The state letter of each thread that has not ended.
    pub(super) threads: Vec<u8>,
    /// Whether it may still be the child of a `vfork`, for which its parent waits.
    pub(super) may_precede_exec: bool,
    ticks: u64,
    /// The CPU time of the children that it has waited for.
    reaped_ticks: u64,
    resident_pages: u64,
}

/// Returns every live process but PID 1. One that ends meanwhile is left out.
pub(super) fn processes(proc: &OwnedFd) -> io::Result<Vec<Process>> {
    let others = numbers(proc, ".")?.into_iter().filter(|pid| *pid != 1);
    Ok(others.filter_map(|pid| process(proc, pid)).filter(|process| !process.threads.is_empty()).collect())
}

/// Whether no other process, not even one that has yet to be reaped, is in this pid namespace.
pub(super) fn is_alone() -> bool {
    // SAFETY: `kill` touches no memory, and signal 0 is not sent.
    checked(unsafe { libc::kill(-1, 0) }).is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
}

pub(super) fn load(proc: &OwnedFd) -> io::Result<Load> {
    let all = processes(proc)?;
    Ok(Load {
        processes: all.len(),
        has_shared_memory: std::fs::read_dir("/dev/shm").map_or(true, |mut entries| entries.next().is_some()),
        ticks: all.iter().map(|process| process.ticks).sum(),
        reaped_ticks: all.iter().chain(&process(proc, 1)).map(|process| process.reaped_ticks).sum(),
        resident_bytes: all.iter().map(|process| process.resident_pages).sum::<u64>() * page_bytes(),
        runnable: all.iter().flat_map(|process| &process.threads).any(|state| b"RD".contains(state)),
        is_stopped: all.iter().flat_map(|process| &process.threads).all(|state| b"TtD".contains(state)),
        last_pid: read(proc, "loadavg")?.split_whitespace().last().and_then(|pid| pid.parse().ok()).unwrap_or(0),
    })
}

fn page_bytes() -> u64 {
    // SAFETY: `sysconf` touches no memory of ours.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.unsigned_abs()
}

/// Returns the paths of the files that any process has mapped into memory.
pub(super) fn mapped_files(proc: &OwnedFd) -> io::Result<BTreeSet<String>> {
    let maps: Vec<_> =
        processes(proc)?.iter().filter_map(|process| read(proc, &format!("{}/maps", process.pid)).ok()).collect();
    let paths = maps.iter().flat_map(|maps| maps.lines()).filter_map(|line| line.get(line.find('/')?..));
    Ok(paths.map(|path| path.trim_end_matches(" (deleted)").into()).collect())
}

pub(super) fn status_field(proc: &OwnedFd, pid: i32, name: &str) -> Option<String> {
    let status = read(proc, &format!("{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

fn process(proc: &OwnedFd, pid: i32) -> Option<Process> {
    let stat = read(proc, &format!("{pid}/stat")).ok()?;
    let fields: Vec<&str> = after_name(&stat).split(' ').collect();
    let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
    let state = |stat: &str| after_name(stat).bytes().next().filter(|state| !b"ZX".contains(state));
    // A process whose first thread has ended shows as a zombie while its other threads run.
    let threads = if number(17)? <= 1 {
        state(&stat).into_iter().collect()
    } else {
        let of_thread = |tid| state(&read(proc, &format!("{pid}/task/{tid}/stat")).ok()?);
        numbers(proc, &format!("{pid}/task")).ok()?.into_iter().filter_map(of_thread).collect()
    };
    let id = |index: usize| fields.get(index)?.parse().ok();
    // gVisor shows no flags.
    let may_precede_exec = number(6).is_none_or(|flags| flags == 0 || flags & FORKED_WITHOUT_EXEC != 0);
    Some(Process {
        pid,
        parent: id(1)?,
        group: id(2)?,
        session: id(3)?,
        threads,
        may_precede_exec,
        ticks: number(11)? + number(12)?,
        reaped_ticks: number(13).unwrap_or(0) + number(14).unwrap_or(0),
        resident_pages: number(21).unwrap_or(0),
    })
}

/// Returns the fields of a `stat` file that follow the process's name, which may itself hold brackets.
fn after_name(stat: &str) -> &str {
    stat.rsplit(')').next().unwrap_or_default().trim()
}

/// When a listing of gVisor's `/proc` takes more than one read, entries come twice. So this reads much at once, and drops
/// repeats.
fn numbers(proc: &OwnedFd, folder: &str) -> io::Result<BTreeSet<i32>> {
    let folder = openat(proc, folder, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let (mut buffer, mut numbers) = (Vec::<u8>::with_capacity(LISTING_BYTES), BTreeSet::new());
    let mut entries = RawDir::new(folder, buffer.spare_capacity_mut());
    while let Some(Ok(entry)) = entries.next() {
        numbers.extend(entry.file_name().to_str().ok().and_then(|name| name.parse::<i32>().ok()));
    }
    Ok(numbers)
}

fn read(proc: &OwnedFd, path: &str) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(1024);
    File::from(openat(proc, path, OFlags::CLOEXEC, Mode::empty())?).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}
