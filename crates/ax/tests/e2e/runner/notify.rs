//! Posting a Task's outcome.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use serde_json::{Value, json};

use super::create;
use crate::egress::web::Web;
use crate::rig::{Rig, until};

/// The next post, unanswered.
fn receive(hook: &TcpListener) -> (TcpStream, Value) {
    hook.set_nonblocking(true).unwrap();
    let mut reader = BufReader::new(until(|| hook.accept().ok()).0);
    let head: Vec<_> = (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "POST /hook?a=b HTTP/1.1");
    let mut body = vec![0; head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap()];
    reader.read_exact(&mut body).unwrap();
    (reader.into_inner(), serde_json::from_slice(&body).unwrap())
}

#[test]
fn an_outcome_is_posted_until_it_is_taken_also_across_a_crash() {
    let (rig, hook) = (Rig::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let url = format!("http://{}/hook?a=b", hook.local_addr().unwrap());
    create(&rig, None, "t", json!({"command": ["sh", "-c", "exit 3"], "notify": {"url": url}}));
    let _unanswered = receive(&hook);
    rig.crash();
    rig.status("t");
    for status in ["503 Busy", "204 No Content"] {
        let (mut stream, task) = receive(&hook);
        assert_eq!(json!([task["metadata"]["name"], task["status"]["exitCode"], task["spec"]]), json!(["t", 3, null]));
        write!(stream, "HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n").unwrap();
    }
    let posts = until(|| Some(rig.events("t", "notified")).filter(|posts| posts.len() == 2));
    assert!(posts[0]["error"].as_str().unwrap().contains("503") && posts[1]["error"].is_null(), "{posts:?}");
}

#[test]
fn only_the_owners_hook_may_be_at_a_private_address() {
    let Web { rig, site, a, .. } = &Web::new();
    let address = rig.serve();
    let post = |address, name, host: &str| {
        create(rig, address, name, json!({"command": ["true"], "notify": {"url": format!("https://{host}/")}}));
        until(|| rig.events(name, "notified").pop())
    };
    for (name, host) in [("by-name", a), ("by-address", &format!("127.0.0.1:{}", site.port))] {
        let denied = post(Some(&address), name, host);
        assert!(denied["error"].as_str().unwrap().contains("owner") && denied["retryAt"].is_null(), "{denied}");
    }
    assert_eq!(site.connections(), 0);
    assert_eq!(post(None, "owners", a)["error"], Value::Null);
    assert_eq!(site.lines(), ["POST /"]);
}
