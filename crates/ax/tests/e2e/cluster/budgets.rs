//! Runs that share a budget are held by one server.

use ax_scripted::{ModelServer, Provider};
use serde_json::json;

use super::Stores;
use crate::models::{agent, echo, words};
use crate::rig::until;

#[test]
fn forks_share_a_budget_across_servers() {
    let (stores, model) = (Stores::new(), ModelServer::start(echo));
    let [api, first, second] = [("api", "api"), ("first", "both"), ("second", "both")].map(|(name, role)| {
        let mut node = stores.node(name, role);
        node.own.env.extend(model.env(Provider::OpenAi));
        node.started()
    });
    let code = "for n in range(int(os.environ.get('CALLS', 1))): ask('hi')\nprint('ready')\nthreading.Event().wait()";
    first.ax(&words(&agent("a", "-d --model openai/m --budget modelCalls=12", code)));
    first.until_printed("a", "ready");
    let stopped = |name: &str| until(|| (api.status(name)["reason"] == "BudgetExceeded").then_some(()));
    for (node, name) in [(&api, "f"), (&first, "g"), (&second, "h")] {
        node.ax(&["fork", "a", "--name", name, "--env", "CALLS=20"]);
    }
    ["f", "g", "h"].into_iter().for_each(stopped);
    assert_eq!(model.requests().len(), 12);

    second.ax(&["delete", "a"]);
    api.ax(&["resume", "f", "--budget", "modelCalls=20"]);
    until(|| (model.requests().len() >= 20).then_some(()));
    ["f", "g", "h"].into_iter().for_each(stopped);
    assert_eq!((model.requests().len(), &api.status("h")["sharesBudgetWith"]["name"]), (20, &json!("task/f")));
}
