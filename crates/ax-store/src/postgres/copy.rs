//! Copies a whole log from SQLite, row by row, so that ids, epochs and what forks share all stay as they are.

use std::collections::HashMap;
use std::path::Path;

use ax_core::id::Atespace;
use ax_core::summary::Summary;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, OpenFlags};
use tokio::sync::mpsc;
use tokio_postgres::binary_copy::BinaryCopyInWriter;
use tokio_postgres::types::{ToSql, Type};
use uuid::Uuid;

use super::Postgres;
use crate::sqlite::LAST_SEQ;
use crate::{Error, storage};

type Cell = Box<dyn ToSql + Send + Sync>;

/// Each table, with the columns that both databases have. A run's row must start with its id and its summary.
const TABLES: [(&str, &str); 5] = [
    ("runs", "id, summary, key, atespace, kind, name, parent, fork_key, fork_seq, epoch, need, wake_at"),
    ("events", "run, seq, time, body"),
    ("snapshots", "run, snapshot, seq"),
    ("resources", "id, atespace, kind, name, version, snapshots, body"),
    ("notices", "run, seq, due_at, tries, body"),
];

impl Postgres {
    pub async fn is_empty(&self) -> Result<bool, Error> {
        Ok(self.pool.query("SELECT FROM runs UNION ALL SELECT FROM resources LIMIT 1", &[]).await?.is_empty())
    }

    /// Copies the log at `path`, which nothing may write to, in one transaction. Returns the number of events.
    pub async fn copy_from(&self, path: &Path) -> Result<u64, Error> {
        let (mut client, _) = self.pool.database.connect().await?;
        let (transaction, mut events) = (client.transaction().await?, 0);
        for (table, columns) in TABLES {
            let (read, written) = match table {
                "runs" => (format!("{columns}, {LAST_SEQ}, id"), format!("{columns}, last_seq, family")),
                _ => (columns.into(), columns.into()),
            };
            let shape = transaction.prepare(&format!("SELECT {written} FROM {table}")).await?;
            let types: Vec<Type> = shape.columns().iter().map(|column| column.type_().clone()).collect();
            let sink = transaction.copy_in(&format!("COPY {table} ({written}) FROM STDIN BINARY")).await?;
            let mut writer = std::pin::pin!(BinaryCopyInWriter::new(sink, &types));
            let ((sender, mut rows), path) = (mpsc::channel(64), path.to_owned());
            let reading = tokio::task::spawn_blocking(move || send_rows(&path, table, &read, &types, &sender));
            while let Some(row) = rows.recv().await {
                let cells: Vec<&(dyn ToSql + Sync)> = row.iter().map(|cell| &**cell as _).collect();
                writer.as_mut().write(&cells).await?;
            }
            reading.await.map_err(storage)??;
            let count = writer.finish().await?;
            events += if table == "events" { count } else { 0 };
        }
        let sql = "SELECT check_member($1), setval(pg_get_serial_sequence('runs', 'key'), max(key)) FROM runs";
        transaction.execute(sql, &[&self.me.0]).await?;
        transaction.commit().await?;
        Ok(events)
    }
}

impl crate::Sqlite {
    /// Returns the atespaces that have a run or a resource.
    pub async fn atespaces(&self) -> Result<Vec<Atespace>, Error> {
        self.reading(|connection| {
            let mut statement = connection.prepare("SELECT atespace FROM runs UNION SELECT atespace FROM resources")?;
            statement.query_and_then([], |row| row.get::<_, String>(0)?.parse().map_err(storage))?.collect()
        })
        .await
    }
}

fn send_rows(
    path: &Path,
    table: &str,
    columns: &str,
    types: &[Type],
    rows: &mpsc::Sender<Vec<Cell>>,
) -> Result<(), Error> {
    let connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
    // In this order, a run comes after the run whose family it joins.
    let order = if table == "runs" { "ORDER BY key" } else { "" };
    let mut statement = connection.prepare(&format!("SELECT {columns} FROM {table} {order}"))?;
    let (mut found, mut families) = (statement.query([])?, HashMap::new());
    while let Some(row) = found.next()? {
        let cells = types.iter().enumerate().map(|(index, kind)| cell(row.get_ref(index)?, kind));
        let mut cells: Vec<Cell> = cells.collect::<Result<_, Error>>()?;
        if table == "runs" {
            // A run that was deleted has no summary.
            let family_parent = serde_json::from_str::<Summary>(&row.get::<_, String>(1)?)
                .ok()
                .and_then(|run| crate::family_parent(&run));
            let id = Uuid::from_bytes(row.get(0)?);
            let family = family_parent.and_then(|family_parent| families.get(&family_parent.0).copied()).unwrap_or(id);
            families.insert(id, family);
            cells[types.len() - 1] = Box::new(family);
        }
        rows.blocking_send(cells).map_err(|_| storage("the copy was broken off"))?;
    }
    Ok(())
}

fn cell(value: ValueRef<'_>, kind: &Type) -> Result<Cell, Error> {
    Ok(match *kind {
        Type::UUID => {
            Box::new(value.as_blob_or_null().map_err(storage)?.map(Uuid::from_slice).transpose().map_err(storage)?)
        }
        Type::BYTEA => Box::new(value.as_blob().map_err(storage)?.to_vec()),
        Type::TEXT => Box::new(value.as_str_or_null().map_err(storage)?.map(String::from)),
        Type::INT2 => Box::new(i16::try_from(value.as_i64().map_err(storage)?).map_err(storage)?),
        _ => Box::new(value.as_i64_or_null().map_err(storage)?),
    })
}
