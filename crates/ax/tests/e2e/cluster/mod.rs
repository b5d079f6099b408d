//! Servers that share PostgreSQL and an S3-compatible store.

mod batches;
mod budgets;
mod builds;
mod checker;
mod drain;
mod faults;
mod keys;
mod live_files;
mod network;
mod postgres;
mod sandboxes;
mod schedules;
mod servers;
mod storage;
mod unfit;

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::ops::Deref;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ax_scripted::{PostgresServer, Relay, S3Server};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::rig::{Rig, signal, until};

const KEY: &str = "0123456789abcdef0123456789abcdef";

/// An empty database and a prefix in a bucket.
struct Stores {
    postgres: Arc<PostgresServer>,
    s3: Arc<S3Server>,
    dsn: String,
    prefix: String,
    /// The ways by which servers reach the two.
    to_postgres: Relay,
    to_bucket: Relay,
}

impl Stores {
    fn new() -> Self {
        Self::at(Ipv4Addr::LOCALHOST.into())
    }

    fn at(address: IpAddr) -> Self {
        let s3 = std::thread::spawn(S3Server::shared);
        let (postgres, s3) = (PostgresServer::shared(), s3.join().unwrap());
        let (to_postgres, to_bucket) = (Relay::from(address, postgres.address()), Relay::from(address, s3.address()));
        Self {
            dsn: postgres.database(),
            prefix: uuid::Uuid::new_v4().to_string(),
            postgres,
            s3,
            to_postgres,
            to_bucket,
        }
    }

    /// Of a server that the database knows as `name`. JSON is YAML too.
    fn config(&self, name: &str) -> Value {
        let dsn = self.dsn.replace(&self.postgres.address().to_string(), &self.to_postgres.address().to_string());
        let endpoint = format!("http://{}", self.to_bucket.address());
        json!({
            "eventlog": {"postgres": {"dsn": format!("{dsn}?sslmode=require&application_name={name}")}},
            "snapshots": {"s3": {"bucket": S3Server::BUCKET, "prefix": self.prefix, "endpoint": endpoint}},
            "cluster": {"key_file": "key", "address": "127.0.0.1:0"},
        })
    }

    fn node(&self, name: &str, role: &str) -> Node {
        let mut config = self.config(name);
        config["cluster"]["role"] = role.into();
        Node::new(name, &config)
    }

    fn query(&self, sql: &str) -> String {
        self.postgres.query(&self.dsn, sql)
    }

    /// The name of the server that holds a run, or nothing.
    fn holder(&self, run: &str) -> String {
        self.query(&format!(
            "SELECT body::jsonb->'worker'->>'name' FROM ax.servers JOIN ax.leases ON server = servers.id
             JOIN ax.runs ON run = runs.id WHERE name = '{run}'"
        ))
    }

    /// The sizes of the objects in the bucket.
    fn objects(&self) -> Vec<u64> {
        self.s3.sizes(&self.prefix)
    }
}

/// A server. As a [`Rig`] it is a client on that server's socket.
struct Node {
    name: String,
    client: Rig,
    own: Rig,
    process: Option<Child>,
    /// The process whose network it runs in.
    network: Option<u32>,
    /// A command that runs it.
    wrapper: Vec<String>,
}

impl Deref for Node {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.client
    }
}

impl Node {
    fn new(name: &str, config: &Value) -> Self {
        let (mut own, mut client) = (Rig::on_sqlite(), Rig::on_sqlite());
        own.configure(&config.to_string());
        own.env.extend(S3Server::ENV.map(|(name, value)| (name, value.into())));
        fs::write(own.folder.path().join("key"), KEY).unwrap();
        // This makes the server's folder, and starts nothing.
        own.run(&["daemon", "status"]);
        let folder = fs::read_dir(own.home().join("configs")).unwrap().next().unwrap().unwrap().path();
        client.env.push(("AX_SERVER", format!("unix:{}", folder.join("ax.sock").display())));
        Self { name: name.into(), client, own, process: None, network: None, wrapper: Vec::new() }
    }

    fn launch(&mut self) {
        let serve = self.own.command(&["serve", "--addr", "127.0.0.1:0"]);
        let mut command = Command::new(if self.network.is_some() { "nsenter" } else { "env" });
        command.args(self.network.map(|pid| format!("--net=/proc/{pid}/ns/net")));
        command.args(&self.wrapper);
        command.arg(serve.get_program()).args(serve.get_args()).env_clear().envs(self.own.env.clone());
        if fs::read_to_string(self.own.folder.path().join("ax.yaml")).unwrap().contains("key_file") {
            command.args(["--name", &self.name]);
        }
        let messages = File::options().create(true).append(true).open(self.own.work().join("messages")).unwrap();
        self.process = Some(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(messages).spawn().unwrap());
    }

    fn until_up(&mut self) {
        until(|| {
            assert_eq!(self.process.as_mut().unwrap().try_wait().unwrap(), None, "{} has ended", self.name);
            (self.run(&["daemon", "status"]).code == 0).then_some(())
        });
    }

    fn started(mut self) -> Self {
        self.launch();
        self.until_up();
        self
    }

    /// What a server says that does not start.
    fn refusal(mut self) -> String {
        self.launch();
        assert_eq!(self.end(), Some(1));
        self.messages()
    }

    fn messages(&self) -> String {
        fs::read_to_string(self.own.work().join("messages")).unwrap_or_default()
    }

    fn address(&self) -> String {
        self.json(&["daemon", "status"])["address"].as_str().unwrap().into()
    }

    fn signal(&self, which: Signal) {
        signal(self.process.as_ref().unwrap().id(), which);
    }

    /// Waits for its exit code.
    fn end(&mut self) -> Option<i32> {
        let status = until(|| self.process.as_mut().unwrap().try_wait().unwrap());
        self.process = None;
        status.code()
    }

    fn workers(&self) -> Vec<Value> {
        serde_json::from_value(self.json(&["get", "workers"])["items"].take()).unwrap()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.name, self.messages());
        }
        let (Some(mut process), start) = (self.process.take(), Instant::now()) else { return };
        // A second signal cuts the drain short.
        while process.try_wait().unwrap().is_none() {
            signal(process.id(), if start.elapsed() < Duration::from_secs(10) { Signal::TERM } else { Signal::KILL });
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

/// Starts them together, on a database that may have no schema yet.
fn start<const N: usize>(mut nodes: [Node; N]) -> [Node; N] {
    nodes.iter_mut().for_each(Node::launch);
    nodes.iter_mut().for_each(Node::until_up);
    nodes
}
