//! A child gets no more than its parent has.

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::json;

use super::children::children_of;
use super::{apply, apply_rules, run_script, script, try_script};
use crate::egress::web::Web;
use crate::rig::{Rig, finish, until};

/// Prints the HTTP status of one call.
const CALL: &str = r#"curl -so /dev/null -w '%{http_code}\n' $OPENAI_BASE_URL/chat/completions -H content-type:application/json \
    -d '{"model": "m", "messages": [{"role": "user", "content": "hi"}]}'"#;

#[test]
fn a_child_is_refused_what_its_parent_lacks_and_has_only_what_it_asks_for() {
    let Web { rig, site, a, b, .. } = &Web::new();
    apply(rig, "Secret", "key", "stringData", json!({"token": "s3cret"}));
    let header = json!({"name": "Authorization", "secretKeyRef": {"name": "key", "key": "token"}});
    apply_rules(rig, "keyed", json!([{"host": "a.site.test", "port": site.port, "headers": [header]}]));
    apply_rules(rig, "narrow", json!([{"host": "a.site.test", "port": site.port, "methods": ["GET"]}]));
    let text = format!(
        r#"for keys in '"allow": ["{b}"]' '"gateway": {{"name": "keyed"}}' '"mounts": [{{"path": "/opt"}}]' \
            '"model": {{"name": "openai/m"}}' '"budget": {{"tokens": 11}}' '"image": "{b}/image"' '"notify": {{"url": "https://{b}"}}'
        do child c true "{{$keys}}" | cut -d: -f1; done
        try() {{ child "$1?wait" 'curl -fs https://{a}/ || printf none; echo $SECRET' "$2" > /dev/null; api children/$1/stdout; }}
        try closed; try flag '{{"allow": ["{a}"]}}'; try named '{{"gateway": {{"name": "narrow"}}}}'"#
    );
    let out = run_script(rig, "p", &format!("--allow {a} --budget tokens=10 --env SECRET=mine"), &text);
    let refused =
        ["allow", "gateway", "mounts", "model", "budget", "image", "notify"].map(|key| format!("spec.{key}\n"));
    assert_eq!(out, refused.concat() + "none\nhello\nhello");
}

#[test]
fn a_parents_approvals_and_later_edits_bind_its_running_child() {
    let Web { rig, site, a, .. } = &Web::new();
    apply_rules(
        rig,
        "it",
        json!([{"host": "a.site.test"}, {"host": "a.site.test", "methods": ["POST"], "approval": "required"}]),
    );
    let requests = format!("curl -s -d 5 https://{a}/pay; curl -sN https://{a}/endless; curl -s http://{a}/late");
    let text = format!(r#"child 'c?wait' '{requests}' '{{"allow": ["{a}"]}}' > /dev/null; api children/c/stdout"#);
    let client = rig.spawn(&script("p", "--gateway it", &text).iter().map(String::as_str).collect::<Vec<_>>());
    until(|| (rig.run(&["get", "p"]).code == 0).then_some(()));
    let child = until(|| children_of(rig, "p").pop());
    assert_eq!((rig.run(&["wait", &child]).code, site.lines().len()), (3, 0));
    rig.ax(&["approve", &child]);
    rig.until_printed(&child, "begun");
    apply_rules(rig, "it", json!([]));
    let done = finish(client);
    assert!(done.out.starts_with("hellobegun") && done.out.ends_with("may not do that"), "{done:?}");
    assert!(done.err.contains(&format!("its child waits for `ax approve task/{child} --id request-1`")), "{done:?}");
    assert_eq!(site.lines(), ["POST /pay", "GET /endless"]);
}

#[test]
fn tasks_nest_only_so_deep() {
    let mut rig = Rig::new();
    rig.configure("registry: {max_depth: 2}");
    rig.write("deeper", "api identity; child 'c?wait' '. ./deeper' | grep depth || api children/c/stdout");
    let out = run_script(&rig, "p", "--dir .", ". ./deeper");
    let lines: Vec<_> = out.lines().collect();
    assert!(
        lines.len() == 4 && lines[2].ends_with("/task/p/child/c/child/c") && lines[3].contains("depth of 2"),
        "{out}"
    );
}

fn rig_with_model() -> (Rig, ModelServer) {
    let (mut rig, model) = (Rig::new(), ModelServer::start(|_| Answer::text("ok")));
    rig.env.extend(model.env(Provider::OpenAi));
    rig.write("call", CALL);
    (rig, model)
}

#[test]
fn a_budget_is_shared_at_every_depth_and_raising_it_lets_all_go_on() {
    let (rig, model) = rig_with_model();
    rig.write("top", r#"export KEYS='{"model": {"name": "openai/m"}}'; child 'c?wait' '. ./middle' "$KEYS" > /dev/null; api children/c/stdout"#);
    rig.write(
        "middle",
        r#"child 'g?wait' '. ./bottom' '{"model": {"name": "openai/m"}}' > /dev/null; api children/g/stdout"#,
    );
    rig.write("bottom", "touch log; while [ $(grep -c 200 log) != 5 ]; do sh call >> log; done; echo finished");
    let done = try_script(&rig, "p", "--dir . --model openai/m --budget modelCalls=2", ". ./top");
    assert!(done.code == 125 && done.err.contains("2 used of modelCalls=2"), "{done:?}");
    assert_eq!((model.requests().len(), &rig.status("p")["childrenSpend"]["modelCalls"]), (2, &json!(2)));

    rig.ax(&["resume", "p", "--budget", "modelCalls=3"]);
    until(|| (model.requests().len() == 3 && rig.status("p")["reason"] == "BudgetExceeded").then_some(()));
    let mut task = rig.json(&["get", "p"]);
    task["spec"]["budget"]["modelCalls"] = 9.into();
    apply(&rig, "Task", "p", "spec", task["spec"].take());
    rig.ax(&["wait", "p"]);
    assert!(rig.ax(&["logs", "p"]).ends_with("finished") && model.requests().len() == 5);
}

#[test]
fn a_child_that_uses_up_its_own_budget_stops_alone_and_its_parent_is_told() {
    let (rig, model) = rig_with_model();
    let keys = json!({"model": {"name": "openai/m"}, "budget": {"modelCalls": 1}});
    let text =
        format!(r#"child 'c?wait' 'while :; do sh call; done' '{keys}' | field '["status"]["reason"]'; sh call"#);
    assert_eq!(run_script(&rig, "p", "--dir . --model openai/m", &text), "BudgetExceeded\n200");
    assert_eq!(model.requests().len(), 2);
}
