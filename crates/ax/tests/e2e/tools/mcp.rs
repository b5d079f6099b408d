//! The planner's MCP servers from ax.yaml.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::process::Command;

use ax_scripted::{Answer, Hold, ModelServer, Provider, Site};
use serde_json::{Value, json};

use super::{CONVERSATION, Peer, TOKEN, exec, in_turn, python_mounts, results, script};
use crate::rig::{Rig, is_running, until};

/// The misbehaving server, with `more` keys.
fn stdio(name: &str, more: Value) -> Value {
    let program = script("mcp_stdio.py");
    let mut server =
        json!({"name": name, "command": "python3", "args": [program], "mounts": [program], "approval": "never"});
    server.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    server
}

fn configure(rig: &mut Rig, servers: &[Value]) {
    rig.configure(&json!({"mcp": {"servers": servers}}).to_string());
}

fn call(name: &str, it: impl Into<Value>) -> Answer {
    Answer::call(name, json!({"it": it.into()}))
}

#[test]
fn the_real_git_server_commits_the_agents_files_once_across_a_kill() {
    let mut rig = Rig::new();
    let start =
        "git init -q && git config user.name a && git config user.email a@b && git commit -q --allow-empty -m start";
    assert!(Command::new("sh").args(["-c", start]).current_dir(rig.work()).status().unwrap().success());
    let mounts = python_mounts();
    let git = json!({
        "name": "git",
        "command": mounts[0].join("bin/mcp-server-git"),
        "mounts": mounts,
        "workspace": "write",
        "tool_approval": {"git_add": "never", "git_log": "never"},
    });
    configure(&mut rig, &[git]);
    let hold = Hold::new();
    let git = |tool: &str, key: &str, value: Value| Answer::call(tool, json!({"repo_path": "/workspace", key: value}));
    let model = in_turn(vec![
        Answer::call("write", json!({"path": "note", "content": "hello"})),
        git("git__git_add", "files", json!(["note"])),
        git("git__git_commit", "message", json!("Add a note")),
        Answer::hold(&hold)
            .then(git("git__git_log", "max_count", json!(5)))
            .then(Answer::bash("git log --format=%s --stat")),
        Answer::text("Committed."),
    ]);
    rig.env.extend(model.env(Provider::Anthropic));

    assert_eq!(rig.run(&exec("commit a note")).code, 3);
    rig.ax(&["approve", CONVERSATION]);
    let asked = rig.run(&["exec", "--conversation", "c", "--resume"]);
    assert!(asked.code == 3 && asked.err.contains(r#"Can I call "git_commit" of MCP server "git"?"#), "{asked:?}");
    assert!(asked.err.contains(r#""message": "Add a note""#), "{asked:?}");
    rig.ax(&["approve", CONVERSATION, "-d"]);
    hold.wait_until_reached();
    rig.crash();
    hold.release();
    assert_eq!(rig.run(&["exec", "--conversation", "c", "--resume"]).code, 3);
    rig.ax(&["approve", CONVERSATION]);
    assert!(rig.ax(&["exec", "--conversation", "c", "--resume"]).ends_with("Committed."));

    let results = results(&model);
    assert_eq!(results[3].matches("Add a note").count(), 1, "{results:?}");
    assert!(results[4].starts_with("Add a note\n\n note | 1 +") && results[4].ends_with("start"), "{results:?}");
    assert_eq!([5, 1], ["tool_started", "tools_listed"].map(|kind| rig.events(CONVERSATION, kind).len()));
    assert!(!rig.work().join("note").exists());
}

#[test]
fn a_server_has_only_the_files_hosts_and_variables_that_it_was_granted() {
    for mut rig in Rig::for_each_user() {
        let (site, other) = (Site::start(), Site::start());
        let [granted, denied] = [&site, &other].map(|site| format!("host.ax.internal:{}", site.port));
        let program = rig.folder.path().join("server.py");
        fs::copy(script("mcp_stdio.py"), &program).unwrap();
        let server = |name: &str, more: Value| {
            let mut server = stdio(name, more);
            (server["args"], server["mounts"]) = (json!([program]), json!(["server.py"]));
            server
        };
        let reader = json!({"workspace": "read", "allow": [granted], "env": {"MODE": "quiet"}, "env_from": ["TOKEN"]});
        configure(&mut rig, &[server("bare", json!({})), server("reader", reader)]);
        rig.write("file", "first\n");
        let look = "cat file; echo $MODE/$TOKEN/$OWN/$AX_METADATA_URL; echo mine > file";
        let model = in_turn(vec![
            call("bare__sh", look).then(call("reader__sh", look)).then(Answer::bash("cat file; echo second > file")),
            call("reader__sh", "cat file").then(Answer::bash(&format!("curl -sm 5 {granted} || echo closed"))),
            [("reader", &granted), ("reader", &denied), ("bare", &granted)]
                .into_iter()
                .fold(Answer::default(), |all, (name, host)| {
                    all.then(call(&format!("{name}__fetch"), format!("http://{host}/")))
                }),
            Answer::text("Done."),
        ]);
        rig.env.extend(model.env(Provider::OpenAi).into_iter().chain([("TOKEN", TOKEN.into())]));
        rig.ax(&[&exec("look")[..], &["--yes", "--env", "OWN=own"]].concat());
        let results = results(&model);
        let expected =
            ["cat: file: No such file or directory\n///", "first\nquiet/[redacted]//", "first", "second", "closed"];
        assert_eq!(results[..5], expected);
        assert!(
            results[5] == "hello" && results[6].contains("403") && results[7].contains("urlopen error"),
            "{results:?}"
        );
        assert_eq!((site.connections(), other.connections()), (1, 0));
        assert!(!rig.ax(&["export", CONVERSATION]).contains(TOKEN));

        assert!(is_running(program.to_str().unwrap()));
        rig.ax(&["delete", CONVERSATION]);
        assert!(!is_running(program.to_str().unwrap()));
    }
}

#[test]
fn pages_new_tools_clashes_images_and_errors_reach_each_provider() {
    for provider in Provider::ALL {
        let mut rig = Rig::new();
        configure(&mut rig, &[stdio("s", json!({"tool_approval": {"typo": "always"}}))]);
        let model = ModelServer::start(|seen| match seen.replies {
            0 => call("s__grow", "new")
                .then(call("s__picture", ""))
                .then(call("s__fail", "x"))
                .then(call("s__refuse", "")),
            1 => {
                let clashing = seen.tools.iter().filter(|name| name.starts_with("s__a_b"));
                clashing.fold(call("s__new", "1"), |all, name| all.then(call(name, "2")))
            }
            _ => Answer::text("Done."),
        });
        rig.env.extend(model.env(provider));
        let done = rig.run(&exec("go"));
        assert!(done.out == "Done." && done.err.contains(r#"an approval for "typo", but no such tool"#), "{done:?}");
        let picture = "picture \n[Image 1 follows.]\n[Not shown: image/jpeg of about 3 bytes.]";
        let failed = ["The tool failed.\nfail x", "The tool failed.\nnot for me"];
        assert_eq!(results(&model), ["grow new", picture, failed[0], failed[1], "new 1", "a.b 2", "a_b 2"]);
        let last = model.requests().pop().unwrap().body.to_string();
        assert!(last.contains("iVBORw0KGg") && last.contains("image/png") && !last.contains("oneOf"), "{last}");
    }
}

#[test]
fn a_schema_that_the_provider_refuses_is_given_as_text_from_then_on() {
    let mut rig = Rig::new();
    configure(&mut rig, &[stdio("s", json!({}))]);
    let model = ModelServer::start(|seen| {
        let tools = seen.body["tools"].as_array().unwrap();
        let is_packed = |name: &str| {
            tools.iter().any(|tool| tool["function"]["name"] == name && tool.to_string().contains("_json"))
        };
        match seen.replies {
            _ if !is_packed("s__grow") => Answer::error(400, "Invalid schema for function 's__grow': no."),
            0 => Answer::call("s__grow", json!({"arguments_json": r#"{"it": "x"}"#})),
            _ => Answer::text(format!("{}", is_packed("s__sh"))),
        }
    });
    rig.env.extend(model.env(Provider::OpenAi));
    assert_eq!([rig.ax(&exec("go")), rig.ax(&exec("again"))], ["false", "false"]);
    assert_eq!((results(&model), model.requests().len()), (vec!["grow x".to_owned()], 4));

    let stubborn = ModelServer::start(|_| Answer::error(400, "bad schema"));
    rig.env.extend(stubborn.env(Provider::OpenAi));
    assert!(rig.refused(&["exec", "--input", "go"]).contains("bad schema"));
    assert_eq!(stubborn.requests().len(), 2);
}

#[test]
fn a_server_that_hangs_dies_or_never_starts_costs_only_its_own_calls() {
    let mut rig = Rig::new();
    let servers = [
        stdio("s", json!({"env_from": ["TOKEN"]})),
        stdio("slow", json!({"timeout": "300ms", "workspace": "write"})),
        stdio("mute", json!({"command": "sleep", "args": ["1000"], "start_timeout": "100ms"})),
        stdio("broken", json!({"args": ["-c", "import absent"]})),
        stdio("missing", json!({"command": "no-such-program"})),
    ];
    configure(&mut rig, &servers);
    let model = in_turn(vec![
        call("slow__hang", "").then(Answer::bash("ls")).then(call("s__die", "")).then(call("s__grow", "again")),
        Answer::text("Done."),
    ]);
    rig.env.extend(model.env(Provider::Google));
    assert!(rig.refused(&exec("go")).contains(r#"MCP server "s" needs the variable TOKEN, which is not set"#));
    rig.env.push(("TOKEN", TOKEN.into()));
    rig.ax(&["cancel", CONVERSATION]);
    let done = rig.run(&["exec", "--conversation", "d", "--yes", "--input", "go"]);
    assert_eq!(done.out, "Done.", "{done:?}");
    for cause in ["did not answer within 100ms", "exited with code 1", "No module named 'absent'", "no-such-program"] {
        assert!(done.err.contains(cause), "{cause}: {}", done.err);
    }
    let results = results(&model);
    assert!(results[0].contains("timeout of 300ms") && results[0].contains("Outcome unknown"), "{results:?}");
    assert!(results[2].contains("exited with code 1, after it wrote: out of luck with [redacted]"), "{results:?}");
    assert_eq!([&results[1], &results[3]], ["The command succeeded, and printed nothing.", "grow again"]);
}

#[test]
fn a_call_is_stopped_with_its_turn_and_the_budget_ends_a_loop_of_calls() {
    let (mut rig, marker) = (Rig::new(), format!("1000.{}", std::process::id()));
    configure(&mut rig, &[stdio("s", json!({}))]);
    let sleep = format!("sleep {marker}");
    let model =
        ModelServer::start(move |seen| call("s__sh", if seen.user_texts[0] == "loop" { "true" } else { &sleep }));
    rig.env.extend(model.env(Provider::OpenAi));
    let client = rig.spawn(&exec("hang"));
    until(|| is_running(&marker).then_some(()));
    rig.ax(&["cancel", CONVERSATION]);
    assert!(crate::rig::finish(client).code == 1 && !is_running(&marker));

    rig.refused(&["exec", "--conversation", "d", "--budget", "modelCalls=2", "--input", "loop"]);
    assert_eq!(rig.status("conversation/d")["reason"], "BudgetExceeded");
    assert_eq!(rig.events("conversation/d", "tool_finished").len(), 2);
}

#[test]
fn after_a_crash_only_a_tool_that_says_it_is_idempotent_is_called_again() {
    let (mut rig, listener) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let host = format!("host.ax.internal:{}", listener.local_addr().unwrap().port());
    configure(&mut rig, &[stdio("s", json!({"allow": [host], "workspace": "write"}))]);
    let url = format!("http://{host}/");
    let model = in_turn(vec![
        call("s__post", &*url).then(call("s__wait", url)).then(Answer::bash("ls")),
        Answer::text("Done."),
    ]);
    rig.env.extend(model.env(Provider::OpenAi));
    listener.set_nonblocking(true).unwrap();
    let mut client = rig.spawn(&[&exec("go")[..], &["--yes"]].concat());
    for _ in ["post", "wait"] {
        let _unanswered = until(|| listener.accept().ok());
        rig.crash();
    }
    let (mut again, _) = until(|| listener.accept().ok());
    until(|| again.peek(&mut [0]).ok());
    again.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").unwrap();
    assert!(client.wait().unwrap().success());
    let results = results(&model);
    assert!(
        results[0].starts_with("Outcome unknown") && results[1].starts_with("wait") && results[2] == "wait",
        "{results:?}"
    );
}

#[test]
fn an_http_server_gets_its_token_only_from_a_file_that_was_named() {
    let (mut rig, peer) = (Rig::on_sqlite(), Peer::start("mcp_http.py", TOKEN));
    let model = in_turn(vec![Answer::call("sums__add", json!({"a": 2, "b": 3})), Answer::text("Done.")]);
    rig.env.extend(model.env(Provider::Anthropic).into_iter().chain([("TOKEN", TOKEN.into())]));
    let open = json!({"name": "open", "endpoint": format!("http://127.0.0.1:{}/mcp", peer.port)});
    let mut sums = open.clone();
    (sums["name"], sums["auth"]) = ("sums".into(), json!({"type": "bearer", "credential_env": "TOKEN"}));
    let servers = [open, sums, stdio("s", json!({}))];

    rig.write("ax.yaml", json!({"mcp": {"servers": servers}}).to_string());
    let found = rig.run(&["exec", "--yes", "--input", "add"]);
    assert_eq!(
        found.err.lines().filter(|line| line.contains("is left out") && line.contains("--config")).count(),
        3,
        "{found:?}"
    );
    assert_eq!(results(&model), [r#"There is no tool named "sums__add"."#]);
    rig.ax(&["daemon", "stop"]);

    configure(&mut rig, &servers[..2]);
    let asked = rig.run(&exec("add"));
    assert!(asked.code == 3 && asked.err.contains("401"), "{asked:?}");
    rig.crash();
    rig.ax(&["approve", CONVERSATION]);
    rig.ax(&["wait", CONVERSATION]);
    assert_eq!(results(&model), ["5 for [redacted]"]);

    rig.configure("mcp: {servers: [{name: a, endpoint: 'ftp://a', mounts: [/a]}, {name: a, approval: nevr}]}");
    let errors = rig.refused(&exec("add"));
    for cause in
        ["must be an http://", "mounts is not for", "earlier server", "did you mean \"never\"", "command is required"]
    {
        assert!(errors.contains(cause), "{cause}: {errors}");
    }
    rig.configure("");
}

#[test]
fn redirects_are_followed_and_a_credential_stays_with_its_origin() {
    let (mut rig, locked, open) = (Rig::new(), Peer::start("mcp_http.py", TOKEN), Peer::start("mcp_http.py", ""));
    let (elsewhere, other_port) = (Site::start(), format!("http://127.0.0.1:{}/mcp", open.port));
    let server = |name: &str, path: &str, has_token: bool| {
        let auth = has_token.then(|| json!({"type": "bearer", "credential_env": "TOKEN"}));
        json!({"name": name, "endpoint": format!("http://127.0.0.1:{}{path}", locked.port), "auth": auth})
    };
    let followed = [
        server("slash", "/mcp/", true),
        server("permanent", "/redirect/308?/mcp", true),
        server("moved", &format!("/redirect/307?{other_port}"), false),
    ];
    let refused = [
        (server("leaks", &format!("/redirect/307?http://127.0.0.1:{}/", elsewhere.port), true), "another origin"),
        (server("inward", &format!("/redirect/307?http://localhost:{}/", elsewhere.port), false), "another host"),
        (server("found", "/redirect/302?/mcp", true), "only 307 and 308"),
        (server("loop", "/loop", true), "more than 5 times"),
    ];
    let add = |name: &str| Answer::call(&format!("{name}__add"), json!({"a": 2, "b": 3}));
    let model = in_turn(vec![add("slash").then(add("permanent")).then(add("moved")), Answer::text("Done.")]);
    rig.env.extend(model.env(Provider::Anthropic).into_iter().chain([("TOKEN", TOKEN.into())]));
    configure(&mut rig, &Vec::from_iter(followed.into_iter().chain(refused.iter().map(|(one, _)| one.clone()))));

    let done = rig.run(&["exec", "--yes", "--input", "add"]);
    assert_eq!(results(&model), ["5 for [redacted]", "5 for [redacted]", "5 for"], "{done:?}");
    for (server, why) in refused {
        let name = server["name"].to_string();
        assert!(done.err.lines().any(|line| line.contains(&name) && line.contains(why)), "{name}: {}", done.err);
    }
    assert_eq!(elsewhere.connections(), 0);
}
