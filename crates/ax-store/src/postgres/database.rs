//! Opens connections: to the primary among the DSN's hosts, and through no pooler that shares them.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_postgres::{AsyncMessage, Client, Config, SimpleQueryMessage};

use super::dsn::{self, Dsn};
use crate::{Error, storage};

/// The settings of each session. Commits wait for the disk, or they would acknowledge what a crash can lose. Keepalives
/// free the locks of a server that was cut off within a statement.
const SESSION: &str = "SET search_path = ax; SET default_transaction_isolation = 'read committed'; SET jit = off;
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";
const SILENT: &str = "it does not answer, or a pooler in front of it has no free connection";

/// Says whether the server's lease still holds, by the server's own clock.
pub type Fence = Box<dyn Fn() -> bool + Send + Sync>;
/// The receiver yields the payloads of notifications, and closes with the connection.
type Opened = (Client, mpsc::UnboundedReceiver<String>);

pub(super) struct Database {
    dsn: Dsn,
    /// The host to try first: the last that worked, or the one after the last that failed.
    likely: AtomicUsize,
    /// This is set once the server has joined. Before that, an unreachable database is an error and is not waited for.
    pub(super) fence: OnceLock<Fence>,
}

impl Database {
    pub(super) fn new(dsn: &str) -> Result<Self, Error> {
        Ok(Self { dsn: dsn::parse(dsn).map_err(Error::Storage)?, likely: AtomicUsize::new(0), fence: OnceLock::new() })
    }

    pub(super) async fn connect(&self) -> Result<Opened, Error> {
        self.open(SESSION).await
    }

    /// Refuses a pooler that gives a client another session for each transaction. It leaves nothing in those sessions.
    pub(super) async fn check_sessions(&self) -> Result<(), Error> {
        let (clients, mut seen) = ([self.open("SELECT").await?.0, self.open("SELECT").await?.0], Vec::new());
        // A pool that hands out its last session gives both clients the same. One that takes turns gives a client two.
        for client in [0, 0, 1, 1, 0, 1] {
            let answer = clients[client].simple_query("SELECT pg_backend_pid()").await?;
            let pid = answer.iter().find_map(|message| match message {
                SimpleQueryMessage::Row(row) => row.get(0).map(String::from),
                _ => None,
            });
            if seen.iter().any(|(other, other_pid)| (*other == client) != (*other_pid == pid)) {
                return Err(storage(
                    "the DSN leads to a pooler in transaction mode, such as PgBouncer with pool_mode = transaction, \
                     and ax needs sessions of its own; set pool_mode = session for its database, or name PostgreSQL's \
                     own port",
                ));
            }
            seen.push((client, pid));
        }
        Ok(())
    }

    /// Opens a connection to the first host that takes writes, and runs `first` on it.
    async fn open(&self, first: &str) -> Result<Opened, Error> {
        let (hosts, start, mut failures) = (&self.dsn.hosts, self.likely.load(Relaxed), Vec::new());
        for index in (start..hosts.len()).chain(0..start) {
            let (place, config) = &hosts[index];
            let opened = timeout(self.dsn.timeout, self.open_host(config, first)).await;
            match opened.unwrap_or_else(|_| Err(Error::Unreachable(SILENT.into()))) {
                Ok(opened) => {
                    self.likely.store(index, Relaxed);
                    return Ok(opened);
                }
                Err(error) if hosts.len() == 1 => return Err(error),
                Err(Error::Unreachable(why) | Error::Storage(why)) => failures.push(format!("{place}: {why}")),
                Err(error) => return Err(error),
            }
            // A caller that gives up before it reaches the next host lets the next caller start there.
            let _ = self.likely.compare_exchange(index, (index + 1) % hosts.len(), Relaxed, Relaxed);
        }
        Err(Error::Unreachable(failures.join("; ")))
    }

    async fn open_host(&self, config: &Config, first: &str) -> Result<Opened, Error> {
        let (client, mut connection) = config.connect(self.dsn.tls.clone()).await?;
        let (sender, payloads) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(notification) = message {
                    // The receiver is dropped unless the connection is used for `LISTEN`.
                    let _ = sender.send(notification.payload().to_owned());
                }
            }
        });
        client.batch_execute(first).await?;
        Ok((client, payloads))
    }
}
