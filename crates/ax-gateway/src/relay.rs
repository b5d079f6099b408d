//! Moves bytes from one socket to another without looking at them.

use std::io;
use std::time::Duration;

use rustix::net::{Shutdown, shutdown};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::timeout;

use crate::activity::Meter;

const BUFFER: usize = 16 << 10;
const PIPE: usize = 1 << 20;
/// Pipes cost descriptors and count against a limit for each user, so one is kept only while much data flows.
const PIPE_LINGER: Duration = Duration::from_millis(100);

/// Returns once both sides have closed.
pub(crate) async fn both_ways(one: &mut TcpStream, other: &mut TcpStream, meter: &Meter) -> io::Result<()> {
    let ((from_one, to_one), (from_other, to_other)) = (one.split(), other.split());
    tokio::try_join!(one_way(from_one, to_other, meter), one_way(from_other, to_one, meter)).map(drop)
}

async fn one_way(from: ReadHalf<'_>, mut to: WriteHalf<'_>, meter: &Meter) -> io::Result<()> {
    loop {
        from.readable().await?;
        let mut buffer = Vec::with_capacity(BUFFER);
        match from.try_read_buf(&mut buffer) {
            Ok(0) => {
                // The other side may be gone already, with its last bytes still to be passed on.
                let _ = shutdown(to.as_ref(), Shutdown::Write);
                return Ok(());
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
            other => other?,
        };
        meter.touch();
        to.write_all(&buffer).await?;
        if buffer.len() == BUFFER {
            burst(from.as_ref(), to.as_ref(), meter).await?;
        }
    }
}

/// Moves data inside the kernel until it pauses or ends.
async fn burst(from: &TcpStream, to: &TcpStream, meter: &Meter) -> io::Result<()> {
    let (out, into) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
    // Past the user's limit the pipe stays small, which is only slower.
    let _ = fcntl_setpipe_size(&into, PIPE);
    let flags = SpliceFlags::MOVE | SpliceFlags::NONBLOCK;
    loop {
        let fill = from.async_io(Interest::READABLE, || Ok(splice(from, None, &into, None, PIPE, flags)?));
        let mut left = timeout(PIPE_LINGER, fill).await.unwrap_or(Ok(0))?;
        if left == 0 {
            return Ok(());
        }
        meter.touch();
        while left > 0 {
            left -= to.async_io(Interest::WRITABLE, || Ok(splice(&out, None, to, None, left, flags)?)).await?;
        }
    }
}
