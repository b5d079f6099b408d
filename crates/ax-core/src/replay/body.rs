//! Stores a request's body as what is new in it, and references to earlier requests for the rest.

use std::collections::HashMap;
use std::ops::Range;

use fastcdc::v2020::FastCDC;
use serde::{Deserialize, Serialize};

use super::MOST_STORED;
use crate::data::Data;
use crate::id::Seq;

/// Past this the index starts afresh, and the next request is stored whole.
const MOST_INDEXED: usize = 1 << 18;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Piece {
    /// Bytes of the body of an earlier request.
    Same {
        request: Seq,
        start: usize,
        length: usize,
    },
    New(Data),
}

/// A body, cut where its content says, so that an insertion leaves the other chunks as they were.
pub struct Chunks(Vec<(u128, Range<usize>)>);

impl Chunks {
    pub fn of(body: &[u8]) -> Self {
        let (mut chunks, mut start) = (Vec::new(), 0);
        for chunk in FastCDC::new(body, 64, 256, 1024) {
            // The cut moves past any UTF-8 continuation bytes, so that each chunk of a text is valid text.
            let cut = chunk.offset + chunk.length;
            let end = cut + body[cut..].iter().take(3).take_while(|byte| **byte & 0xc0 == 0x80).count();
            if end > start {
                let mut hash = [0; 16];
                blake3::Hasher::new().update(&body[start..end]).finalize_xof().fill(&mut hash);
                chunks.push((u128::from_le_bytes(hash), start..end));
                start = end;
            }
        }
        Self(chunks)
    }
}

/// Where in the log each chunk was last seen. The latest place keeps a history in one piece.
#[derive(Debug, Default)]
pub struct Stored(HashMap<u128, Place>);

/// An event, and an offset in its text.
type Place = (Seq, usize);

impl Stored {
    /// Splits `body` into new bytes and references to earlier requests. The result is empty if too much is new for one
    /// event.
    pub fn pieces(&self, body: &[u8], chunks: &Chunks) -> Vec<Piece> {
        let mut spans: Vec<(Option<Place>, Range<usize>)> = Vec::new();
        for (hash, range) in &chunks.0 {
            let place = self.0.get(hash).copied();
            match spans.last_mut() {
                Some((last, span)) if last.map(|(seq, start)| (seq, start + span.len())) == place => {
                    span.end = range.end
                }
                _ => spans.push((place, range.clone())),
            }
        }
        if spans.iter().filter(|(place, _)| place.is_none()).map(|(_, span)| span.len()).sum::<usize>() > MOST_STORED {
            return Vec::new();
        }
        let piece = |(place, span): (Option<(Seq, usize)>, Range<usize>)| match place {
            Some((request, start)) => Piece::Same { request, start, length: span.len() },
            None => Piece::New(body[span].to_vec().into()),
        };
        spans.into_iter().map(piece).collect()
    }

    /// Indexes the chunks of a body that has been logged at `request`.
    pub fn learn(&mut self, request: Seq, chunks: &Chunks) {
        if self.0.len() > MOST_INDEXED {
            self.0.clear();
        }
        self.0.extend(chunks.0.iter().map(|(hash, range)| (*hash, (request, range.start))));
    }
}

/// Rebuilds the body of `request` from the pieces of all requests up to it. Returns None if the pieces are
/// inconsistent.
pub fn restore(requests: &HashMap<Seq, Vec<Piece>>, request: Seq) -> Option<Vec<u8>> {
    let length = |piece: &Piece| match piece {
        Piece::Same { length, .. } => *length,
        Piece::New(data) => data.bytes().len(),
    };
    // The pieces of a request that lie in a range, last first, each with the part of it that does.
    let within = |request: Seq, range: Range<usize>| {
        let (mut found, mut at) = (Vec::new(), 0_usize);
        for piece in requests.get(&request)? {
            let end = at.checked_add(length(piece))?;
            if at < range.end && range.start < end {
                found.push((request, piece, range.start.saturating_sub(at)..range.end.min(end) - at));
            }
            at = end;
        }
        found.reverse();
        Some(found)
    };
    let (mut body, mut left) = (Vec::new(), within(request, 0..4 * MOST_STORED)?);
    while let Some((holder, piece, part)) = left.pop() {
        match piece {
            Piece::New(data) => body.extend(&data.bytes()[part]),
            Piece::Same { request, start, .. } if *request < holder => {
                left.extend(within(*request, start.checked_add(part.start)?..start.checked_add(part.end)?)?);
            }
            Piece::Same { .. } => return None,
        }
    }
    Some(body)
}
