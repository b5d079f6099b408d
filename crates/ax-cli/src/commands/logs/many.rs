//! Writes the output of many Tasks, either to files or as lines prefixed with the Task's name.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use ax_core::event::{Event, Stream};

use super::{Reader, Window, visible_output};
use crate::client::{CONCURRENT_CALLS, Client, Document};
use crate::each::for_each;
use crate::exit::Code;
use crate::output::{self, note};

const FOLLOWED_AT_ONCE: usize = 128;

pub(super) async fn show(client: &Client, tasks: &[Document], window: &Window, to: Option<&Path>) -> Result<Code> {
    if let Some(folder) = to {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    }
    let at_once = match to {
        _ if window.reading.follow => FOLLOWED_AT_ONCE,
        Some(_) => CONCURRENT_CALLS,
        None => 1,
    };
    Ok(for_each(tasks, at_once, async |task| show_one(client, task, window, to).await).await)
}

async fn show_one(client: &Client, task: &Document, window: &Window, to: Option<&Path>) -> Result<()> {
    let (name, as_json) = (&task.metadata.name, window.is_json());
    let mut sink = match to {
        Some(folder) => Sink::files(folder, name, as_json)?,
        None => Sink::Lines {
            prefix: if as_json { String::new() } else { format!("[{name}] ") },
            partial_lines: [const { Vec::new() }; 2],
        },
    };
    let mut reader = Reader::open(client, task, window).await?;
    while let Some(entry) = reader.next().await? {
        match &entry.event {
            _ if as_json => {
                let Some(entry) = visible_output(entry) else { continue };
                let mut object = serde_json::to_value(entry)?;
                object[task.kind.name()] = name.as_str().into();
                sink.write(Stream::Stdout, format!("{object}\n").as_bytes())?;
            }
            Event::Output { stream, data, .. } => sink.write(*stream, data.bytes())?,
            Event::OutputDropped { bytes } => note!("[{name}] [ax: {}]", crate::view::gap(*bytes)),
            _ => {}
        }
    }
    sink.finish()
}

enum Sink {
    /// Only whole lines are printed, so that those of two Tasks never mix.
    Lines { prefix: String, partial_lines: [Vec<u8>; 2] },
    /// The file for standard error is made when there is something for it.
    Files { out: File, err: Option<File>, err_path: Box<Path> },
}

impl Sink {
    fn files(folder: &Path, name: &str, as_json: bool) -> Result<Self> {
        let out = create(&folder.join(format!("{name}.{}", if as_json { "jsonl" } else { "out" })))?;
        let err_path = folder.join(format!("{name}.err"));
        // A file that an earlier attempt left would be mistaken for this attempt's.
        if !as_json
            && let Err(error) = fs::remove_file(&err_path)
            && error.kind() != io::ErrorKind::NotFound
        {
            return Err(error).with_context(|| format!("cannot replace {}", err_path.display()));
        }
        Ok(Self::Files { out, err: None, err_path: err_path.into() })
    }

    fn write(&mut self, stream: Stream, bytes: &[u8]) -> Result<()> {
        match (self, stream) {
            (Self::Files { out, .. }, Stream::Stdout) => out.write_all(bytes)?,
            (Self::Files { err: Some(err), .. }, Stream::Stderr) => err.write_all(bytes)?,
            (Self::Files { err, err_path, .. }, Stream::Stderr) => err.insert(create(err_path)?).write_all(bytes)?,
            (Self::Lines { prefix, partial_lines }, _) => {
                let (partial_lines, mut lines) = (&mut partial_lines[stream as usize], Vec::new());
                for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
                    partial_lines.extend(piece);
                    if piece.ends_with(b"\n") {
                        lines.extend(prefix.bytes().chain(partial_lines.drain(..)));
                    }
                }
                output::relay(stream, &lines)?;
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Result<()> {
        for stream in [Stream::Stdout, Stream::Stderr] {
            if matches!(&self, Self::Lines { partial_lines, .. } if !partial_lines[stream as usize].is_empty()) {
                self.write(stream, b"\n")?;
            }
        }
        Ok(())
    }
}

fn create(path: &Path) -> Result<File> {
    File::create(path).with_context(|| format!("cannot write {}", path.display()))
}
