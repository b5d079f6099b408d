//! Registry agents with `protocol: a2a`.

use std::fs;

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::json;

use super::{CONVERSATION, Peer, TOKEN, exec};
use crate::rig::{Rig, until};

struct Travel {
    rig: Rig,
    peer: Peer,
}

impl Travel {
    fn new() -> Self {
        let rig = Rig::new();
        Self { peer: Peer::start("a2a_agent.py", rig.folder.path()), rig }
    }

    fn yaml(&self, path: &str, more: &str) -> String {
        let address = format!("127.0.0.1:{}/{path}", self.peer.port);
        format!("registry: {{remote_agents: [{{id: travel, protocol: a2a, address: '{address}', {more}}}]}}")
    }

    /// Points the agent at one of the server's flavours, and forgets the steps so far.
    fn choose(&mut self, path: &str, more: &str) {
        self.rig.configure(&self.yaml(path, more));
        let _ = fs::remove_file(self.rig.folder.path().join("go"));
        fs::write(self.rig.folder.path().join("steps"), "").unwrap();
    }

    fn steps(&self) -> Vec<String> {
        fs::read_to_string(self.rig.folder.path().join("steps")).unwrap().lines().map(Into::into).collect()
    }
}

fn ask<'a>(conversation: &'a str, input: &'a str) -> [&'a str; 7] {
    ["exec", "--conversation", conversation, "--agent", "travel", "--input", input]
}

#[test]
fn a_task_is_rejoined_after_a_kill_and_nothing_is_done_or_said_twice() {
    let mut travel = Travel::new();
    // `late` withholds its answer, so the crash comes before the task's id is known.
    for flavour in ["stream", "rest", "poll", "late"] {
        travel.choose(flavour, "");
        let (rig, conversation) = (&travel.rig, &format!("conversation/{flavour}"));
        let mut client = rig.spawn(&ask(flavour, "work"));
        until(|| travel.steps().pop());
        if flavour != "late" {
            rig.until_printed(conversation, "halfway");
        }
        client.kill().and_then(|()| client.wait()).unwrap();
        rig.crash();
        let rejoined = || (rig.events(conversation, "agent_called").len() == 2).then_some(());
        until(rejoined);
        fs::write(rig.folder.path().join("go"), "").unwrap();

        let done = rig.run(&["exec", "--conversation", flavour, "--resume"]);
        assert!(done.code == 0 && done.err.contains("[image/png: 4 bytes]"), "{flavour}: {done:?}");
        let mut lines: Vec<_> = done.out.lines().collect();
        lines.sort_unstable();
        assert_eq!(lines, ["done", "first", "halfway", "second"], "{flavour}");
        assert_eq!(travel.steps(), [format!("heard 'work' in {flavour}")]);
    }

    travel.choose("stream", "");
    let mut client = travel.rig.spawn(&ask("c", "work"));
    travel.rig.until_printed(CONVERSATION, "halfway");
    travel.rig.ax(&["cancel", CONVERSATION]);
    client.wait().unwrap();
    assert_eq!(travel.steps()[1], "cancelled");
}

#[test]
fn a_question_is_answered_in_words_also_after_a_restart_and_through_the_planner() {
    let mut travel = Travel::new();
    for flavour in ["stream", "poll"] {
        travel.choose(flavour, "");
        let asked = travel.rig.run(&[&ask(flavour, "book")[..], &["--yes"]].concat());
        assert!(asked.code == 3 && asked.err.contains("Which city?"), "{asked:?}");
        travel.rig.crash();
        assert_eq!(travel.rig.ax(&["exec", "--conversation", flavour, "--input", "Lyon"]), "Booked Lyon.");
        assert_eq!(travel.rig.ax(&ask(flavour, "hello")), "1 parts");
    }
    travel.choose("stream", "a2a: {stateless: true}");
    assert_eq!(travel.rig.ax(&ask("stream", "hello")), "7 parts");

    travel.choose("stream", "");
    let model = ModelServer::script(vec![Answer::call("travel", json!({"prompt": "book"})), Answer::text("Enjoy.")]);
    travel.rig.env.extend(model.env(Provider::Anthropic));
    assert_eq!(travel.rig.run(&exec("I want to fly")).code, 3);
    assert_eq!(travel.rig.ax(&exec("Oslo")), "Enjoy.");
    let last = model.requests().pop().unwrap();
    assert_eq!(last.tool_results[0].text.trim_end(), "Booked Oslo.");
    assert!(last.body["tools"].to_string().contains("Travel, Plans trips.\\nSkill Booking: Books a flight."));
}

#[test]
fn a_credential_goes_only_where_a_named_file_says_and_is_never_logged() {
    let mut travel = Travel::new();
    let auth = |kind| format!("auth: {{type: {kind}, credential_env: TRAVEL_TOKEN}}");
    travel.rig.env.push(("TRAVEL_TOKEN", TOKEN.into()));
    let mut found = Rig::on_sqlite();
    found.env.push(("TRAVEL_TOKEN", TOKEN.into()));
    found.write("ax.yaml", travel.yaml("locked", &auth("bearer")));
    assert!(found.refused(&ask("c", "hello")).contains("name it with --config"));

    travel.choose("locked", "");
    assert!(travel.rig.refused(&ask("c", "hello")).contains("401 Unauthorized"));
    for more in [auth("bearer"), auth("api_key"), "headers: {env: {X-Key: TRAVEL_TOKEN}}".into()] {
        travel.choose("locked", &more);
        assert!(travel.rig.refused(&ask("c", "fail")).contains("no luck with [redacted]"), "{more}");
    }
    assert!(!travel.rig.ax(&["export", CONVERSATION]).contains(TOKEN));

    assert_eq!(travel.rig.run(&ask("c", "book")).code, 3);
    travel.rig.crash();
    let token = travel.rig.env.pop().unwrap();
    assert!(travel.rig.refused(&exec("Rome")).contains("needs the variable TRAVEL_TOKEN"));
    travel.rig.env.push(token);
    assert!(travel.rig.ax(&["exec", "--conversation", "c", "--resume"]).ends_with("Booked Rome."));

    // The agent is down from here on.
    let Travel { mut rig, peer } = travel;
    drop(peer);
    rig.ax(&["daemon", "stop"]);
    let model = ModelServer::script(vec![Answer::text("Hello.")]);
    rig.env.extend(model.env(Provider::Google));
    assert_eq!(rig.ax(&["exec", "--input", "hello"]), "Hello.");
}

#[test]
fn a_card_that_has_moved_is_found_and_one_of_an_older_version_is_explained() {
    let mut travel = Travel::new();
    travel.choose("moved", "");
    assert_eq!(travel.rig.ax(&ask("moved", "hello")), "1 parts");
    travel.choose("old", "");
    let refusal = travel.rig.refused(&ask("old", "hello"));
    assert!(refusal.contains("speaks A2A 0.3.0, and ax speaks only 1.0") && refusal.contains("upgrade"), "{refusal}");
}
