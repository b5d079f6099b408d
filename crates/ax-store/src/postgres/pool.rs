//! The connection pool. Every statement is safe to repeat, and is retried for as long as the database is unreachable.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Config, Row, Statement};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::Error;

const RETRY_DELAYS: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(500));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
/// The settings of each session. Commits wait for the disk, or they would acknowledge what a crash can lose. Keepalives
/// free the locks of a server that was cut off within a statement.
const SESSION: &str = "SET search_path = ax; SET default_transaction_isolation = 'read committed'; SET jit = off;
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 3;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub(super) type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// Says whether the server's lease still holds, by the server's own clock.
pub type Fence = Box<dyn Fn() -> bool + Send + Sync>;

pub(super) struct Database {
    config: Config,
    tls: MakeRustlsConnect,
    /// This is set once the server has joined. Before that, an unreachable database is an error and is not waited for.
    pub(super) fence: OnceLock<Fence>,
}

impl Database {
    pub(super) fn new(dsn: &str) -> Result<Self, Error> {
        let (config, tls) = super::dsn::parse(dsn).map_err(Error::Storage)?;
        Ok(Self { config, tls, fence: OnceLock::new() })
    }

    /// Opens a connection. The receiver yields the payloads of notifications, and closes with the connection.
    pub(super) async fn connect(&self) -> Result<(Client, mpsc::UnboundedReceiver<String>), Error> {
        let connected = tokio::time::timeout(CONNECT_TIMEOUT, self.config.connect(self.tls.clone())).await;
        let (client, mut connection) = connected.map_err(|_| Error::Unreachable("it does not answer".into()))??;
        let (sender, payloads) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(Ok(message)) = std::future::poll_fn(|context| connection.poll_message(context)).await {
                if let AsyncMessage::Notification(notification) = message {
                    // The receiver is dropped unless the connection is used for `LISTEN`.
                    let _ = sender.send(notification.payload().to_owned());
                }
            }
        });
        client.batch_execute(SESSION).await?;
        Ok((client, payloads))
    }
}

pub(super) struct Pool {
    pub(super) database: Arc<Database>,
    idle: Mutex<Vec<Connection>>,
    permits: Semaphore,
}

struct Connection {
    client: Client,
    statements: HashMap<String, Statement>,
}

impl Pool {
    pub(super) fn new(database: &Arc<Database>, size: usize) -> Self {
        Self { database: database.clone(), idle: Mutex::default(), permits: Semaphore::new(size) }
    }

    /// Runs one statement, as a transaction of its own. Nothing is sent once the lease has ended.
    pub(super) async fn query(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>, Error> {
        let _permit = self.permits.acquire().await;
        let mut pause = RETRY_DELAYS.0;
        loop {
            let holds = self.database.fence.get().map(|holds| holds());
            if holds == Some(false) {
                return Err(Error::LeaseEnded);
            }
            match self.attempt(sql, params).await {
                Err(Error::Unreachable(_)) if holds.is_some() => tokio::time::sleep(pause).await,
                result => return result,
            }
            pause = RETRY_DELAYS.1.min(pause * 2);
        }
    }

    async fn attempt(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>, Error> {
        let idle = std::iter::from_fn(|| self.idle.lock().pop()).find(|idle| !idle.client.is_closed());
        let mut connection = match idle {
            Some(connection) => connection,
            None => Connection { client: self.database.connect().await?.0, statements: HashMap::new() },
        };
        if !connection.statements.contains_key(sql) {
            connection.statements.insert(sql.into(), connection.client.prepare(sql).await?);
        }
        let result = connection.client.query(&connection.statements[sql], params).await.map_err(Error::from);
        if !matches!(result, Err(Error::Unreachable(_))) {
            self.idle.lock().push(connection);
        }
        result
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let cause = std::error::Error::source(&error);
        let Some(refusal) = error.as_db_error() else {
            let mut text = cause.map_or_else(|| error.to_string(), |cause| format!("{error}: {cause}"));
            if text.contains("invalid peer certificate") {
                text += "; name the database's authority with sslrootcert in the DSN, or set sslmode=require to check nothing";
            } else if text.contains("does not support TLS") {
                text += "; turn TLS on there, or set sslmode=disable in the DSN if the network is private";
            }
            let is_unreachable = error.is_closed() || cause.is_some_and(|cause| cause.is::<std::io::Error>());
            return if is_unreachable { Self::Unreachable(text) } else { Self::Storage(text) };
        };
        let (code, message) = (refusal.code().code(), refusal.message());
        match code {
            "AX001" => Self::NotFound,
            "AX002" => Self::LeaseEnded,
            // These classes are transient: a lost connection, a deadlock, a lack of resources, a shutdown, or a primary
            // that became a standby.
            _ if ["08", "40", "53", "57", "25006"].iter().any(|class| code.starts_with(class)) => {
                Self::Unreachable(message.into())
            }
            _ => Self::Storage(message.into()),
        }
    }
}
