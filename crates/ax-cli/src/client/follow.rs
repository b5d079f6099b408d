//! Follows a run's log. Each event arrives once and in order, however often the connection breaks.

use anyhow::{Context, Result};
use ax_core::event::Entry;
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::{self, FollowRequest, Ref};
use tonic::{Status, Streaming};

use super::{Client, Document, Reconnector};
use crate::status::cut_short;

pub(crate) enum Update {
    Event {
        entry: Entry,
        json: String,
    },
    Delta(v1::Delta),
    /// The connection broke, so deltas may be missing from here on.
    Gap,
    End(Document),
}

impl Update {
    /// Parses the next message of a stream of updates.
    pub(crate) fn read(message: Result<Option<v1::Update>, Status>) -> Result<Self, StreamError> {
        Ok(match message?.and_then(|update| update.update).ok_or_else(cut_short)? {
            v1::update::Update::Event(v1::Event { seq, json }) => {
                let entry = serde_json::from_str(&json)
                    .with_context(|| format!("cannot read event {seq}; is the server newer than this command?"))?;
                Self::Event { entry, json }
            }
            v1::update::Update::Delta(delta) => Self::Delta(delta),
            v1::update::Update::End(run) => Self::End(run.try_into()?),
        })
    }
}

/// Why a stream of updates could not be read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StreamError {
    /// The call failed, and a [`Reconnector`] may recover from that.
    #[error(transparent)]
    Call(#[from] Status),
    #[error(transparent)]
    Fatal(#[from] anyhow::Error),
}

pub(crate) struct Follower<'a> {
    reconnector: Reconnector<'a>,
    request: FollowRequest,
    stream: Option<Streaming<v1::Update>>,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(client: &'a Client, run: Ref, after: u64, until: Until) -> Self {
        let request = FollowRequest { run: Some(run), after, until: until.into(), ..FollowRequest::default() };
        Self { reconnector: Reconnector::new(client), request, stream: None }
    }

    pub(crate) fn with_deltas(mut self) -> Self {
        self.request.deltas = true;
        self
    }

    /// Asks for `output_stored` events in place of the output that is stored outside the log.
    pub(crate) fn without_stored_output(mut self) -> Self {
        self.request.fetch_output_after = u64::MAX;
        self
    }

    /// Returns the next update. It must not be called after [`Update::End`].
    pub(crate) async fn next(&mut self) -> Result<Update> {
        let message = match &mut self.stream {
            Some(stream) => stream.message().await,
            None => match self.reconnector.stub().await?.follow(self.request.clone()).await {
                Ok(response) => self.stream.insert(response.into_inner()).message().await,
                Err(status) => Err(status),
            },
        };
        match Update::read(message) {
            Ok(update) => {
                if let Update::Event { entry, .. } = &update {
                    self.request.after = entry.seq.0;
                }
                Ok(update)
            }
            Err(StreamError::Fatal(error)) => Err(error),
            Err(StreamError::Call(status)) => {
                self.stream = None;
                self.reconnector.recover(status).await.map(|()| Update::Gap)
            }
        }
    }

    /// Returns the next event and its JSON, or `None` at the end.
    pub(crate) async fn next_event(&mut self) -> Result<Option<(Entry, String)>> {
        loop {
            match self.next().await? {
                Update::Event { entry, json } => return Ok(Some((entry, json))),
                Update::End(_) => return Ok(None),
                Update::Delta(_) | Update::Gap => {}
            }
        }
    }
}
