//! The statements for Workspaces, Gateways, Models and Secrets.

use ax_core::id::{Atespace, ObjectId, RunId, SnapshotId};
use ax_core::resource::{Kind, Name};
use rusqlite::{Connection, Params, params};

use crate::{Error, Resource};

pub(super) fn put(connection: &Connection, resource: &Resource) -> Result<(), Error> {
    let (name, id, version) = (resource.manifest.name(), resource.id.0.into_bytes(), resource.version);
    let body = serde_json::to_string(resource)?;
    let changed = if version == 1 {
        connection
            .prepare_cached(
                "INSERT OR IGNORE INTO resources (id, atespace, kind, name, version, snapshots, body)
                 VALUES (?, ?, ?, ?, 1, ?, ?)",
            )?
            .execute(params![id, name.atespace.as_str(), name.kind.name(), name.name, files(resource), body])?
    } else {
        connection
            .prepare_cached(
                "UPDATE resources SET version = ?1, snapshots = ?2, body = ?3 WHERE id = ?4 AND version + 1 = ?1",
            )?
            .execute(params![version, files(resource), body, id])?
    };
    match (changed, version) {
        (0, 1) => Err(Error::Exists(name)),
        (0, _) => Err(Error::Stale),
        _ => Ok(()),
    }
}

/// Returns the concatenated ids of the resource's snapshots.
fn files(resource: &Resource) -> Vec<u8> {
    resource.snapshots().flat_map(|snapshot| snapshot.0).collect()
}

pub(super) fn remove(connection: &Connection, id: RunId, version: u64) -> Result<(), Error> {
    let mut statement = connection.prepare_cached("DELETE FROM resources WHERE id = ? AND version = ?")?;
    if statement.execute(params![id.0.as_bytes(), version])? == 0 { Err(Error::Stale) } else { Ok(()) }
}

fn select(connection: &Connection, clauses: &str, params: impl Params) -> Result<Vec<Resource>, Error> {
    let mut statement = connection.prepare_cached(&format!("SELECT body FROM resources WHERE {clauses}"))?;
    statement.query_and_then(params, |row| Ok(serde_json::from_str(&row.get::<_, String>(0)?)?))?.collect()
}

pub(super) fn find(connection: &Connection, name: &Name) -> Result<Option<Resource>, Error> {
    let params = [name.atespace.as_str(), name.kind.name(), &name.name];
    Ok(select(connection, "atespace = ? AND kind = ? AND name = ?", params)?.pop())
}

pub(super) fn list(
    connection: &Connection,
    kind: Kind,
    atespace: Option<&Atespace>,
    after: Option<RunId>,
    limit: usize,
) -> Result<Vec<Resource>, Error> {
    let (kind, after) = (kind.name(), after.map_or([0; 16], |id| id.0.into_bytes()));
    match atespace.map(Atespace::as_str) {
        Some(atespace) => {
            let clauses = "kind = ? AND atespace = ? AND id > ? ORDER BY id LIMIT ?";
            select(connection, clauses, params![kind, atespace, after, limit])
        }
        None => select(connection, "+kind = ? AND id > ? ORDER BY id LIMIT ?", params![kind, after, limit]),
    }
}

pub(super) fn snapshots(connection: &Connection, atespace: &Atespace) -> Result<Vec<SnapshotId>, Error> {
    let mut statement = connection.prepare_cached("SELECT snapshots FROM resources WHERE atespace = ?")?;
    let rows: Vec<Vec<u8>> = statement.query_map([atespace.as_str()], |row| row.get(0))?.collect::<Result<_, _>>()?;
    Ok(rows.iter().flat_map(|ids| ids.as_chunks().0).copied().map(ObjectId).collect())
}
