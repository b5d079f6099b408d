//! Many streams over one pair of pipes, which is all that leads out of gVisor and survives a checkpoint.
//!
//! A *substream* carries items both ways. A reader grants credit as it takes items, so a slow substream holds up no other.
//! The far end is not trusted: one that breaks the rules or floods us has its link closed.

pub(crate) mod messages;

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};

use crate::error::Error;

const WINDOW: i64 = 128 << 10;
const CHUNK: usize = 32 << 10;
const MAX_FRAME: u32 = 32 << 20;
/// The most bytes that unwritten frames and unread items may take together.
const MAX_BUFFERED: usize = 256 << 20;
const MAX_SUBSTREAMS: usize = 1 << 14;
const HEADER_BYTES: usize = 13;

/// The payload is the number of substreams, and then what they are for.
const OPEN: u8 = 0;
const ITEM: u8 = 1;
/// The payload is the cost of the items that were taken.
const CREDIT: u8 = 2;
/// No further item follows.
const END: u8 = 3;
/// No further item is wanted.
const STOP: u8 = 4;
/// The other side sends one too, after which the pipes are empty. The link may then run again, or give way to another.
const CLOSE: u8 = 5;

/// The byte that the server sends before its first frame.
pub(crate) const NEW_LINK: u8 = 0;
/// The byte that the server sends when it goes on with the link that it closed for a checkpoint.
pub(crate) const SAME_LINK: u8 = 1;

/// Each side numbers the substreams that it opens from here.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Server = 0,
    Guest = 1 << 30,
}

#[derive(Debug)]
pub(crate) struct Link {
    frames: mpsc::UnboundedSender<Vec<u8>>,
    /// `None` once the link has ended.
    substreams: Mutex<Option<Substreams>>,
    next: AtomicU64,
    buffered: AtomicUsize,
    is_closing: AtomicBool,
}

#[derive(Debug, Default)]
struct Substreams {
    inboxes: HashMap<u64, mpsc::UnboundedSender<Vec<u8>>>,
    credits: HashMap<u64, watch::Sender<Option<i64>>>,
}

/// The queue of frames that [`Link::run`] writes.
pub(crate) struct Frames {
    queue: mpsc::UnboundedReceiver<Vec<u8>>,
    /// The frames that were taken from the queue, and are not written yet.
    batch: Vec<Vec<u8>>,
}

pub(crate) type Substream = (Sender, Receiver);

fn cost(bytes: &[u8]) -> usize {
    bytes.len() + 64
}

impl Link {
    pub(crate) fn new(side: Side) -> (Arc<Self>, Frames) {
        let (frames, queue) = mpsc::unbounded_channel();
        let (substreams, next) = (Mutex::new(Some(Substreams::default())), AtomicU64::new((side as u64) << 32));
        let (buffered, is_closing) = Default::default();
        (Arc::new(Self { frames, substreams, next, buffered, is_closing }), Frames { queue, batch: Vec::new() })
    }

    /// Returns once both sides have closed the link. Its substreams then wait, and lose nothing if it runs again. An
    /// error ends the link.
    pub(crate) async fn run<T: DeserializeOwned>(
        self: &Arc<Self>,
        Frames { queue, batch }: &mut Frames,
        reader: &mut (impl AsyncRead + Unpin),
        writer: &mut (impl AsyncWrite + Unpin),
        accept: impl FnMut(T, Vec<Substream>),
    ) -> io::Result<()> {
        let writing = async {
            while !batch.is_empty() || queue.recv_many(batch, 32).await > 0 {
                let close = batch.iter().position(|frame| frame[0] == CLOSE);
                let count = close.map_or(batch.len(), |close| close + 1);
                writer.write_all(&batch[..count].concat()).await?;
                writer.flush().await?;
                self.buffered.fetch_sub(batch.drain(..count).map(|frame| cost(&frame)).sum(), Relaxed);
                if close.is_some() {
                    break;
                }
            }
            Ok(())
        };
        let result = tokio::try_join!(self.read(reader, accept), writing);
        self.is_closing.store(false, Relaxed);
        result.map(drop).inspect_err(|_| self.end())
    }

    /// Ends every substream, for good.
    pub(crate) fn end(&self) {
        let substreams = self.substreams().take().unwrap_or_default();
        substreams.credits.values().for_each(|credit| credit.send_modify(|credit| *credit = None));
    }

    async fn read<T: DeserializeOwned>(
        self: &Arc<Self>,
        reader: &mut (impl AsyncRead + Unpin),
        mut accept: impl FnMut(T, Vec<Substream>),
    ) -> io::Result<()> {
        loop {
            let (kind, id, length) = (reader.read_u8().await?, reader.read_u64().await?, reader.read_u32().await?);
            let substreams = self
                .substreams()
                .as_ref()
                .map_or(0, |substreams| substreams.inboxes.len().max(substreams.credits.len()));
            if length > MAX_FRAME || substreams > MAX_SUBSTREAMS || self.buffered.load(Relaxed) > MAX_BUFFERED {
                return Err(io::ErrorKind::QuotaExceeded.into());
            }
            let mut payload = vec![0; length as usize];
            reader.read_exact(&mut payload).await?;
            match (kind, payload.as_slice()) {
                (OPEN, [count, request @ ..]) => {
                    let substreams = (0..*count).map(|index| self.substream(id.wrapping_add(index.into()))).collect();
                    accept(serde_json::from_slice(request)?, substreams);
                }
                (CLOSE, _) => {
                    self.close();
                    return Ok(());
                }
                _ => self.deliver(kind, id, payload)?,
            }
        }
    }

    fn deliver(&self, kind: u8, id: u64, payload: Vec<u8>) -> io::Result<()> {
        let mut substreams = self.substreams();
        let Substreams { inboxes, credits } = substreams.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let change = |to: &dyn Fn(i64) -> Option<i64>| {
            credits.get(&id).inspect(|credit| credit.send_modify(|credit| *credit = credit.and_then(to)));
        };
        match (kind, payload.as_slice()) {
            (ITEM, _) => {
                if let Some(inbox) = inboxes.get(&id) {
                    self.buffered.fetch_add(cost(&payload), Relaxed);
                    // A receiver takes its inbox out of the table before it is dropped.
                    let _ = inbox.send(payload);
                }
            }
            (CREDIT, &[a, b, c, d]) => {
                change(&|credit| Some(WINDOW.min(credit + i64::from(u32::from_be_bytes([a, b, c, d])))));
            }
            (END, []) => drop(inboxes.remove(&id)),
            (STOP, []) => change(&|_| None),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        }
        Ok(())
    }

    /// On a link that has ended, the substreams have ended too.
    pub(crate) fn open<const N: usize>(self: &Arc<Self>, request: &impl Serialize) -> [Substream; N] {
        let first = self.next.fetch_add(N as u64, Relaxed);
        let substreams = std::array::from_fn(|index| self.substream(first + index as u64));
        self.push(OPEN, first, &[vec![u8::try_from(N).expect("a few lanes")], encode(request)].concat());
        substreams
    }

    /// Opens one substream, and waits for the `Result` that is its first item.
    pub(crate) async fn request<T: DeserializeOwned>(
        self: &Arc<Self>,
        request: &impl Serialize,
    ) -> Result<(T, Substream), Error> {
        let [(sender, mut receiver)] = self.open(request);
        Ok((receiver.answer().await?, (sender, receiver)))
    }

    /// Closes the link once the frames that are queued have been sent.
    pub(crate) fn close(&self) {
        if !self.is_closing.swap(true, Relaxed) {
            self.push(CLOSE, 0, &[]);
        }
    }

    fn substream(self: &Arc<Self>, id: u64) -> Substream {
        let (credit, (inbox, items)) = (watch::Sender::new(None), mpsc::unbounded_channel());
        if let Some(substreams) = &mut *self.substreams() {
            credit.send_replace(Some(WINDOW));
            substreams.credits.insert(id, credit.clone());
            substreams.inboxes.insert(id, inbox);
        }
        let receiver = Receiver { link: self.clone(), id, items, rest: Vec::new(), taken: 0 };
        (Sender { link: self.clone(), id, credit }, receiver)
    }

    fn push(&self, kind: u8, id: u64, payload: &[u8]) {
        let length = u32::try_from(payload.len()).unwrap_or(u32::MAX);
        let mut frame = Vec::with_capacity(HEADER_BYTES + payload.len());
        frame.extend([kind].into_iter().chain(id.to_be_bytes()).chain(length.to_be_bytes()));
        frame.extend_from_slice(payload);
        self.buffered.fetch_add(cost(&frame), Relaxed);
        // A link that has ended takes nothing, and its substreams say so.
        let _ = self.frames.send(frame);
    }

    fn substreams(&self) -> MutexGuard<'_, Option<Substreams>> {
        self.substreams.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A value that JSON cannot hold, such as a path that is not UTF-8, becomes `null`, which no reader takes for a message.
fn encode(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).unwrap_or_else(|_| b"null".into())
}

/// The sending half of a substream. Dropping it ends the substream in this direction.
#[derive(Debug)]
pub(crate) struct Sender {
    link: Arc<Link>,
    id: u64,
    /// `None` once the other side has stopped reading.
    credit: watch::Sender<Option<i64>>,
}

impl Sender {
    /// Sends at once, with or without credit.
    pub(crate) fn send(&self, item: &[u8]) {
        let cost = i64::try_from(cost(item)).unwrap_or(WINDOW);
        self.credit.send_modify(|credit| *credit = credit.map(|credit| credit - cost));
        self.link.push(ITEM, self.id, item);
    }

    pub(crate) fn send_message(&self, message: &impl Serialize) {
        self.send(&encode(message));
    }

    /// Sends all of `source`, or as much as is wanted. Dropping the future loses nothing that it has read.
    pub(crate) async fn send_from(&self, source: &mut (impl AsyncRead + Unpin)) {
        let (mut credit, mut chunk) = (self.credit.subscribe(), Vec::with_capacity(CHUNK));
        while credit.wait_for(|left| left.is_none_or(|left| left > 0)).await.is_ok_and(|left| left.is_some()) {
            chunk.clear();
            tokio::select! {
                biased;
                () = async { drop(credit.wait_for(Option::is_none).await) } => return,
                read = source.read_buf(&mut chunk) => if !matches!(read, Ok(1..)) { return },
            }
            self.send(&chunk);
        }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.link.substreams().as_mut().map(|substreams| substreams.credits.remove(&self.id));
        self.link.push(END, self.id, &[]);
    }
}

/// The receiving half of a substream, which can be read as items or as bytes. Every method is cancel-safe.
#[derive(Debug)]
pub(crate) struct Receiver {
    link: Arc<Link>,
    id: u64,
    items: mpsc::UnboundedReceiver<Vec<u8>>,
    /// The unread rest of the latest item.
    rest: Vec<u8>,
    /// The cost of the items that were read and have not been credited yet.
    taken: usize,
}

impl Receiver {
    pub(crate) async fn item(&mut self) -> Option<Vec<u8>> {
        self.items.recv().await.inspect(|item| self.credit(item))
    }

    pub(crate) async fn message<T: DeserializeOwned>(&mut self) -> Option<T> {
        serde_json::from_slice(&self.item().await?).ok()
    }

    pub(crate) async fn answer<T: DeserializeOwned>(&mut self) -> Result<T, Error> {
        self.message().await.unwrap_or(Err(Error::Stopped))
    }

    /// Whether no further item can arrive.
    pub(crate) fn has_ended(&self) -> bool {
        self.items.is_closed()
    }

    /// Returns all the bytes that have arrived.
    pub(crate) fn drain(&mut self) -> Vec<u8> {
        let mut bytes = std::mem::take(&mut self.rest);
        for _ in 0..self.items.len() {
            bytes.extend(self.items.try_recv().inspect(|item| self.credit(item)).unwrap_or_default());
        }
        bytes
    }

    fn credit(&mut self, item: &[u8]) {
        self.link.buffered.fetch_sub(cost(item), Relaxed);
        self.taken += cost(item);
        if self.taken >= CHUNK {
            let taken = u32::try_from(std::mem::take(&mut self.taken)).unwrap_or(u32::MAX);
            self.link.push(CREDIT, self.id, &taken.to_be_bytes());
        }
    }
}

impl AsyncRead for Receiver {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        while self.rest.is_empty() {
            let Some(item) = ready!(self.items.poll_recv(cx)) else { return Poll::Ready(Ok(())) };
            self.credit(&item);
            self.rest = item;
        }
        let count = self.rest.len().min(buf.remaining());
        buf.put_slice(self.rest.drain(..count).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        let was_open =
            self.link.substreams().as_mut().is_some_and(|substreams| substreams.inboxes.remove(&self.id).is_some());
        if was_open {
            self.link.push(STOP, self.id, &[]);
        }
        while let Ok(item) = self.items.try_recv() {
            self.link.buffered.fetch_sub(cost(&item), Relaxed);
        }
    }
}

/// Joins a connection to a substream until both directions have ended. `while_sending` is dropped with the outgoing one.
pub(crate) async fn splice<T>(stream: &mut TcpStream, (sender, mut receiver): Substream, while_sending: T) {
    // If this fails, the connection is only slower.
    let _ = stream.set_nodelay(true);
    let (incoming, mut outgoing) = stream.split();
    let sending = async move {
        sender.send_from(&mut ReadUntilBlocked(incoming.as_ref())).await;
        drop(while_sending);
    };
    let receiving = async move {
        // There is nobody to report a broken connection to.
        let _ = tokio::io::copy(&mut receiver, &mut outgoing).await;
        let _ = outgoing.shutdown().await;
    };
    tokio::join!(sending, receiving);
}

/// Reads until the socket would block. Tokio stops at a short read, and under gVisor then misses an end that had come with it.
struct ReadUntilBlocked<'a>(&'a TcpStream);

impl AsyncRead for ReadUntilBlocked<'_> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(cx))?;
            match self.0.try_read(buf.initialize_unfilled()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                read => return Poll::Ready(read.map(|count| buf.advance(count))),
            }
        }
    }
}

#[cfg(test)]
mod tests;
