//! A batch on several workers.

use std::collections::BTreeSet;

use ax_scripted::registry::{Registry, TestImage};
use ax_scripted::{Answer, Hold, ModelServer, Provider};
use rustix::process::Signal;
use serde_json::json;

use super::{Node, Stores, start};
use crate::batches::{column, run};
use crate::models::{agent, echo, words};
use crate::rig::until;

fn workers<const N: usize>(stores: &Stores, names: [&str; N], model: Option<&ModelServer>) -> [Node; N] {
    let nodes = start(names.map(|name| {
        let mut config = stores.config(name);
        config["cluster"]["lease"] = "4s".into();
        let mut node = Node::new(name, &config);
        node.own.env.extend(model.iter().flat_map(|model| model.env(Provider::OpenAi)));
        node
    }));
    until(|| {
        nodes.iter().all(|node| node.messages().contains("reach this one") && node.workers().len() == N).then_some(())
    });
    nodes
}

#[test]
fn when_a_worker_is_killed_the_budget_holds_and_every_attempt_has_exactly_one_score() {
    let (stores, hold) = (Stores::new(), Hold::default());
    let (held, mut calls) = (hold.clone(), 0);
    let model = ModelServer::start(move |seen| {
        calls += 1;
        if (5..=8).contains(&calls) { Answer::hold(&held).then(echo(seen)) } else { echo(seen) }
    });
    let [first, second] = workers(&stores, ["first", "second"], Some(&model));
    first.write("cases.csv", "n\n0\n1\n0\n1\n0\n1\n");
    first.write("tests/run", "test -e answer && exit $N");
    let flags = "-d --each cases.csv --attempts 2 --parallel 4 --env N={{n}} --model openai/m --budget modelCalls=10 \
                 --verify-copy tests:/tests --verify .${IFS}/tests/run";
    first.ax(&words(&agent("b", flags, "assert ask('hi') == 're hi'; open('answer', 'w')")));

    // Both workers have calls under way when the one that drives the batch dies.
    until(|| (model.requests().len() == 8).then_some(()));
    let tasks = first.json(&["get", "tasks", "-l", "batch=b"])["items"].take();
    let running = tasks.as_array().unwrap().iter().filter(|task| task["status"]["phase"] == "Running");
    let busy = BTreeSet::from_iter(running.map(|task| stores.holder(task["metadata"]["name"].as_str().unwrap())));
    assert_eq!(busy, ["first", "second"].map(String::from).into());
    let (mut dead, alive) = if stores.holder("b") == "first" { (first, second) } else { (second, first) };
    dead.signal(Signal::KILL);
    dead.end();
    hold.release();

    until(|| (alive.status("b")["reason"] == "BudgetExceeded").then_some(()));
    assert_eq!((model.requests().len(), &alive.status("b")["childrenSpend"]["modelCalls"]), (10, &json!(10)));
    let dead = dead.started();
    dead.ax(&["resume", "b", "--budget", "modelCalls=100"]);
    alive.ax(&["wait", "b"]);
    assert_eq!(column(&dead, "b", "score"), json!([1.0, 1.0, 0.0, 0.0].repeat(3)));
    assert_eq!(alive.status("b")["childrenSpend"]["modelCalls"], model.requests().len());
    assert_eq!(alive.events("b", "attempt_ended").len(), 12);
    assert_eq!(stores.query(r#"SELECT count(*) FROM ax.events WHERE body LIKE '{"type":"scored"%'"#), "12");

    // A fork of an attempt is made wherever the batch is.
    dead.ax(&["fork", "b-0", "--name", "f"]);
    alive.ax(&["wait", "f"]);
    assert_eq!(alive.status("b")["childrenSpend"]["modelCalls"], model.requests().len());
}

#[test]
fn an_attempt_goes_to_the_worker_that_has_its_image_and_has_its_clients_key_on_any() {
    let (stores, registry) = (Stores::new(), Registry::start());
    let image = registry.push("task:1", &TestImage::busybox());
    let [warm] = workers(&stores, ["warm"], None);
    warm.ax(&["run", "--image", &image, "--", "true"]);
    let (mut cold, pulled) = (stores.node("cold", "both").started(), registry.blob_requests());
    cold.write("cases", "a\nb\nc\n");
    let done = run(&cold, &format!("--each cases --parallel 1 --image {image}"), "true", "true");
    assert_eq!((done.code, registry.blob_requests()), (0, pulled), "{done:?}");

    let model = ModelServer::start(echo);
    cold.own.env.extend(model.env(Provider::OpenAi));
    cold.own.write("cases", "a\nb\n");
    cold.own.ax(&words(&agent("c", "--each cases --model openai/m", "assert ask('hi') == 're hi'")));
    let [one, other] = ["c-0", "c-1"].map(|task| warm.events(task, "created")[0]["attempt"]["worker"].clone());
    assert!(one != other && ["c-0", "c-1"].iter().all(|task| warm.events(task, "waiting").is_empty()));
}
