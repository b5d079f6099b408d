//! Nothing escapes its budget: forks of every kind, imports, retries and calls that were cut off.

use ax_scripted::{Answer, Hold, ModelServer};
use serde_json::{Value, json};

use super::{agent, apply, apply_priced, echo, rig_for, words};
use crate::rig::{Rig, until};

/// Makes as many calls as `CALLS` says, and one without it.
const CALLER: &str = "for n in range(int(os.environ.get('CALLS', 1))): ask('hi')";

fn start(rig: &Rig, name: &str, flags: &str) {
    rig.ax(&words(&agent(name, &format!("--model openai/m {flags}"), CALLER)));
}

fn fork(rig: &Rig, source: &str, name: &str, calls: u32, more: &[&str]) -> Value {
    rig.ax(&[&["fork", source, "--name", name, "--env", &format!("CALLS={calls}")], more].concat());
    settled(rig, name)
}

fn settled(rig: &Rig, run: &str) -> Value {
    let is_settled =
        |status: &Value| ["Completed", "Failed", "Suspended"].iter().any(|phase| status["phase"] == *phase);
    until(|| Some(rig.status(run)).filter(is_settled))
}

fn tokens(spend: &Value) -> u64 {
    spend["promptTokens"].as_u64().unwrap() + spend["completionTokens"].as_u64().unwrap()
}

#[test]
fn a_fork_of_a_case_draws_on_its_batchs_budget_and_goes_on_when_that_is_raised() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    rig.write("cases", "one\n");
    start(&rig, "b", "--each cases --budget modelCalls=3");
    let status = fork(&rig, "b-0", "f", 5, &[]);
    assert_eq!((&status["reason"], model.requests().len()), (&json!("BudgetExceeded"), 3));
    assert_eq!(status["sharesBudgetWith"]["name"], "task/b");
    assert!(status["message"].as_str().unwrap().contains("`ax resume task/b --budget"), "{status}");
    rig.ax(&["resume", "b", "--budget", "modelCalls=8"]);
    rig.ax(&["wait", "f"]);
    assert_eq!((&rig.status("b")["phase"], model.requests().len()), (&json!("Completed"), 8));
    // It is no case of the batch.
    rig.ax(&["delete", "b"]);
    assert_eq!(fork(&rig, "f", "g", 1, &[])["reason"], "BudgetExceeded");
}

#[test]
fn forks_and_their_forks_share_one_budget_from_whichever_step_they_start() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    start(&rig, "a", "--budget modelCalls=6");
    assert_eq!(fork(&rig, "a", "f", 1, &["--at", "2"])["phase"], "Completed");
    rig.ax(&["fork", "f", "--name", "g", "--count", "4", "--env", "CALLS=20"]);
    for name in ["g-1", "g-2", "g-3", "g-4"] {
        assert_eq!(settled(&rig, name)["reason"], "BudgetExceeded");
    }
    assert_eq!((model.requests().len(), &rig.status("a")["childrenSpend"]["modelCalls"]), (6, &json!(5)));
}

#[test]
fn a_budget_outlives_the_deletion_of_each_run_that_holds_it() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    start(&rig, "a", "--budget modelCalls=7");
    for name in ["f", "g", "h"] {
        fork(&rig, "a", name, 1, &[]);
    }
    rig.ax(&["delete", "a"]);
    assert_eq!(rig.json(&["get", "f"])["spec"]["budget"], json!({"modelCalls": 7}));
    assert_eq!(fork(&rig, "h", "i", 1, &[])["phase"], "Completed");
    rig.crash();
    rig.ax(&["delete", "f"]);
    let status = fork(&rig, "h", "j", 20, &[]);
    assert_eq!((&status["sharesBudgetWith"]["name"], model.requests().len()), (&json!("task/g"), 7));
}

#[test]
fn a_call_under_way_is_charged_to_the_heir_of_a_deleted_budget() {
    let hold = Hold::new();
    let model =
        ModelServer::script(vec![Answer::text("a"), Answer::text("f"), Answer::hold(&hold).then(Answer::text("g"))]);
    let rig = rig_for(&model);
    start(&rig, "a", "--budget tokens=1000000");
    fork(&rig, "a", "f", 1, &[]);
    rig.ax(&["fork", "a", "--name", "g"]);
    hold.wait_until_reached();
    rig.ax(&["delete", "a"]);
    hold.release();
    rig.ax(&["wait", "g"]);
    assert_eq!(tokens(&rig.status("f")["childrenSpend"]), 30);
}

#[test]
fn a_fork_is_given_its_own_budget_by_a_flag_a_resume_or_a_manifest() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    start(&rig, "a", "--budget modelCalls=1,tokens=5000");
    let own = fork(&rig, "a", "own", 20, &["--budget", "modelCalls=2"]);
    assert_eq!((&own["modelCalls"], &own["sharesBudgetWith"]), (&json!(2), &Value::Null));
    assert_eq!(fork(&rig, "a", "timed", 1, &["--budget", "timeout=1h"])["reason"], "BudgetExceeded");

    fork(&rig, "a", "resumed", 2, &[]);
    rig.ax(&["resume", "resumed", "--budget", "modelCalls=2"]);
    rig.ax(&["wait", "resumed"]);
    for name in ["own", "resumed"] {
        assert_eq!(rig.json(&["get", name])["spec"]["budget"], json!({"modelCalls": 2, "tokens": 5000}));
    }

    fork(&rig, "a", "applied", 1, &[]);
    let mut spec = rig.json(&["get", "applied"])["spec"].take();
    spec["budget"] = json!({"modelCalls": 1});
    apply(&rig, "Task", "applied", spec);
    rig.ax(&["wait", "applied"]);
    assert_eq!((model.requests().len(), &rig.status("a")["childrenSpend"]), (6, &Value::Null));
}

#[test]
fn a_fork_that_uses_up_the_budget_does_not_stop_a_source_that_needs_no_more() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    let code = format!("{CALLER}\nprint('ready')\nthreading.Event().wait()");
    rig.ax(&words(&agent("a", "-d --model openai/m --budget modelCalls=2", &code)));
    rig.until_printed("a", "ready");
    assert_eq!(fork(&rig, "a", "f", 5, &[])["reason"], "BudgetExceeded");
    assert_eq!((&rig.status("a")["phase"], rig.events("a", "budget_exhausted").len()), (&json!("Running"), 0));
}

#[test]
fn a_fork_of_a_child_draws_on_every_budget_above_it_even_once_those_runs_are_deleted() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    let child =
        json!({"command": &agent("", "", CALLER)[4..], "model": {"name": "openai/m"}, "budget": {"modelCalls": 4}});
    let script = "curl -fsS \"$AX_METADATA_URL/v1/children/$0?wait\" -d \"$1\"; curl -fsS \"$AX_METADATA_URL/v1/children/d?wait\" -d \"$1\"";
    let flags =
        ["run", "--name", "p", "--model", "openai/m", "--budget", "modelCalls=4", "--", "sh", "-c", script, "c"];
    rig.ax(&[&flags[..], &[child.to_string().as_str()]].concat());
    let child = rig.events("p", "child_created")[0]["task"].as_str().unwrap().to_owned();
    assert_eq!(fork(&rig, &child, "f", 1, &[])["phase"], "Completed");
    rig.ax(&["delete", "p"]);
    // The child had room for two more calls, and its parent for one.
    assert_eq!((&fork(&rig, "f", "g", 20, &[])["reason"], model.requests().len()), (&json!("BudgetExceeded"), 4));
}

#[test]
fn a_fork_of_a_conversation_draws_on_its_budget() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    apply_priced(&rig, false);
    rig.ax(&["exec", "--conversation", "c", "--model", "priced", "--budget", "costUSD=0.04", "--input", "one"]);
    assert!(rig.refused(&["fork", "conversation/c", "--model", "openai/m"]).contains("has no prices"));
    rig.ax(&["exec", "--conversation", "f", "--from", "c", "--input", "two"]);
    let err = rig.refused(&["exec", "--conversation", "g", "--from", "f", "--input", "three"]);
    assert!(err.contains("BudgetExceeded") && model.requests().len() == 2, "{err}");
    rig.ax(&["resume", "conversation/c", "--budget", "costUSD=0.06"]);
    rig.ax(&["wait", "conversation/g"]);
    assert!(rig.refused(&["exec", "--conversation", "c", "--input", "four"]).contains("BudgetExceeded"));
    assert_eq!(model.requests().len(), 3);
}

#[test]
fn an_import_brings_what_was_left_of_the_budget_and_draws_on_no_other_run() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    start(&rig, "a", "--budget modelCalls=4");
    fork(&rig, "a", "f", 1, &[]);
    rig.write("export", rig.ax(&["export", "task/f"]) + "\n");
    rig.ax(&["import", "export", "--name", "copy"]);
    assert_eq!(fork(&rig, "copy", "g", 20, &[])["modelCalls"], 2);
    assert_eq!(rig.status("a")["childrenSpend"]["modelCalls"], 1);
}

#[test]
fn retries_draw_on_one_budget() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    let command = &agent("", "", "ask('hi'); ask('hi'); sys.exit(1)")[4..];
    let (retry, budget) = (json!({"maxRetries": 5, "initialBackoff": "10ms"}), json!({"modelCalls": 3}));
    apply(
        &rig,
        "Task",
        "a",
        json!({"command": command, "model": {"name": "openai/m"}, "retry": retry, "budget": budget}),
    );
    let status = settled(&rig, "a");
    assert_eq!(
        (&status["reason"], &status["attempts"], model.requests().len()),
        (&json!("BudgetExceeded"), &json!(2), 3)
    );
}

#[test]
fn a_tasks_call_that_a_crash_cut_off_is_charged_to_every_budget() {
    let hold = Hold::new();
    let model = ModelServer::script(vec![Answer::hold(&hold)]);
    let rig = rig_for(&model);
    rig.write("cases", "one\n");
    rig.ax(&words(&agent("b", "-d --each cases --model openai/m --budget tokens=900", "ask('x' * 3000)")));
    hold.wait_until_reached();
    rig.crash();
    let status = settled(&rig, "b-0");
    assert_eq!((&status["reason"], model.requests().len()), (&json!("BudgetExceeded"), 1));
    assert!((1000..1100).contains(&tokens(&status["usage"])), "{status}");
    assert_eq!(tokens(&rig.status("b")["childrenSpend"]), tokens(&status["usage"]));
}

#[test]
fn a_planners_call_is_charged_when_it_is_cancelled_breaks_off_or_is_lost_in_a_crash() {
    let (holds, said) = ([Hold::new(), Hold::new()], || Answer::text("x".repeat(300)));
    let model = ModelServer::script(vec![
        said().then(Answer::hold(&holds[0])),
        Answer::error(503, "busy"),
        said().then(Answer::cut()),
        Answer::hold(&holds[1]),
        Answer::text("done"),
    ]);
    let rig = rig_for(&model);
    apply_priced(&rig, false);
    let turn = ["exec", "--conversation", "c", "--model", "priced", "--input", "go"];
    let mut client = rig.spawn(&turn);
    std::io::Read::read_exact(client.stdout.as_mut().unwrap(), &mut [0; 300]).unwrap();
    rig.ax(&["cancel", "conversation/c"]);
    crate::rig::finish(client);
    until(|| (!holds[0].is_holding()).then_some(()));
    let status = rig.status("conversation/c");
    assert!(status["usage"]["completionTokens"] == 100 && status["costUSD"].as_f64() > Some(0.2), "{status}");

    let client = rig.spawn(&turn);
    holds[1].wait_until_reached();
    rig.crash();
    assert_eq!(crate::rig::finish(client).code, 0);
    let charges = rig.events("conversation/c", "model_cut_off");
    assert_eq!(Vec::from_iter(charges.iter().map(|charge| &charge["usage"]["completionTokens"])), [100, 100, 0]);
    let estimated: u64 = charges.iter().map(|charge| tokens(&charge["usage"])).sum();
    assert!(charges.iter().all(|charge| charge["usage"]["promptTokens"].as_u64() > Some(0)), "{charges:?}");
    assert_eq!(tokens(&rig.status("conversation/c")["usage"]), estimated + 15);
}

#[test]
fn a_stream_that_its_client_dropped_is_cancelled_and_charged() {
    let holds = [Hold::new(), Hold::new()];
    let begun = Answer::text("x".repeat(300)).then(Answer::hold(&holds[0]));
    let model = ModelServer::script(vec![begun, Answer::hold(&holds[1])]);
    let rig = rig_for(&model);
    // The second client hangs up before the response has begun.
    let code = r#"r = send('hi'); r.readline(); r.close()
os.system('''curl -s -m 1 "$OPENAI_BASE_URL/chat/completions" -d '{"model": "m", "stream": true, "messages": [{"role": "user", "content": "hi"}]}' ''')
threading.Event().wait()"#;
    rig.ax(&words(&agent("a", "-d --model openai/m", code)));
    for hold in &holds {
        hold.wait_until_reached();
    }
    let answers = until(|| Some(rig.events("a", "model_answered")).filter(|answers| answers.len() == 2));
    until(|| (!holds.iter().any(Hold::is_holding)).then_some(()));
    assert!(answers.iter().all(|answer| answer["estimated"] == true && tokens(&answer["usage"]) > 0), "{answers:?}");
    assert_eq!(answers[0]["usage"]["completionTokens"], 100);
}

#[test]
fn an_answer_in_one_piece_is_counted_in_full_though_its_client_hung_up() {
    let holds = [Hold::new(), Hold::new()];
    let model = ModelServer::script(holds.iter().map(|hold| Answer::hold(hold).then(Answer::text("late"))).collect());
    let rig = rig_for(&model);
    let script = r#"for stream in false true; do curl -s -m 1 "$OPENAI_BASE_URL/chat/completions" \
        -d '{"model": "m", "stream": '$stream', "messages": [{"role": "user", "content": "hi"}]}'; done; sleep 1000"#;
    rig.ax(&["run", "-d", "--name", "a", "--model", "openai/m", "--", "sh", "-c", script]);
    // The stream was left later, and has been cancelled.
    until(|| rig.events("a", "model_answered").pop());
    holds[0].release();
    let answer = until(|| rig.events("a", "model_answered").into_iter().nth(1));
    assert_eq!((tokens(&answer["usage"]), &answer["estimated"]), (15, &Value::Null));
}

#[test]
fn only_who_may_raise_a_budget_takes_a_fork_off_it() {
    let model = ModelServer::start(echo);
    let rig = rig_for(&model);
    let address = rig.serve();
    rig.write("cases", "one\n");
    start(&rig, "b", "--each cases --budget modelCalls=1");
    // With a path of the host the batch is the owner's alone, and the case that it already has is not.
    start(&rig, "b", &format!("--each cases --budget modelCalls=1 --mount {}", rig.work().display()));
    let as_user = |arguments: &[&str]| rig.run(&[&["--server", &address], arguments].concat());
    assert_eq!(as_user(&["fork", "b-0", "--name", "f"]).code, 0);
    assert_eq!(settled(&rig, "f")["reason"], "BudgetExceeded");
    let mut manifest = rig.json(&["get", "f"]);
    manifest["spec"]["budget"] = json!({"modelCalls": 9});
    rig.write("raised.json", manifest.to_string());
    for way in ["fork b-0 --budget modelCalls=9", "resume f --budget modelCalls=9", "apply -f raised.json"] {
        let done = as_user(&way.split(' ').collect::<Vec<_>>());
        assert!(done.code != 0 && done.err.contains("who may raise that of task/b"), "{way}: {done:?}");
    }
    assert_eq!(model.requests().len(), 1);
}
