//! Collects the kernel's notifications about folders. One inotify instance and one thread serve the whole process.
//!
//! A folder is watched twice. Its upper folder tells of names that come and go, which includes what an overlay copies up.
//! The sandbox's view of it tells of files that are opened or changed. The upper folder would tell of those only since
//! Linux 6.5, and under any one name of a file that has had several.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::cache::lock;

pub(super) const ARRIVED: ReadFlags = ReadFlags::CREATE.union(ReadFlags::MOVED_TO);
pub(super) const REPLACED: ReadFlags = ARRIVED.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM);
pub(super) const CHANGED: ReadFlags = ReadFlags::MODIFY.union(ReadFlags::ATTRIB).union(ReadFlags::CLOSE_WRITE);
/// The thread rests between reads, so that a busy sandbox does not wake it for each event.
const REST: Duration = Duration::from_millis(4);
/// Bounds the memory of one inbox. Past it, the events count as lost.
const MOST_NAMES: usize = 200_000;
/// The least that one event takes in the kernel's queue.
const SMALLEST_EVENT: u64 = 16;

/// None if the kernel gives no instance.
static NOTIFIER: LazyLock<Option<Arc<Notifier>>> = LazyLock::new(|| {
    let queue = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
    let notifier = Arc::new(Notifier { queue, listeners: Mutex::default() });
    let reader = notifier.clone();
    let read_forever = move || {
        loop {
            let _ = poll(&mut [PollFd::new(&reader.queue, PollFlags::IN)], None);
            std::thread::sleep(REST);
            reader.deliver();
        }
    };
    std::thread::Builder::new().name("file-events".into()).spawn(read_forever).ok().map(|_| notifier)
});

/// What happened in one layer since its latest snapshot.
#[derive(Default, Clone)]
pub(super) struct Events {
    /// By folder, and by name in it.
    pub(super) by_folder: HashMap<Arc<Path>, HashMap<OsString, ReadFlags>>,
    pub(super) are_incomplete: bool,
    names: usize,
}

#[derive(Default)]
pub(super) struct Inbox(Arc<Mutex<Events>>);

struct Listener {
    events: Arc<Mutex<Events>>,
    folder: Arc<Path>,
}

struct Notifier {
    queue: OwnedFd,
    /// By watch descriptor. A folder that was renamed has two listeners until a scan has seen both of its paths.
    listeners: Mutex<HashMap<i32, Vec<Arc<Listener>>>>,
}

/// Reports on one folder until it is dropped.
pub(super) struct Watch {
    notifier: Arc<Notifier>,
    listener: Arc<Listener>,
    /// Those of the upper folder and of the view. They are the same where a volume is not an overlay.
    descriptors: Vec<i32>,
}

impl Notifier {
    /// Passes on all that the kernel has queued by now.
    fn deliver(&self) {
        let listeners = lock(&self.listeners);
        let lose_all = || listeners.values().flatten().for_each(|listener| lock(&listener.events).lose());
        // This bound keeps a sandbox that never rests from holding up the caller.
        let Ok(queued) = rustix::io::ioctl_fionread(&self.queue) else { return lose_all() };
        let mut buffer = [MaybeUninit::uninit(); 16 << 10];
        let (mut reader, mut read) = (inotify::Reader::new(&self.queue, &mut buffer), 0);
        while read < queued || !reader.is_buffer_empty() {
            let event = match reader.next() {
                Ok(event) => event,
                Err(Errno::AGAIN) => return,
                Err(_) => return lose_all(),
            };
            let (flags, name) = (event.events(), event.file_name().map(|name| OsStr::from_bytes(name.to_bytes())));
            read += SMALLEST_EVENT + name.map_or(0, OsStr::len) as u64;
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                lose_all();
            } else if let Some(name) = name.filter(|_| flags != ReadFlags::OPEN | ReadFlags::ISDIR) {
                // An event without a name is about the folder itself, and the folder above tells of that too.
                for listener in listeners.get(&event.wd()).into_iter().flatten() {
                    lock(&listener.events).add(&listener.folder, name, flags);
                }
            }
        }
    }
}

impl Events {
    fn add(&mut self, folder: &Arc<Path>, name: &OsStr, flags: ReadFlags) {
        if self.are_incomplete {
            return;
        }
        let names = self.by_folder.entry(folder.clone()).or_default();
        if let Some(earlier) = names.get_mut(name) {
            return earlier.insert(flags);
        }
        names.insert(name.into(), flags);
        self.names += 1;
        if self.names > MOST_NAMES {
            self.lose();
        }
    }

    fn lose(&mut self) {
        *self = Self { are_incomplete: true, ..Self::default() };
    }
}

impl Inbox {
    /// Calls `read` with all events up to now.
    pub(super) fn read<T>(&self, read: impl FnOnce(&mut Events) -> T) -> T {
        NOTIFIER.iter().for_each(|notifier| notifier.deliver());
        read(&mut lock(&self.0))
    }

    /// Watches the folder at `path`. Returns None if the kernel refuses, as it does past a limit for each user.
    pub(super) fn watch(&self, path: &Path, upper: &OwnedFd, view: Option<&OwnedFd>) -> Option<Watch> {
        let listener = Arc::new(Listener { events: self.0.clone(), folder: path.into() });
        let mut watch = Watch { notifier: NOTIFIER.clone()?, listener, descriptors: Vec::new() };
        watch.add(upper, REPLACED)?;
        view.map_or(Some(()), |view| watch.add(view, CHANGED | ReadFlags::OPEN))?;
        Some(watch)
    }
}

impl Watch {
    fn add(&mut self, dir: &OwnedFd, wanted: ReadFlags) -> Option<()> {
        let flags = WatchFlags::from_bits_retain(wanted.bits()) | WatchFlags::MASK_ADD;
        let (path, mut listeners) = (format!("/proc/self/fd/{}", dir.as_raw_fd()), lock(&self.notifier.listeners));
        let descriptor = inotify::add_watch(&self.notifier.queue, path, flags).ok()?;
        if !self.descriptors.contains(&descriptor) {
            listeners.entry(descriptor).or_default().push(self.listener.clone());
        }
        self.descriptors.push(descriptor);
        Some(())
    }

    /// Whether it tells of files that are opened or changed.
    pub(super) fn has_view(&self) -> bool {
        self.descriptors.len() == 2
    }

    /// Drops the event of the scan's own opening of `name`. Another's may go with it, so the caller must probe the file for
    /// writers *afterwards*.
    pub(super) fn forget_own_open(&self, name: &OsStr) {
        if !matches!(self.descriptors[..], [upper, view] if upper == view) {
            return;
        }
        self.notifier.deliver();
        let mut events = lock(&self.listener.events);
        let Some(names) = events.by_folder.get_mut(&self.listener.folder) else { return };
        if names.get(name) == Some(&ReadFlags::OPEN) {
            names.remove(name);
            if names.is_empty() {
                events.by_folder.remove(&self.listener.folder);
            }
            events.names -= 1;
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut listeners = lock(&self.notifier.listeners);
        for descriptor in &self.descriptors {
            let Some(others) = listeners.get_mut(descriptor) else { continue };
            others.retain(|other| !Arc::ptr_eq(other, &self.listener));
            if others.is_empty() {
                listeners.remove(descriptor);
                // This fails if the folder is gone, and the watch with it.
                let _ = inotify::remove_watch(&self.notifier.queue, *descriptor);
            }
        }
    }
}
