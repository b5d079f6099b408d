//! The switch that puts tests on PostgreSQL and S3. `scripts/on-postgres COMMAND` starts both servers and names them in
//! a variable, and each test then makes a database of its own there.

use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};

use crate::{PostgresServer, S3Server};

/// The environment variable that holds the stores' sections of an ax.yaml, as JSON.
pub const VARIABLE: &str = "AX_TEST_STORES";

/// Returns the environment variables that point tests at these two servers.
pub fn variables(postgres: &PostgresServer, s3: &S3Server) -> Vec<(&'static str, String)> {
    let sections = json!({
        "eventlog": {"postgres": {"dsn": postgres.database()}},
        "snapshots": {"s3": {"bucket": S3Server::BUCKET, "endpoint": format!("http://{}", s3.address())}},
    });
    let keys = S3Server::ENV.map(|(name, value)| (name, value.into()));
    [(VARIABLE, sections.to_string())].into_iter().chain(keys).collect()
}

/// An empty database, which has a folder of its own in the bucket.
pub struct Database {
    /// The sections of an ax.yaml that select this database and the bucket.
    pub sections: Value,
    name: String,
    /// The DSN of the database from which this one is made and dropped.
    admin: String,
}

impl Database {
    /// Creates a database, or returns `None` unless the tests run under `scripts/on-postgres`.
    pub fn create() -> Option<Self> {
        let mut sections: Value = serde_json::from_str(&std::env::var(VARIABLE).ok()?).expect("JSON");
        let dsn = &mut sections["eventlog"]["postgres"]["dsn"];
        let admin = dsn.as_str().expect("a DSN").to_owned();
        let name = format!("t{}", SystemTime::now().duration_since(UNIX_EPOCH).expect("a clock").as_nanos());
        psql(&admin, &format!("CREATE DATABASE {name}"));
        *dsn = format!("{}/{name}", admin.rsplit_once('/').expect("a URL").0).into();
        Some(Self { sections, name, admin })
    }

    /// Runs a query, and returns its rows, one on each line.
    pub fn query(&self, sql: &str) -> String {
        psql(self.sections["eventlog"]["postgres"]["dsn"].as_str().expect("a DSN"), sql)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            psql(&self.admin, &format!("DROP DATABASE {} WITH (FORCE)", self.name));
        }
    }
}

fn psql(dsn: &str, sql: &str) -> String {
    let done = Command::new("psql").args(["--no-psqlrc", "-qtAc", sql, dsn]).output().expect("psql");
    assert!(done.status.success(), "{sql}: {}", String::from_utf8_lossy(&done.stderr));
    String::from_utf8_lossy(&done.stdout).trim_end().into()
}
