//! The connection pool. Every statement is safe to repeat, and is retried for as long as the database is unreachable.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row, Statement};

use super::database::Database;
use crate::Error;

const RETRY_DELAYS: (Duration, Duration) = (Duration::from_millis(20), Duration::from_millis(500));

pub(super) type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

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
            if text.contains("NotValidForName") || text.contains("not valid for name") {
                text += "; write the host in the DSN as its certificate does, or set sslmode=verify-ca";
            } else if text.contains("invalid peer certificate") {
                text += "; name the database's authority with sslrootcert in the DSN, or set sslmode=require to check nothing";
            } else if text.contains("does not allow writes") {
                text += "; it is a standby, so name the primary, or all hosts as in postgres://USER@ONE,OTHER/DATABASE";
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
