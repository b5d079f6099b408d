//! Runs the store suite on a real PostgreSQL, and tests what only a shared database has to do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ax_core::id::Seq;
use ax_core::summary::{Need, Summary};
use ax_core::worker::Worker;
use ax_scripted::{PostgresServer, Relay};
use futures::future::join_all;

use super::*;
use crate::FIRST_EPOCH;
use crate::suite::{append, create, creation, entry, summary, synced};

const LONG: Duration = Duration::from_secs(600);

fn member(store: &Postgres) -> Member {
    Member { id: store.id(), address: Some("nowhere:1".into()), worker: Worker::default() }
}

async fn joined(dsn: &str) -> Postgres {
    let store = Postgres::connect(dsn).await.unwrap();
    assert_eq!(store.join(&member(&store), &store.id().to_string(), LONG).await.unwrap(), None);
    store.set_fence(Box::new(|| true));
    store
}

async fn sql(dsn: &str, query: &str) -> Vec<tokio_postgres::Row> {
    Database::new(dsn).unwrap().connect().await.unwrap().0.query(query, &[]).await.unwrap()
}

crate::suite::store_suite!(async {
    let server = PostgresServer::shared();
    (joined(&server.database()).await, server)
});

#[tokio::test]
async fn servers_that_start_together_migrate_once_and_a_newer_or_foreign_schema_is_refused() {
    let server = PostgresServer::shared();
    let (dsn, foreign) = (server.database(), server.database());
    join_all((0..8).map(|_| Postgres::connect(&dsn))).await.into_iter().for_each(|store| drop(store.unwrap()));
    assert_eq!(sql(&dsn, "UPDATE ax_format SET version = 99 RETURNING 1").await.len(), 1);
    assert!(matches!(Postgres::connect(&dsn).await, Err(Error::TooNew { found: 99, .. })));
    sql(&foreign, "CREATE SCHEMA ax").await;
    sql(&foreign, "CREATE TABLE theirs ()").await;
    assert!(Postgres::connect(&foreign).await.err().unwrap().to_string().contains("another program's"));
}

#[tokio::test]
async fn a_database_of_version_1_gets_its_cases_and_the_bases_of_its_pulls_back() {
    let server = PostgresServer::shared();
    let dsn = server.database();
    let (batch, case) = (uuid::Uuid::now_v7(), uuid::Uuid::now_v7());
    let of_case = Summary { draws_on: Some(RunId(batch)), idempotency_key: "\0".into(), ..summary(Need::Nothing) };
    let rows = format!(
        "INSERT INTO runs (key, id, atespace, kind, name, family, fork_seq, last_seq, epoch, need, summary)
         VALUES (1, '{case}', 'default', 'task', 'b-0', '{batch}', 0, 2, 1, 0, '{}');
         INSERT INTO events VALUES (1, 1, 0, '{}'), (1, 2, 0, '{}')",
        serde_json::to_string(&of_case).unwrap(),
        synced(1, 1).body().unwrap(),
        synced(2, 2).body().unwrap(),
    );
    let start = "CREATE SCHEMA ax; CREATE TABLE ax_format AS SELECT 1::oid AS version;";
    let old = Database::new(&dsn).unwrap().connect().await.unwrap().0;
    old.batch_execute(&[start, MIGRATIONS[0], &rows].concat()).await.unwrap();

    let store = joined(&dsn).await;
    assert_eq!(store.list(Filter::ChildrenOf(RunId(batch)), None, 9).await.unwrap()[0].id.0, case);
    let mut kept = store.snapshots(&Atespace::default()).await.unwrap();
    kept.sort();
    assert_eq!(kept, [ObjectId([1; 32]), ObjectId([2; 32])]);
}

#[tokio::test]
async fn commits_that_arrive_together_share_a_transaction() {
    let server = PostgresServer::shared();
    let dsn = server.database();
    let (store, names) = (joined(&dsn).await, Vec::from_iter((0..200).map(|index| format!("r{index}"))));
    join_all(names.iter().map(|name| create(&store, name, 1))).await;
    assert!(sql(&dsn, "SELECT DISTINCT xmin::text FROM events").await.len() < 10);
}

#[tokio::test]
async fn a_commit_whose_answer_is_lost_is_made_once_and_acknowledged() {
    let server = PostgresServer::shared();
    let (dsn, relay) = (server.database(), Relay::to(server.address()));
    let store = joined(&dsn.replace(&server.address().to_string(), &relay.address().to_string())).await;
    let run = create(&store, "a", 1).await;
    relay.drop_next_answer();
    store.commit(vec![append(run, FIRST_EPOCH, [entry(2, 0)])]).await.unwrap();
    assert_eq!((relay.dropped(), store.read(run, Seq(0)).await.unwrap().len()), (1, 2));
}

#[tokio::test]
async fn tls_is_verified_as_far_as_the_mode_says() {
    let server = PostgresServer::shared();
    let (dsn, authority) = (server.database(), server.authority().display().to_string());
    let other = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&other, PostgresServer::other_authority()).unwrap();
    // The certificate names localhost, and not 127.0.0.1.
    let by_name = format!("{}?hostaddr=127.0.0.1&", dsn.replace("127.0.0.1", "localhost"));
    // The name in capitals leads to the same server, but ax treats it as another machine's.
    let remote = dsn.replace("127.0.0.1", "LOCALHOST");
    for (dsn, encrypted) in [
        (remote.clone(), None),
        (format!("{remote}?sslrootcert={authority}"), Some(true)),
        (format!("{remote}?sslmode=require"), Some(true)),
        (format!("{dsn}?sslmode=disable"), Some(false)),
        (format!("{dsn}?sslmode=require"), Some(true)),
        (format!("{dsn}?sslmode=verify-ca&sslrootcert={authority}"), Some(true)),
        (format!("{by_name}sslmode=verify-full&sslrootcert={authority}"), Some(true)),
        (format!("{dsn}?sslmode=verify-full&sslrootcert={authority}"), None),
        (format!("{by_name}sslmode=require&sslrootcert={}", other.path().display()), None),
    ] {
        let found = match Database::new(&dsn).unwrap().connect().await {
            Ok(_) => Some(sql(&dsn, "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()").await[0].get(0)),
            Err(error) => None.or_else(|| (!error.to_string().contains("certificate")).then(|| panic!("{error}"))),
        };
        assert_eq!(found, encrypted, "{dsn}");
    }
}

#[tokio::test]
async fn a_family_has_one_holder_whose_writes_end_with_its_lease() {
    let server = PostgresServer::shared();
    let dsn = server.database();
    let (first, second) = (joined(&dsn).await, joined(&dsn).await);
    let root = create(&first, "root", 1).await;
    let (child, write) = creation("child", None, Summary { draws_on: Some(root), ..summary(Need::Driver) });
    first.commit(vec![write]).await.unwrap();
    let early = first.claim(root).await.unwrap().epoch;
    let epoch = first.claim(root).await.unwrap().epoch;
    first.release(root, early, false);
    first.commit(vec![append(root, epoch, [entry(2, 0)])]).await.unwrap();
    assert!(matches!(second.claim(child).await, Err(Error::Held(holder)) if holder == first.id()));
    assert_eq!(second.list(Filter::Undriven, None, 9).await.unwrap(), []);

    first.renew(&member(&first), Duration::ZERO).await.unwrap();
    assert_eq!(second.members().await.unwrap(), [member(&second)]);
    assert!(matches!(first.commit(vec![append(root, epoch, [entry(3, 0)])]).await, Err(Error::LeaseEnded)));
    assert!(matches!(first.claim(root).await, Err(Error::LeaseEnded)));
    assert!(matches!(first.renew(&member(&first), LONG).await, Err(Error::LeaseEnded)));
    assert!(matches!(first.add_pack(&Atespace::default(), "late", b"", 0).await, Err(Error::LeaseEnded)));
    assert_eq!(second.list(Filter::Undriven, None, 9).await.unwrap()[0].id, child);
    assert_eq!(second.claim(root).await.unwrap().last_seq, Seq(2));
}

#[tokio::test]
async fn a_server_past_its_own_deadline_sends_nothing() {
    let server = PostgresServer::shared();
    let (store, holds) = (Postgres::connect(&server.database()).await.unwrap(), Arc::new(AtomicBool::new(true)));
    store.join(&member(&store), "own", LONG).await.unwrap();
    let seen = holds.clone();
    store.set_fence(Box::new(move || seen.load(Ordering::SeqCst)));
    let run = create(&store, "a", 1).await;
    holds.store(false, Ordering::SeqCst);
    assert!(matches!(store.commit(vec![append(run, FIRST_EPOCH, [entry(2, 0)])]).await, Err(Error::LeaseEnded)));
}
