//! The MCP servers and skills of a Workspace, for Tasks and for conversations, and skills from git.

use std::fs;

use ax_scripted::{Answer, Hold, ModelServer, Provider, Site};
use serde_json::{Value, json};

use super::skills::{offered, skill};
use super::{CONVERSATION, Peer, TOKEN, exec, in_turn, python_mounts, results, script};
use crate::egress::web::Web;
use crate::manifests::{apply, manifest, try_apply};
use crate::prepared::{clones, host, serve_app, workspace};
use crate::rig::{Rig, repository, until};

/// Calls the tool `add` of the server `sums`, as the official client finds it in `.mcp.json`.
const CLIENT: &str = "import asyncio, json, mcp
async def main():
    async with mcp.Client(json.load(open('.mcp.json'))['mcpServers']['sums']['url']) as client:
        print((await client.call_tool('add', {'a': 2, 'b': 3})).content[0].text)
asyncio.run(main())";

fn sums(rig: &Rig, peer: &Peer) -> Value {
    apply(rig, &[], &[manifest("Secret", "s", json!({"k": TOKEN}))]);
    let header = json!({"name": "Authorization", "prefix": "Bearer ", "secretKeyRef": {"name": "s", "key": "k"}});
    json!({"name": "sums", "endpoint": format!("http://host.ax.internal:{}/mcp", peer.port), "headers": [header]})
}

fn file(path: &str, content: impl Into<String>) -> Value {
    json!({"path": path, "content": content.into()})
}

fn with_workspace(input: &str) -> Vec<&str> {
    [&exec(input)[..], &["-w", "w"]].concat()
}

#[test]
fn a_task_finds_its_servers_in_a_file_and_reaches_them_and_nothing_else() {
    let (rig, peer, other) = (&Rig::new(), Peer::start("mcp_http.py", TOKEN), Site::start());
    host(rig, r#"git init -q app; cd app; echo '{"mcpServers": {"own": {"command": "x"}}}' > .mcp.json; commit one"#);
    let program = json!({"name": "local", "command": "serve", "args": ["-q"], "env": [{"name": "A", "value": "b"}]});
    let servers = json!({"servers": [sums(rig, &peer), program]});
    workspace(rig, json!({"git": [{"repo": rig.work().join("app"), "dir": "."}], "mcp": servers}));

    let listed = rig.ax(&["run", "--name", "t", "-w", "w", "--", "cat", ".mcp.json"]);
    let expected = json!({
        "own": {"command": "x"},
        "sums": {"type": "http", "url": servers["servers"][0]["endpoint"]},
        "local": {"type": "stdio", "command": "serve", "args": ["-q"], "env": {"A": "b"}},
    });
    assert_eq!(serde_json::from_str::<Value>(&listed).unwrap()["mcpServers"], expected);
    assert_eq!(rig.ax(&["diff", "t"]), "");

    workspace(rig, json!({"mcp": servers}));
    let python = repository(".cache/python").canonicalize().unwrap().join("bin/python");
    let mounts: Vec<_> = python_mounts().iter().map(|path| format!("--mount={}", path.display())).collect();
    let mut command = vec!["run", "--name", "client", "-w", "w"];
    command.extend(mounts.iter().map(String::as_str).chain(["--", python.to_str().unwrap(), "-c", CLIENT]));
    assert!(rig.ax(&command).starts_with("5 for ***"));
    assert!(!rig.ax(&["export", "client"]).contains(TOKEN));
    // The server redirects from the path with a final slash, and only after it has checked the credential.
    let with_slash = format!("http://host.ax.internal:{}/mcp/", peer.port);
    assert_eq!(rig.ax(&["run", "-w", "w", "--", "curl", "-so/dev/null", "-w%{http_code}", &with_slash]), "307");
    for elsewhere in [format!("{}/mcp", other.port), format!("{}/admin", peer.port)] {
        let url = format!("http://host.ax.internal:{elsewhere}");
        assert!(rig.refused(&["run", "-w", "w", "--", "curl", "-fsS", &url]).contains("403"));
    }
    assert_eq!(other.connections(), 0);

    workspace(rig, json!({"files": [file(".mcp.json", "[")], "mcp": servers}));
    assert!(rig.refused(&["run", "-w", "w", "--", "true"]).contains("cannot be added to the .mcp.json"));
}

#[test]
fn the_planner_uses_the_servers_and_skills_of_a_workspace_across_a_kill_and_in_a_fork() {
    let (mut rig, peer, hold) = (Rig::new(), Peer::start("mcp_http.py", TOKEN), Hold::new());
    let files = [
        file("server.py", fs::read_to_string(script("mcp_stdio.py")).unwrap()),
        file("kit/count/SKILL.md", skill("count", "Counts.")),
    ];
    let own = json!({"name": "own", "command": "python3", "args": ["server.py"], "approval": "never"});
    let servers = json!({"servers": [sums(&rig, &peer), own]});
    let setup = json!({"commands": ["echo setup > log"]});
    workspace(&rig, json!({"files": files, "setup": setup, "mcp": servers, "skills": {"path": "kit"}}));
    let model = in_turn(vec![
        Answer::call("own__sh", json!({"it": "echo server >> log; pwd"})),
        Answer::hold(&hold)
            .then(Answer::call("activate_skill", json!({"name": "count"})))
            .then(Answer::call("sums__add", json!({"a": 2, "b": 3}))),
        Answer::text("Done."),
        Answer::call("own__sh", json!({"it": "cat log"})),
        Answer::text("Again."),
    ]);
    rig.env.extend(model.env(Provider::OpenAi));
    rig.write("not-asked-for", "");

    let client = rig.spawn(&with_workspace("go"));
    hold.wait_until_reached();
    rig.crash();
    hold.release();
    let asked = crate::rig::finish(client);
    assert!(asked.code == 3 && asked.err.contains(r#"Can I call "add" of MCP server "sums"?"#), "{asked:?}");
    rig.ax(&["approve", CONVERSATION]);
    rig.ax(&["wait", CONVERSATION]);
    assert!(model.requests()[0].system.contains("Commands start in /workspace/w."));
    assert_eq!(rig.ax(&["exec", "--from", "c", "--input", "more"]), "Again.");
    let activated = "The secret of count.\n\nThis skill is in /workspace/w/kit/count.";
    assert_eq!(results(&model), ["/workspace/w", activated, "5 for [redacted]", "setup\nserver"]);
    assert!(rig.ax(&["diff", CONVERSATION]).ends_with(" setup\n+server"));
    assert!(rig.refused(&["cp", "conversation/c:/workspace/not-asked-for", "x"]).contains("has no file"));
    assert!(rig.refused(&with_workspace("go")).contains("--workspace is for a new conversation"));
}

#[test]
fn a_conversation_whose_workspace_fails_or_is_cancelled_tries_again_in_its_next_turn() {
    let (mut rig, model) = (Rig::new(), ModelServer::start(|_| Answer::text("Hi.")));
    rig.env.extend(model.env(Provider::OpenAi));
    assert!(rig.refused(&with_workspace("go")).contains(r#""w" not found"#));
    workspace(&rig, json!({"setup": {"commands": ["echo no luck; exit 7"]}}));
    assert!(rig.refused(&with_workspace("go")).contains("no luck"));
    assert_eq!(rig.status(CONVERSATION)["reason"], "WorkspaceFailed");
    assert!(rig.refused(&["cp", ".", "conversation/c:/tmp"]).contains("until a turn has prepared"));

    workspace(&rig, json!({"setup": {"commands": ["sleep 1000"]}}));
    let client = rig.spawn(&exec("go"));
    until(|| (rig.status(CONVERSATION)["reason"] == "Preparing").then_some(()));
    rig.crash();
    rig.ax(&["cancel", CONVERSATION]);
    assert_eq!(crate::rig::finish(client).code, 1);
    assert!(model.requests().is_empty());

    workspace(&rig, json!({"skills": {"path": "absent"}}));
    let done = rig.run(&exec("go"));
    assert!(done.out == "Hi." && done.err.contains("No skills are read from /workspace/w/absent"), "{done:?}");
}

#[test]
fn servers_that_somebody_else_wrote_get_neither_a_private_address_nor_the_owners_mounts() {
    let (rig, site) = (&Rig::new(), Site::start());
    let (remote, url) = (["--server", &rig.serve()], format!("http://host.ax.internal:{}/", site.port));
    let written = [manifest("Workspace", "w", json!({"mcp": {"servers": [{"name": "s", "endpoint": url}]}}))];
    let fetch = ["run", "-w", "w", "--", "curl", "-fsS", &url];
    apply(rig, &remote, &written);
    assert!(rig.refused(&fetch).contains("403"));
    assert!(rig.refused(&["run", "-w", "w", "--mount", ".", "--", "true"]).contains("somebody else wrote its MCP"));

    rig.ax(&["delete", "workspace/w"]);
    apply(rig, &[], &written);
    assert!(rig.refused(&[&remote[..], &fetch].concat()).contains("403"));
    assert!(try_apply(rig, &remote, &[manifest("Workspace", "w", json!({}))]).err.contains("only the server's owner"));
    assert_eq!((site.connections(), rig.ax(&fetch).as_str()), (0, "hello"));
}

#[test]
fn skills_come_from_a_private_repository_through_the_gateway_that_is_named() {
    let (mut web, model) = (Web::new(), ModelServer::start(|_| Answer::text("Hi.")));
    web.rig.env.extend(model.env(Provider::OpenAi));
    let url = serve_app(&web, &format!("Bearer {TOKEN}"));
    web.rig.write("app/far/SKILL.md", skill("far", "Helps."));
    host(&web.rig, "cd app; commit three");
    let egress = json!({"nameserver": web.nameserver.address.to_string()});
    web.rig.configure(&json!({"egress": egress, "skills": {"git": [{"repo": url, "gateway": "g"}]}}).to_string());
    let rig = &web.rig;

    apply(rig, &[], &[manifest("Gateway", "g", json!({}))]);
    assert!(rig.run(&["exec", "--input", "hi"]).err.contains("No skills are read") && offered(&model).is_empty());
    let header = json!({"name": "Authorization", "prefix": "Bearer ", "secretKeyRef": {"name": "s", "key": "k"}});
    let rule = json!({"host": "a.site.test", "port": web.site.port, "headers": [header]});
    let gateway = manifest("Gateway", "g", json!({"egress": {"allowlist": {"hosts": [rule]}}}));
    apply(rig, &[], &[gateway, manifest("Secret", "s", json!({"k": TOKEN}))]);
    rig.ax(&["exec", "--input", "hi"]);
    assert_eq!(offered(&model), ["far"]);
}

#[test]
fn skills_are_cloned_from_git_once_and_a_new_conversation_has_the_latest() {
    let (mut web, model) = (
        Web::new(),
        ModelServer::start(|seen| match seen.replies {
            0 => Answer::call("activate_skill", json!({"name": "far"})),
            _ => Answer::text("Hi."),
        }),
    );
    web.rig.env.extend(model.env(Provider::OpenAi));
    let url = serve_app(&web, "");
    web.rig.write("app/skills/far/SKILL.md", skill("far", "Helps."));
    web.rig.write("solo/SKILL.md", skill("solo", "Helps."));
    host(&web.rig, "cd app; commit three; cd ../solo; git init -q; commit one");
    let git = json!([{"repo": url, "path": "skills"}, {"repo": "work/solo"}, {"repo": url, "branch": "absent"}]);
    let egress = json!({"nameserver": web.nameserver.address.to_string()});
    web.rig.configure(&json!({"egress": egress, "skills": {"git": git}}).to_string());
    let rig = &web.rig;

    let done = rig.run(&exec("hi"));
    assert!(done.out == "Hi." && done.err.contains("has no such branch or tag"), "{done:?}");
    assert_eq!(offered(&model), ["far", "solo"]);
    assert_eq!(results(&model), ["The secret of far.\n\nThis skill is in /skills/far."]);
    rig.ax(&["exec", "--input", "hi"]);
    assert_eq!(clones(&web), 1);

    rig.write("app/skills/new/SKILL.md", skill("new", "Helps."));
    host(rig, "cd app; commit four");
    rig.ax(&["exec", "--input", "hi"]);
    assert_eq!(offered(&model), ["far", "new", "solo"]);
    assert_eq!(rig.json(&["get", "tasks"])["items"], json!([]));

    let mut rig = Rig::on_sqlite();
    rig.env.extend(model.env(Provider::OpenAi));
    rig.write("ax.yaml", json!({"skills": {"git": [{"repo": web.rig.work().join("solo")}]}}).to_string());
    assert!(rig.run(&exec("hi")).err.contains("name it with --config") && offered(&model).is_empty());
    rig.write("ax.yaml", "skills: {git: [{repo: 'git@a.test:b', path: ../c}]}");
    let errors = rig.refused(&exec("hi"));
    assert!(errors.contains("ssh cannot be used") && errors.contains("a folder in the repository"), "{errors}");
    rig.write("ax.yaml", "");
}
