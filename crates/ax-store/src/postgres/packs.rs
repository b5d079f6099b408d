//! The list of the snapshot packs in the bucket, and the rounds in which the servers agree on what is unused.

use ax_core::id::{Atespace, ObjectId};
use uuid::Uuid;

use super::{Postgres, ids, read};
use crate::Error;

const PACKS_IN_PAGE: usize = 256;

pub struct PackPage {
    /// A number that changes whenever packs are removed.
    pub generation: i64,
    /// The number, the name and the head of each pack. This is empty at the end of the list.
    pub packs: Vec<(i64, String, Vec<u8>)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Collection {
    pub id: Uuid,
    pub atespace: Atespace,
    /// Whether this server began the collection.
    pub is_own: bool,
    /// Whether the collector has asked for the servers' records.
    pub is_sealing: bool,
}

impl Postgres {
    /// Returns the atespaces that have ever had a pack.
    pub async fn atespaces_with_packs(&self) -> Result<Vec<Atespace>, Error> {
        self.pool.query("SELECT atespace FROM spaces", &[]).await?.iter().map(|row| read::atespace(row, 0)).collect()
    }

    pub async fn add_pack(&self, atespace: &Atespace, name: &str, head: &[u8], bytes: usize) -> Result<(), Error> {
        let sql = "WITH space AS (
                       INSERT INTO spaces (atespace, last_pack) SELECT $2, 1 FROM check_member($1)
                       ON CONFLICT (atespace) DO UPDATE SET last_pack = spaces.last_pack + 1 RETURNING last_pack
                   ) INSERT INTO packs SELECT $2, last_pack, $3, $4, $5 FROM space ON CONFLICT DO NOTHING";
        let bytes = i64::try_from(bytes).map_err(crate::storage)?;
        self.pool.query(sql, &[&self.me.0, &atespace.as_str(), &name, &head, &bytes]).await.map(drop)
    }

    pub async fn pack_bytes(&self, atespace: &Atespace) -> Result<u64, Error> {
        let sql = "SELECT coalesce(sum(bytes), 0)::bigint FROM packs WHERE atespace = $1";
        read::count(&self.pool.query(sql, &[&atespace.as_str()]).await?.swap_remove(0), 0)
    }

    pub async fn packs(&self, atespace: &Atespace, after: i64) -> Result<PackPage, Error> {
        let sql = format!(
            "SELECT generation, number, name, head FROM spaces LEFT JOIN (
                 SELECT * FROM packs WHERE atespace = $1 AND number > $2 ORDER BY number LIMIT {PACKS_IN_PAGE}
             ) page USING (atespace) WHERE atespace = $1 ORDER BY number"
        );
        let mut page = PackPage { generation: 1, packs: Vec::new() };
        for row in self.pool.query(&sql, &[&atespace.as_str(), &after]).await? {
            page.generation = row.try_get(0)?;
            if let Some(number) = row.try_get(1)? {
                page.packs.push((number, row.try_get(2)?, row.try_get(3)?));
            }
        }
        Ok(page)
    }

    /// Takes packs off the list. This succeeds only during this server's own collection.
    pub async fn remove_packs(&self, atespace: &Atespace, names: &[String]) -> Result<(), Error> {
        let sql = "WITH own AS (SELECT atespace FROM collection WHERE server = $1 AND atespace = $2 FOR KEY SHARE),
                        gone AS (
                            DELETE FROM packs WHERE atespace = (SELECT atespace FROM own) AND name = ANY($3) RETURNING name
                        ),
                        renewed AS (
                            UPDATE spaces SET generation = generation + 1 WHERE atespace = $2 AND EXISTS (SELECT FROM gone)
                        )
                   SELECT FROM own";
        self.pool.query(sql, &[&self.me.0, &atespace.as_str(), &names]).await?.pop().map(drop).ok_or(Error::LeaseEnded)
    }

    /// Begins a collection, which asks all servers to record what they use. Returns `None` while another collection
    /// is under way.
    pub async fn begin_collection(&self, atespace: &Atespace) -> Result<Option<Collection>, Error> {
        let id = Uuid::new_v4();
        let sql = "WITH begun AS (INSERT INTO collection VALUES (true, $1, $2, $3) ON CONFLICT DO NOTHING RETURNING id)
                   SELECT pg_notify('ax', 'collection') FROM begun";
        self.pool.query(sql, &[&id, &self.me.0, &atespace.as_str()]).await?;
        Ok(self.collection().await?.filter(|collection| collection.id == id))
    }

    pub async fn collection(&self) -> Result<Option<Collection>, Error> {
        let sql = "SELECT id, atespace, server = $1, is_sealing FROM collection";
        let Some(row) = self.pool.query(sql, &[&self.me.0]).await?.pop() else { return Ok(None) };
        Ok(Some(Collection {
            id: row.try_get(0)?,
            atespace: read::atespace(&row, 1)?,
            is_own: row.try_get(2)?,
            is_sealing: row.try_get(3)?,
        }))
    }

    /// Says that this server records what it uses or, with a `record`, that it has sealed that.
    pub async fn report_barrier(&self, collection: &Collection, record: Option<&[ObjectId]>) -> Result<(), Error> {
        let record: Option<Vec<u8>> = record.map(|ids| ids.iter().flat_map(|id| id.0).collect());
        let sql = "INSERT INTO barriers SELECT id, $2, $3 FROM collection WHERE id = $1 FOR KEY SHARE
                   ON CONFLICT (collection, server) DO UPDATE SET record = $3";
        self.pool.query(sql, &[&collection.id, &self.me.0, &record]).await.map(drop)
    }

    /// Whether all other servers record what they use.
    pub async fn barriers_are_open(&self, collection: &Collection) -> Result<bool, Error> {
        let sql = "SELECT FROM servers LEFT JOIN barriers ON server = id AND collection = $1 WHERE id <> $2 AND server IS NULL";
        Ok(self.pool.query(sql, &[&collection.id, &self.me.0]).await?.is_empty())
    }

    pub async fn ask_for_records(&self, collection: &Collection) -> Result<(), Error> {
        let sql = "WITH asked AS (UPDATE collection SET is_sealing = true WHERE id = $1) SELECT pg_notify('ax', 'collection')";
        self.pool.query(sql, &[&collection.id]).await.map(drop)
    }

    /// Returns the objects that the other servers have used, or `None` until all of them have sealed their records.
    pub async fn sealed_records(&self, collection: &Collection) -> Result<Option<Vec<ObjectId>>, Error> {
        let sql = "SELECT record FROM servers LEFT JOIN barriers ON server = id AND collection = $1 WHERE id <> $2";
        let rows = self.pool.query(sql, &[&collection.id, &self.me.0]).await?;
        let is_sealed = |row: &tokio_postgres::Row| matches!(row.try_get::<_, Option<&[u8]>>(0), Ok(Some(_)));
        rows.iter().all(is_sealed).then(|| ids(&rows)).transpose()
    }

    pub async fn end_collection(&self, collection: &Collection) -> Result<(), Error> {
        let sql = "WITH ended AS (DELETE FROM collection WHERE id = $1) SELECT pg_notify('ax', 'collection')";
        self.pool.query(sql, &[&collection.id]).await.map(drop)
    }
}
