//! A run's log as one stream: each event once and in order, however often the connection breaks.

use anyhow::{Context, Result};
use ax_core::event::Entry;
use ax_proto::v1::follow_request::Until;
use ax_proto::v1::{self, FollowRequest, Ref};
use tonic::{Status, Streaming};

use super::{Client, Document, Link};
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
    /// Takes what a stream of updates gave. The inner error is one from which a [`Link`] may recover.
    pub(crate) fn read(message: Result<Option<v1::Update>, Status>) -> Result<Result<Self, Status>> {
        Ok(match message.map(|update| update.and_then(|update| update.update)) {
            Ok(Some(v1::update::Update::Event(v1::Event { seq, json }))) => {
                let entry = serde_json::from_str(&json)
                    .with_context(|| format!("cannot read event {seq}; is the server newer than this command?"))?;
                Ok(Self::Event { entry, json })
            }
            Ok(Some(v1::update::Update::Delta(delta))) => Ok(Self::Delta(delta)),
            Ok(Some(v1::update::Update::End(run))) => Ok(Self::End(run.try_into()?)),
            Ok(None) => Err(cut_short()),
            Err(status) => Err(status),
        })
    }
}

pub(crate) struct Follower<'a> {
    link: Link<'a>,
    request: FollowRequest,
    stream: Option<Streaming<v1::Update>>,
}

impl<'a> Follower<'a> {
    pub(crate) fn new(client: &'a Client, run: Ref, after: u64, until: Until) -> Self {
        let request = FollowRequest { run: Some(run), after, until: until.into(), ..FollowRequest::default() };
        Self { link: Link::new(client), request, stream: None }
    }

    pub(crate) fn with_deltas(mut self) -> Self {
        self.request.deltas = true;
        self
    }

    /// Output that is stored outside the log comes as `output_stored` events, without its data.
    pub(crate) fn without_stored_output(mut self) -> Self {
        self.request.fetch_output_after = u64::MAX;
        self
    }

    /// Not to be called after [`Update::End`].
    pub(crate) async fn next(&mut self) -> Result<Update> {
        let message = match &mut self.stream {
            Some(stream) => stream.message().await,
            None => match self.link.stub().await?.follow(self.request.clone()).await {
                Ok(response) => self.stream.insert(response.into_inner()).message().await,
                Err(status) => Err(status),
            },
        };
        match Update::read(message)? {
            Ok(update) => {
                if let Update::Event { entry, .. } = &update {
                    self.request.after = entry.seq.0;
                }
                Ok(update)
            }
            Err(status) => {
                self.stream = None;
                self.link.recover(status).await.map(|()| Update::Gap)
            }
        }
    }

    /// The next event and its JSON, or `None` at the end.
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
