//! What another user of the machine gets from the ports that ax opens. Only root can become that user.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::geteuid;
use serde_json::json;

use super::router::serve;
use crate::rig::{Rig, repository};

const STRANGER: u32 = 42_425;

/// Asserts a part of what curl prints as the tests' own user and, under root, as a stranger: the body, and then the
/// status in angle brackets, where `000` is none.
#[track_caller]
fn assert_answers(arguments: &[&str], own: &str, stranger: &str) {
    let other = geteuid().is_root().then_some((STRANGER, stranger));
    for (user, expected) in [(geteuid().as_raw(), own)].into_iter().chain(other) {
        let mut curl = Command::new("curl");
        curl.args(["-s", "-w<%{http_code}>"]).args(arguments).env_clear().current_dir("/").uid(user);
        let printed = String::from_utf8(curl.output().unwrap().stdout).unwrap();
        assert!(printed.contains(expected), "{arguments:?} as {user}: {printed}");
    }
}

fn first_line(stream: impl std::io::Read) -> String {
    BufReader::new(stream).lines().next().unwrap().unwrap()
}

fn end(mut child: Child) {
    child.kill().and_then(|()| child.wait()).unwrap();
}

#[test]
fn a_forwarded_port_admits_other_users_only_when_asked_to() {
    let rig = Rig::new();
    serve(&rig, json!({}));
    for (flags, stranger) in [(&[][..], "<000>"), (&["--any-user"], "<200>")] {
        let mut forward = rig.spawn(&[&["port-forward", "web"], flags].concat());
        let line = first_line(forward.stdout.as_mut().unwrap());
        assert_answers(&[line.split(' ').next().unwrap()], "<200>", stranger);
        end(forward);
    }
}

#[test]
fn a_server_without_authentication_gives_other_users_only_its_probes() {
    let rig = Rig::new();
    let address = serve(&rig, json!({}));
    let (url, task) = (|path: &str| format!("http://{address}{path}"), "-Hate-target-actor: default/web");
    assert_answers(&[&url("/"), task], "<200>", "<401>");
    assert_answers(&[&url("/metrics"), task], "<200>", "<401>");
    assert_answers(&[&url("/ui/api/Overview"), "--json", "{}"], "result", "only the user");
    for probe in ["/healthz", "/readyz", "/metrics"] {
        assert_answers(&[&url(probe)], "<200>", "<200>");
    }
}

#[test]
fn an_agent_of_the_sdk_admits_other_users_only_when_asked_to() {
    for (any_user, stranger) in [("False", "<7>"), ("True", "<9>")] {
        let mut python = Command::new(repository(".cache/python/bin/python"));
        python.args(["-Bc", &format!("import ax; ax.serve(lambda ctx: 'hi', port=0, any_user={any_user})")]);
        let mut agent = python.env("PYTHONPATH", repository("sdk/python/src")).stderr(Stdio::piped()).spawn().unwrap();
        let line = first_line(agent.stderr.as_mut().unwrap());
        let url = format!("http://{}/ax.AgentService/Connect", line.rsplit(' ').next().unwrap());
        let call = ["--http2-prior-knowledge", "-Hcontent-type: application/grpc", "-Hte: trailers", "-d", ""];
        // A caller who is admitted is told that the call lacks a token: FAILED_PRECONDITION, not PERMISSION_DENIED.
        assert_answers(&[&call[..], &["-w<%header{grpc-status}>", &url]].concat(), "<9>", stranger);
        end(agent);
    }
}
