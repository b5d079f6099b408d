//! The notifications that servers send each other through `NOTIFY`. A notification only says where to look: the tables
//! are the truth.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use ax_core::id::RunId;
use ax_core::summary::Need;
use tokio::sync::mpsc;

use super::database::Database;
use crate::{Error, ServerId, Write};

/// PostgreSQL limits a payload to 8,000 bytes, and this many words stay below that.
const WORDS_IN_PAYLOAD: usize = 160;
const RETRY: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Notification {
    /// Another server has logged events of this run.
    Appended(RunId),
    /// Another server has created or deleted this run, or changed its summary.
    Changed(RunId),
    /// Another server has written or deleted this resource.
    Edited(RunId),
    /// A run may be free for a worker to take.
    Work,
    Servers,
    /// A garbage collection of snapshots has begun or ended.
    Collection,
    /// The connection was broken, so any notification may have been missed.
    Missed,
}

impl Notification {
    pub(super) fn of(write: &Write) -> Vec<Self> {
        match write {
            Write::Create { run, summary, .. } if summary.need != Need::Nothing => {
                vec![Self::Changed(*run), Self::Work]
            }
            Write::Append { run, summary: None, .. } => vec![Self::Appended(*run)],
            Write::Create { run, .. }
            | Write::Append { run, .. }
            | Write::Rename { run, .. }
            | Write::Delete { run, .. } => {
                vec![Self::Changed(*run)]
            }
            Write::Put(resource) => vec![Self::Edited(resource.id)],
            Write::Remove { id, .. } => vec![Self::Edited(*id)],
            Write::Notice(_) | Write::Noticed { .. } => Vec::new(),
        }
    }

    fn word(self) -> Option<String> {
        match self {
            Self::Appended(run) => Some(format!("appended:{run}")),
            Self::Changed(run) => Some(format!("changed:{run}")),
            Self::Edited(id) => Some(format!("edited:{id}")),
            Self::Work => Some("work".into()),
            Self::Servers | Self::Collection | Self::Missed => None,
        }
    }

    fn parse(word: &str) -> Option<Self> {
        let (what, id) = word.split_once(':').unwrap_or((word, ""));
        Some(match what {
            "appended" => Self::Appended(id.parse().ok()?),
            "changed" => Self::Changed(id.parse().ok()?),
            "edited" => Self::Edited(id.parse().ok()?),
            "work" => Self::Work,
            "servers" => Self::Servers,
            "collection" => Self::Collection,
            _ => return None,
        })
    }
}

/// Encodes notifications as payloads, without duplicates. Each payload starts with its sender's id.
pub(super) fn encode<'a>(me: ServerId, notifications: impl Iterator<Item = &'a Notification>) -> Vec<String> {
    let mut seen = HashSet::new();
    let words: Vec<String> = notifications.filter(|one| seen.insert(**one)).filter_map(|one| one.word()).collect();
    words.chunks(WORDS_IN_PAYLOAD).map(|words| format!("{me} {}", words.join(" "))).collect()
}

/// Subscribes to notifications, and returns once the subscription is active. It reconnects by itself.
pub(super) async fn listen(
    database: Arc<Database>,
    me: ServerId,
) -> Result<mpsc::UnboundedReceiver<Notification>, Error> {
    let subscribe = async move |database: &Database| {
        let (client, payloads) = database.connect().await?;
        client.batch_execute("LISTEN ax").await?;
        Ok::<_, Error>((client, payloads))
    };
    let (mut listening, (sender, notifications)) = (subscribe(&database).await?, mpsc::unbounded_channel());
    tokio::spawn(async move {
        let me = me.to_string();
        loop {
            while let Some(payload) = listening.1.recv().await {
                let is_own = payload.starts_with(&me);
                for notification in payload
                    .split(' ')
                    .filter_map(Notification::parse)
                    .filter(|one| !is_own || *one == Notification::Work)
                {
                    sender.send(notification).ok()?;
                }
            }
            listening = loop {
                match subscribe(&database).await {
                    Ok(listening) => break listening,
                    Err(_) if sender.is_closed() => return None::<()>,
                    Err(_) => tokio::time::sleep(RETRY).await,
                }
            };
            sender.send(Notification::Missed).ok()?;
        }
    });
    Ok(notifications)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_notifications_are_cut_into_payloads_that_postgresql_takes() {
        let notifications: Vec<Notification> =
            (0..1000).map(|_| Notification::Appended(RunId(uuid::Uuid::now_v7()))).collect();
        let payloads = encode(ServerId(uuid::Uuid::new_v4()), notifications.iter().chain(&notifications));
        assert!(payloads.iter().all(|payload| payload.len() < 8000));
        assert_eq!(
            Vec::from_iter(payloads.iter().flat_map(|payload| payload.split(' ')).filter_map(Notification::parse)),
            notifications
        );
    }
}
