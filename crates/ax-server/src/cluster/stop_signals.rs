//! Keeps a request to stop from being lost when the server restarts itself, which it may do before any task has heard of
//! the signal. The signal's own handler therefore takes note.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

static HAS_COME: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static IS_FATAL: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub(crate) fn watch() -> std::io::Result<()> {
    for signal in [SIGTERM, SIGINT] {
        flag::register(signal, HAS_COME.clone())?;
        flag::register_conditional_shutdown(signal, 1, IS_FATAL.clone())?;
    }
    Ok(())
}

/// From now on such a signal ends the process at once. Returns whether one has come already.
pub(super) fn make_fatal() -> bool {
    IS_FATAL.store(true, SeqCst);
    HAS_COME.load(SeqCst)
}
