//! What garbage collection needs to know from writers: which atespaces have garbage, and which work is under way.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{fs, io};

use ax_core::id::Atespace;
use tokio::sync::{Notify, watch};

/// The file extension of a mark that a collection has claimed.
const CLAIMED: &str = "claimed";

/// A file for each atespace that has garbage, so that a crash does not forget it.
pub struct Marks {
    pub(super) folder: PathBuf,
    pub added: Notify,
}

impl Marks {
    /// Records that an atespace has unreferenced objects. A caller that has yet to make the garbage keeps a [`Hold`]
    /// until it has.
    pub fn add(&self, atespace: &Atespace) -> io::Result<()> {
        fs::File::create(self.folder.join(atespace.as_str()))?;
        self.added.notify_one();
        Ok(())
    }

    /// Claims all marks, and returns their atespaces with those of claims that were never cleared. A mark that is added
    /// from now on calls for another collection.
    pub fn claim(&self) -> io::Result<BTreeSet<Atespace>> {
        let mut atespaces = BTreeSet::new();
        for mark in fs::read_dir(&self.folder)?.collect::<io::Result<Vec<_>>>()? {
            let path = mark.path();
            atespaces.extend(path.file_stem().and_then(|name| name.to_str()?.parse::<Atespace>().ok()));
            fs::rename(&path, path.with_extension(CLAIMED))?;
        }
        Ok(atespaces)
    }

    /// Removes a claim, once its garbage is gone.
    pub fn clear(&self, atespace: &Atespace) -> io::Result<()> {
        fs::remove_file(self.folder.join(atespace.as_str()).with_extension(CLAIMED))
    }
}

/// The work under way that uses objects without having pinned them.
#[derive(Default)]
pub(super) struct Holds(watch::Sender<OpenHolds>);

#[derive(Default)]
struct OpenHolds {
    numbers: BTreeSet<u64>,
    next: u64,
}

/// Covers work that uses objects without pinning them. Taking a hold never waits, and a collection runs beside it, but
/// frees nothing until the holds from before its sweep are dropped. The owner pins or logs what it wants kept before
/// then. Work that waits for a client uses pins instead.
#[must_use]
pub struct Hold(watch::Sender<OpenHolds>, u64);

impl Holds {
    pub(super) fn take(&self) -> Hold {
        let mut number = 0;
        self.0.send_if_modified(|open| {
            (number, open.next) = (open.next, open.next + 1);
            open.numbers.insert(number);
            false
        });
        Hold(self.0.clone(), number)
    }

    pub(super) async fn until_dropped(&self) {
        let (next, mut holds) = (self.0.borrow().next, self.0.subscribe());
        // The sender is `self`, so it is never gone.
        let _ = holds.wait_for(|open| open.numbers.first().is_none_or(|oldest| *oldest >= next)).await;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.send_if_modified(|open| open.numbers.remove(&self.1));
    }
}
