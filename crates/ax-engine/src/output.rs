//! Records commands' output. The start goes into the log, and the rest into compressed chunks that the log names.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ax_core::event::{Chunk, Entry, Event, Stream};
use ax_core::output::{self, LOGGED_BYTES, Pending, SHORTEST_CHUNK, Stored};
use ax_host::{FileStore, Host};
use ax_snapshot::Item;
use ax_store::Record;
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::error::{Result, blocking};
use crate::run::Run;

/// The least time between two writes of chunks, unless output comes in a flood.
const PERIOD: Duration = Duration::from_millis(250);
/// How many reads of a pipe may wait while the ones before are stored.
const BACKLOG: usize = 64;

type Piece = (Stream, Vec<u8>);

/// Keeps the output of one command.
pub(crate) struct Recorder {
    chunks: Arc<ChunkWriter>,
    logged: u64,
    /// The task that stores chunks. It starts once [`LOGGED_BYTES`] of output are in the log.
    storing: Option<(mpsc::Sender<Piece>, AbortOnDropHandle<Result<()>>)>,
}

struct ChunkWriter {
    run: Arc<Run>,
    files: Arc<FileStore>,
    call: Option<String>,
    /// How many bytes of chunks the run may keep.
    limit: u64,
    hurry: CancellationToken,
}

impl Recorder {
    /// `logged` is how much of [`LOGGED_BYTES`] is used up. After `hurry`, a slow client is no longer waited for.
    pub(crate) fn new(
        run: &Arc<Run>,
        host: &Host,
        call: Option<String>,
        logged: u64,
        hurry: CancellationToken,
    ) -> Self {
        let (run, files, limit) = (run.clone(), host.file_store().clone(), host.disk_limit());
        Self { chunks: Arc::new(ChunkWriter { run, files, call, limit, hurry }), logged, storing: None }
    }

    /// Waits while the disk is behind, so that a flood stays in its pipe and not in memory.
    pub(crate) async fn record(&mut self, stream: Stream, bytes: &[u8]) -> Result<()> {
        if self.logged < LOGGED_BYTES {
            let event = Event::Output { stream, call: self.chunks.call.clone(), data: bytes.to_vec().into() };
            self.logged += output::cost(&event);
            let (run, event) = (&self.chunks.run, &event);
            // Output must not use up the log's reserve.
            let append = || async move {
                run.runs.free_space.check_if_short()?;
                run.append(vec![event.clone()]).await
            };
            return run.when_room(append).await.map(drop);
        }
        let (pieces, _) = self.storing.get_or_insert_with(|| {
            let (sender, receiver) = mpsc::channel(BACKLOG);
            let storing = self.chunks.clone().store_all(receiver);
            (sender, AbortOnDropHandle::new(tokio::spawn(storing)))
        });
        match pieces.send((stream, bytes.to_vec())).await {
            Ok(()) => Ok(()),
            Err(_) => self.finish().await,
        }
    }

    /// Returns once all output is durable.
    pub(crate) async fn finish(&mut self) -> Result<()> {
        let Some((pieces, storing)) = self.storing.take() else { return Ok(()) };
        drop(pieces);
        storing.await?
    }
}

impl ChunkWriter {
    async fn store_all(self: Arc<Self>, mut pieces: mpsc::Receiver<Piece>) -> Result<()> {
        let mut due = Instant::now();
        while let Some((stream, bytes)) = pieces.recv().await {
            let mut pending = Pending::default();
            pending.push(stream, &bytes);
            while !pending.is_full()
                && let Ok(Some((stream, bytes))) = timeout_at(due, pieces.recv()).await
            {
                pending.push(stream, &bytes);
            }
            let _storing = self.run.storing_output.lock().await;
            let stored = self.run.lock().await?.output;
            let more = pending.pieces.iter().map(|(_, bytes)| bytes.len() as u64).sum();
            let release = self.make_room(stored, more).await?;
            self.store(pending, stored.written, release).await?;
            due = Instant::now() + PERIOD;
        }
        Ok(())
    }

    /// Returns the event that releases the oldest chunks, if `more` bytes would otherwise exceed the limit.
    async fn make_room(&self, stored: Stored, more: u64) -> Result<Option<Event>> {
        let Self { run, limit, hurry, .. } = self;
        let Some(mut release) = stored.make_room(more, *limit) else { return Ok(None) };
        let mut after = stored.kept_after;
        loop {
            let page = run.runs.store.read(run.id, after).await?;
            match page.last() {
                Some(last) if page.iter().all(|entry| release.offer(entry)) => after = last.seq,
                _ => break,
            }
        }
        // The client that started the Task gets all of its output, as from a pipe.
        hurry.run_until_cancelled(run.console.until_sent(release.through)).await;
        Ok(release.event())
    }

    async fn store(&self, pending: Pending, mut offset: u64, release: Option<Event>) -> Result<()> {
        let Self { run, files, call, .. } = self;
        let (atespace, releases) = (&run.name.atespace, release.is_some());
        let (mut events, mut contents) = (Vec::from_iter(release), Vec::new());
        for (stream, data) in pending.pieces {
            let (call, bytes) = (call.clone(), data.len() as u64);
            if data.len() < SHORTEST_CHUNK {
                events.push(Event::Output { stream, call, data: data.into() });
                continue;
            }
            let (snapshot, newlines) = (ax_snapshot::empty(), output::count_newlines(&data));
            let chunk = Chunk { stream, call, snapshot, offset, bytes, newlines };
            contents.push((path_of(&chunk), data));
            events.push(Event::OutputStored(chunk.into()));
            offset += bytes;
        }
        let space = files.space(atespace);
        let shared = Arc::new((space, contents));
        let store = || {
            // A hold would keep the collection that makes room waiting, so it lasts only until there is a pin.
            let (shared, hold) = (shared.clone(), files.hold());
            blocking(move || {
                let ((space, contents), _hold) = (&*shared, hold);
                space.from_files(ax_snapshot::empty(), contents).map(|snapshot| (snapshot, space.lease([snapshot])))
            })
        };
        let (snapshot, _pin) = run.when_room(store).await?;
        events.iter_mut().flat_map(Event::snapshots_mut).for_each(|named| *named = snapshot);
        let events = &events;
        let append = || async move {
            let _hold = files.hold();
            if releases {
                files.marks.add(atespace)?;
            }
            run.append(events.clone()).await
        };
        run.when_room(append).await.map(drop)
    }
}

fn path_of(chunk: &Chunk) -> PathBuf {
    chunk.offset.to_string().into()
}

/// Turns an `output_stored` event of `run` into `output`, or into `output_dropped` if its chunk was given up.
pub async fn fetch(files: &FileStore, run: &Record, entry: &mut Entry) -> Result<()> {
    let Event::OutputStored(chunk) = &entry.event else { return Ok(()) };
    let mut data = None;
    if entry.seq > run.summary.output_released && chunk.snapshot != ax_snapshot::empty() {
        let (space, chunk) = (files.space(&run.name.atespace), chunk.clone());
        data = blocking(move || read(&space, &chunk)).await?;
    }
    entry.event = match data {
        Some(data) => Event::Output { stream: chunk.stream, call: chunk.call.clone(), data: data.into() },
        None => Event::OutputDropped { bytes: chunk.bytes },
    };
    Ok(())
}

/// Reads a chunk. Returns None if it was collected, as for a fork made after its source released the chunk.
fn read(space: &ax_snapshot::Space, chunk: &Chunk) -> Result<Option<Vec<u8>>, ax_snapshot::Error> {
    let mut data = Vec::new();
    let walked = space.walk(chunk.snapshot, &path_of(chunk), |item| {
        match item {
            // An import can name any file as a chunk.
            Item::File { size, .. } => match usize::try_from(size) {
                Ok(size @ ..=output::CHUNK_BYTES) => data = vec![0; size],
                _ => return Err(std::io::Error::other("a chunk of output is too long")),
            },
            Item::Data { offset, bytes } => {
                let mut cursor = std::io::Cursor::new(data.as_mut_slice());
                cursor.set_position(offset);
                std::io::Write::write_all(&mut cursor, &bytes)?;
            }
            Item::Folder { .. } | Item::Link { .. } => {}
        }
        Ok(())
    });
    match walked {
        Err(ax_snapshot::Error::Missing(_)) => Ok(None),
        other => other.map(|()| Some(data)),
    }
}
