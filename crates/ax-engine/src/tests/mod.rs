//! The engine with a real store and real snapshots, fake sandboxes, and a paused clock. Minutes pass in milliseconds.

mod admission;
mod collection;
mod drivers;
mod fake_backend;
mod faulty_store;
mod sandboxes;

use std::sync::Arc;
use std::time::Duration;

use ax_config::Config;
use ax_config::home::Home;
use ax_core::event::Creation;
use ax_core::id::Seq;
use ax_core::resource::{Kind, Name};
use ax_core::summary::Status;
use ax_store::Record;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::fake_backend::FakeBackend;
use self::faulty_store::FaultyStore;
use crate::caller::Caller;
use crate::capacity::Capacity;
use crate::hosts::MetadataSocket;
use crate::node::Node;
use crate::placement::Alone;
use crate::requests::{NewRun, NewTask};
use crate::run::Follower;
use crate::settings::Settings;
use crate::steps::{Open, StepCommand, StepStream};
use crate::{Engine, Foundation};

/// On the paused clock, a test that waits for ever reaches this at once.
const PATIENCE: Duration = Duration::from_secs(1800);

struct Rig {
    engine: Engine,
    backend: FakeBackend,
    store: Arc<FaultyStore>,
    started: Instant,
    _sockets: mpsc::UnboundedReceiver<MetadataSocket>,
    _folder: tempfile::TempDir,
}

impl Rig {
    async fn new(yaml: &str) -> Self {
        let temporary = tempfile::tempdir().unwrap();
        let (folder, path) = (temporary.path().to_owned(), temporary.path().join("ax.yaml"));
        std::fs::write(&path, yaml).unwrap();
        let config = Config::load(&path).unwrap();
        let home = Home { root: folder.clone(), folder: folder.clone(), config: Some(path), confirmed: true };
        let (backend, store) = (FakeBackend::default(), Arc::new(FaultyStore::new()));
        let foundation = Foundation {
            capacity: Arc::new(Capacity::new(&config)),
            settings: Arc::new(Settings::new(home, config, false, None)),
            node: Arc::new(Node::new("test".into(), Default::default())),
            placement: Arc::new(Alone),
            store: store.clone(),
            bucket: None,
            scratch: folder.join("scratch"),
            images: ax_image::Images::open(&folder.join("images")).unwrap(),
            backend: backend.clone(),
            folder,
        };
        let (engine, _sockets) = Engine::start(foundation).unwrap();
        engine.recover().await.unwrap();
        Self { engine, backend, store, started: Instant::now(), _sockets, _folder: temporary }
    }

    fn seconds(&self) -> u64 {
        self.started.elapsed().as_secs()
    }

    async fn task(&self, name: &str, spec: Value) -> Record {
        self.job(Kind::Task, name, spec).await
    }

    async fn job(&self, kind: Kind, name: &str, spec: Value) -> Record {
        let creation = Creation::new(kind, Default::default(), parse(&spec));
        let (requests, name) = (&self.engine.requests, named(kind, name));
        let task = NewTask { name, creation, credentials: requests.own_keys(), recorded: None };
        requests.create_task(Caller::Owner, task).await.unwrap()
    }

    /// Opens a turn whose agent is the test.
    async fn conversation(&self, name: &str, spec: Value) -> (Record, StepStream) {
        let new = NewRun { tags: Default::default(), spec: parse(&spec), snapshot: None, folder: String::new() };
        let name = named(Kind::Conversation, name);
        let open = Open { name: name.clone(), idempotency_key: String::new(), new, turn: 0, attempt: 0 };
        let stream = self.engine.steps.open_for_client(Caller::Owner, open).await.unwrap();
        (self.engine.requests.get(Caller::Owner, &name).await.unwrap(), stream)
    }

    async fn until(&self, run: &Record, holds: impl Fn(&Status) -> bool) -> Status {
        let follower = Follower::new(&self.engine.runs, run.id, Seq(0)).await.unwrap();
        let reached = tokio::time::timeout(PATIENCE, follower.until(|now| holds(&now.summary.status))).await;
        reached.expect("the run never got there").unwrap().summary.status.clone()
    }

    async fn until_ended(&self, run: &Record) -> Status {
        self.until(run, |status| status.phase.is_ended()).await
    }
}

fn named(kind: Kind, name: &str) -> Name {
    Name { atespace: Default::default(), kind, name: name.into() }
}

fn parse(spec: &Value) -> ax_core::spec::TaskSpec {
    ax_config::manifest::task_spec(&spec.to_string()).unwrap()
}

/// A durable step that sleeps in the conversation's sandbox.
fn sleeping(seconds: u64) -> StepCommand {
    let argv = vec!["sleep".into(), seconds.to_string()];
    StepCommand { name: "sleep".into(), argv, stdin: Vec::new(), timeout: None, idempotent: true }
}
