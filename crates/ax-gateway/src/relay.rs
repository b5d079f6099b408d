//! Moves bytes from one socket to another without looking at them.

use std::io;
use std::time::Duration;

use rustix::net::{Shutdown, shutdown};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::timeout;

use crate::activity::{ConnectionGuard, Direction};
use crate::fence::{self, Fenced};

const BUFFER: usize = 16 << 10;
const PIPE: usize = 1 << 20;
/// How long a pipe is kept without data. Pipes use descriptors and count against a per-user limit, so one is kept only
/// while much data flows.
const PIPE_LINGER: Duration = Duration::from_millis(100);

/// Relays in both directions, and returns once both sides have closed.
pub(crate) async fn both_ways(
    inside: &mut TcpStream,
    outside: &mut TcpStream,
    activity: &ConnectionGuard,
) -> io::Result<()> {
    let ((from_inside, to_inside), (from_outside, to_outside)) = (inside.split(), outside.split());
    let outward = one_way(from_inside, to_outside, || activity.note_traffic(Direction::Out));
    tokio::try_join!(outward, one_way(from_outside, to_inside, || activity.note_traffic(Direction::In))).map(drop)
}

async fn one_way(from: ReadHalf<'_>, mut to: WriteHalf<'_>, note_traffic: impl Fn()) -> io::Result<()> {
    loop {
        from.readable().await?;
        let mut buffer = Vec::with_capacity(BUFFER);
        match from.try_read_buf(&mut buffer) {
            Ok(0) => {
                // An error is ignored, because the peer may be gone while its last bytes still have to be relayed the
                // other way.
                let _ = shutdown(to.as_ref(), Shutdown::Write);
                note_traffic();
                return Ok(());
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            other => other?,
        };
        note_traffic();
        Fenced(&mut to).write_all(&buffer).await?;
        if buffer.len() == BUFFER {
            splice_while_busy(from.as_ref(), to.as_ref(), &note_traffic).await?;
        }
    }
}

/// Moves data with `splice`, inside the kernel, until the data pauses or ends.
async fn splice_while_busy(from: &TcpStream, to: &TcpStream, note_traffic: impl Fn()) -> io::Result<()> {
    let (out, into) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // If the user's limit on pipe memory is reached, the pipe stays small, which is only slower.
    let _ = fcntl_setpipe_size(&into, PIPE);
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    loop {
        let fill = from.async_io(Interest::READABLE, || Ok(splice(from, None, &into, None, PIPE, flags)?));
        let mut left = timeout(PIPE_LINGER, fill).await.unwrap_or(Ok(0))?;
        if left == 0 {
            return Ok(());
        }
        note_traffic();
        while left > 0 {
            let drain = || fence::check().and_then(|()| Ok(splice(&out, None, to, None, left, flags)?));
            left -= to.async_io(Interest::WRITABLE, drain).await?;
        }
    }
}
