//! The test rig: a sandbox with its gateway, a site to reach, and a fake run that records what it is told.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use ax_core::egress::{Decision, Policy, Rule, Target, Verdict};
use ax_core::manifest::{Header, HostRule};
use ax_gateway::{EgressHooks, Gateway, HostNetwork, Listeners, ReviewDecision, ReviewRequest, Settings, variables};
use ax_sandbox::{Command, Egress, HOME, Launcher, PROXY, Process, Sandbox, Spec, Stdio};
use ax_scripted::{Nameserver, Site};
use hyper_util::client::proxy::matcher::Matcher;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;

pub(crate) const SECRET: &str = "s3cret-token";

#[derive(Default)]
pub(crate) struct Run(Mutex<Script>);

#[derive(Default)]
pub(crate) struct Script {
    pub(crate) decisions: Vec<Decision>,
    pub(crate) reviews: Vec<ReviewRequest>,
    /// The decisions for the coming reviews. A review waits while this is empty.
    pub(crate) rulings: VecDeque<ReviewDecision>,
    pub(crate) reviews_all: bool,
    pub(crate) log_is_broken: bool,
    pub(crate) refuses_opaque: bool,
}

#[async_trait]
impl EgressHooks for Run {
    async fn record(&self, decision: Decision) -> Result<(), String> {
        let mut script = self.0.lock().unwrap();
        script.decisions.push(decision);
        if script.log_is_broken { Err("the log is broken".into()) } else { Ok(()) }
    }

    async fn credential(&self, _: &Header) -> Result<String, String> {
        Ok(format!("{SECRET}\n"))
    }

    fn reviews_all(&self) -> bool {
        self.0.lock().unwrap().reviews_all
    }

    async fn review(&self, request: &ReviewRequest) -> ReviewDecision {
        self.0.lock().unwrap().reviews.push(request.clone());
        until(|| self.0.lock().unwrap().rulings.pop_front()).await
    }

    async fn admit_opaque(&self, target: &Target) -> Result<(), String> {
        if self.0.lock().unwrap().refuses_opaque { Err(format!("not {target} again")) } else { Ok(()) }
    }
}

pub(crate) struct Rig {
    pub(crate) site: Site,
    pub(crate) nameserver: Nameserver,
    pub(crate) gateway: Gateway,
    policy: watch::Sender<Arc<Policy>>,
    run: Arc<Run>,
    sandbox: Sandbox,
    _held: (Launcher, TempDir),
}

impl Rig {
    pub(crate) async fn new(rules: Value) -> Self {
        Self::with(rules, |_| {}).await
    }

    pub(crate) async fn with(rules: Value, change: impl FnOnce(&mut Settings)) -> Self {
        let (site, nameserver) = (Site::start(), Nameserver::start());
        let mut settings = Settings {
            nameserver: Some(nameserver.address),
            opened: Vec::new(),
            server_ports: Vec::new(),
            roots: vec![site.root.clone()],
            proxies: Matcher::builder().build(),
        };
        change(&mut settings);
        let outside = Arc::new(HostNetwork::new(settings).unwrap());
        let (launcher, dir) = (Launcher::new(), tempfile::tempdir().unwrap());
        let files = vec![(ax_gateway::BUNDLE_PATH.into(), outside.bundle().into())];
        let spec = Spec { dir: dir.path().into(), network: true, files, ..Spec::default() };
        let mut sandbox = launcher.start(spec).await.unwrap();
        let Egress { proxy, dns, redirected } = sandbox.take_egress().unwrap();
        let (policy, run) = (watch::Sender::new(Arc::default()), Arc::<Run>::default());
        let listeners = Listeners { proxy, dns, redirected };
        let gateway = Gateway::start(outside, listeners, policy.subscribe(), run.clone()).unwrap();
        let rig = Self { site, nameserver, gateway, policy, run, sandbox, _held: (launcher, dir) };
        rig.allow(rules);
        rig
    }

    pub(crate) fn allow(&self, rules: Value) {
        let rules: Vec<HostRule> = serde_json::from_value(rules).unwrap();
        let rules = rules.iter().map(|rule| Rule::try_from(rule).unwrap()).collect();
        self.policy.send_replace(Arc::new(Policy { rules, owner: true, ..Policy::default() }));
    }

    pub(crate) fn script(&self) -> MutexGuard<'_, Script> {
        self.run.0.lock().unwrap()
    }

    pub(crate) fn decided(&self, verdict: Verdict) -> Vec<Decision> {
        self.script().decisions.iter().filter(|decision| decision.verdict == verdict).cloned().collect()
    }

    /// Starts a command in the sandbox. `$A` and `$B` hold two names of the site, each with its port.
    pub(crate) async fn spawn(&self, argv: &[&str]) -> Process {
        let mut env = variables(PROXY, "sandbox");
        env.extend(
            ["A", "B"].map(|name| (name.into(), format!("{}.site.test:{}", name.to_lowercase(), self.site.port))),
        );
        env.push(("PORT".into(), self.site.port.to_string()));
        let (argv, stdio) = (argv.iter().map(ToString::to_string), Stdio::Pipes { stdin: false, merge_stderr: true });
        self.sandbox
            .spawn(Command { argv: argv.collect(), env, cwd: HOME.into(), user: String::new(), stdio })
            .await
            .unwrap()
    }

    pub(crate) async fn sh(&self, script: &str) -> String {
        output(self.spawn(&["sh", "-c", script]).await).await
    }

    pub(crate) async fn python(&self, program: &str) -> String {
        output(self.spawn(&["python3", "-c", &format!("import os, socket, ssl\n{program}")]).await).await
    }
}

pub(crate) async fn output(mut process: Process) -> String {
    let mut text = String::new();
    process.stdout.read_to_string(&mut text).await.unwrap();
    text.trim_end().into()
}

pub(crate) async fn until<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    loop {
        match probe() {
            Some(found) => return found,
            None => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
}

#[track_caller]
pub(crate) fn has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in {text:?}");
}
