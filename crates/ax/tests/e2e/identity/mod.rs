//! Who a Task is to others, and the Tasks that it creates.

mod children;
mod limits;

use std::process::{Command, Stdio};

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::{Value, json};

use crate::egress::web::Web;
use crate::rig::{Done, Rig, finish, repository, until};

/// Starts a shell script. `child NAME SCRIPT [KEYS]` creates a child whose script has these functions too.
const FUNCTIONS: &str = r#"
api() { path=$1; shift; curl -sS --fail-with-body "$AX_METADATA_URL/v1/$path" "$@"; }
field() { python3 -c "import json, sys; print(json.load(sys.stdin)$1)"; }
child() {
    python3 -c 'import json, os, sys; env = [{"name": "FUNCTIONS", "value": os.environ["FUNCTIONS"]}]
print(json.dumps({"command": ["sh", "-c", env[0]["value"] + sys.argv[1]], "env": env} | json.loads(sys.argv[2])))' \
        "$2" "${3:-"{}"}" | api "children/$1" -X PUT -d @-
}
"#;

/// `ax run` of a script as the Task `name`.
fn script(name: &str, flags: &str, text: &str) -> Vec<String> {
    let (variable, text) = (format!("FUNCTIONS={FUNCTIONS}"), format!("{FUNCTIONS}{text}"));
    let words = ["run", "--name", name, "--env", &variable].into_iter().chain(flags.split_whitespace());
    words.chain(["--", "sh", "-c", &text]).map(Into::into).collect()
}

fn try_script(rig: &Rig, name: &str, flags: &str, text: &str) -> Done {
    rig.run(&script(name, flags, text).iter().map(String::as_str).collect::<Vec<_>>())
}

#[track_caller]
fn run_script(rig: &Rig, name: &str, flags: &str, text: &str) -> String {
    let done = try_script(rig, name, flags, text);
    assert_eq!(done.code, 0, "{}\n{}", done.out, done.err);
    done.out
}

fn apply(rig: &Rig, kind: &str, name: &str, key: &str, content: Value) {
    let manifest = json!({"apiVersion": "ax.io/v1alpha1", "kind": kind, "metadata": {"name": name}, key: content});
    let done = rig.run_with_input(&["apply", "-f", "-"], manifest.to_string());
    assert_eq!(done.code, 0, "{done:?}");
}

fn apply_rules(rig: &Rig, name: &str, hosts: Value) {
    apply(rig, "Gateway", name, "spec", json!({"egress": {"allowlist": {"hosts": hosts}}}));
}

/// Runs a program on the host, with none of the host's proxies.
fn on_host(rig: &Rig, program: impl AsRef<std::ffi::OsStr>, arguments: &[&str]) -> Done {
    let mut command = Command::new(program);
    command.args(arguments).env_clear().envs(rig.env.clone()).current_dir(rig.work());
    finish(command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap())
}

fn verify(rig: &Rig, address: &str, audience: &str, token: &str) -> Result<Value, String> {
    let arguments = ["-c", include_str!("verify.py"), &format!("http://{address}"), audience, token];
    let done = on_host(rig, repository(".cache/python/bin/python"), &arguments);
    serde_json::from_str(&done.out).map_err(|_| done.err)
}

#[test]
fn a_stock_library_verifies_a_token_from_the_published_keys_also_after_a_crash() {
    let mut rig = Rig::new();
    rig.configure("identity: {trust_domain: agents.test}");
    let address = rig.serve();
    let out = run_script(&rig, "t", "-a team", "api identity; api 'identity/jwt?audience=https%3A//a.test'");
    let (id, token) = out.split_once('\n').unwrap();
    assert_eq!(id, "spiffe://agents.test/atespace/team/task/t");
    let claims = verify(&rig, &address, "https://a.test", token).unwrap();
    assert_eq!(
        (&claims["sub"], &claims["uid"]),
        (&json!(id), &rig.json(&["get", "t", "-a", "team"])["metadata"]["uid"])
    );
    assert!((300..=301).contains(&(claims["exp"].as_i64().unwrap() - claims["iat"].as_i64().unwrap())));
    assert!(verify(&rig, &address, "another", token).unwrap_err().contains("InvalidAudienceError"));

    let published = on_host(&rig, "curl", &["-fsS", &format!("http://{address}/.well-known/jwks.json")]).out;
    rig.crash();
    assert_eq!(run_script(&rig, "u", "", "curl -fsS $AX_METADATA_URL/.well-known/jwks.json"), published);
    assert!(try_script(&rig, "v", "", "api identity/jwt").out.contains("?audience="));
}

#[test]
fn openssl_verifies_a_certificate_against_the_published_bundle_also_after_a_crash() {
    let rig = Rig::new();
    rig.write("svid.pem", run_script(&rig, "t", "", "api identity/x509"));
    rig.crash();
    let url = format!("http://{}/.well-known/spiffe-bundle.pem", rig.serve());
    rig.write("bundle.pem", on_host(&rig, "curl", &["-fsS", &url]).out);
    rig.write("later.pem", run_script(&rig, "u", "", "api identity/x509"));
    let openssl = |words: &str| on_host(&rig, "openssl", &words.split(' ').collect::<Vec<_>>());
    for purpose in ["sslclient", "sslserver"] {
        let done = openssl(&format!("verify -x509_strict -purpose {purpose} -CAfile bundle.pem svid.pem later.pem"));
        assert_eq!(done.out, "svid.pem: OK\nlater.pem: OK", "{}", done.err);
    }
    let text = openssl("x509 -in svid.pem -noout -ext subjectAltName,basicConstraints").out;
    assert!(text.contains("URI:spiffe://ax.local/atespace/default/task/t\n") && text.contains("CA:FALSE"), "{text}");
    assert_eq!(openssl("x509 -in svid.pem -noout -checkend 3700").out, "Certificate will expire");
    let key = openssl("pkey -in svid.pem -pubout").out;
    assert!(key.contains("PUBLIC KEY") && key == openssl("x509 -in svid.pem -noout -pubkey").out);
}

#[test]
fn a_rule_adds_the_token_of_a_task_or_a_conversation() {
    let Web { rig, site, a, .. } = &mut Web::new();
    let request = format!("curl -fsS https://{a}/echo");
    let model = ModelServer::script(vec![Answer::bash(&request), Answer::text("done")]);
    rig.env.extend(model.env(Provider::Anthropic));
    let address = rig.serve();
    let header = json!({"name": "Authorization", "prefix": "Bearer ", "identity": {"audience": "site"}});
    apply_rules(rig, "it", json!([{"host": "a.site.test", "headers": [header]}]));
    assert!(run_script(rig, "t", "--gateway it", &request).starts_with("Bearer ********"));
    rig.ax(&["exec", "--conversation", "any text", "--yes", "--gateway", "it", "--input", "go"]);
    let subjects = site.visits().into_iter().map(|visit| {
        let token = visit.headers["authorization"].to_str().unwrap().strip_prefix("Bearer ").unwrap();
        verify(rig, &address, "site", token).unwrap()["sub"].take()
    });
    let uid = rig.json(&["get", "conversation/any text"])["metadata"]["uid"].take();
    let expected = ["task/t".into(), format!("conversation/{}", uid.as_str().unwrap())];
    assert_eq!(subjects.collect::<Vec<_>>(), expected.map(|path| format!("spiffe://ax.local/atespace/default/{path}")));
}

#[test]
fn on_the_port_a_token_reaches_its_own_children_and_cannot_approve() {
    let rig = Rig::new();
    let address = rig.serve();
    let tokens = "for to in ax other; do api identity/jwt?audience=$to; echo; done; echo ready; sleep 1000";
    run_script(&rig, "t", "-d", tokens);
    rig.until_printed("t", "ready");
    let printed = rig.ax(&["logs", "t"]);
    let [own, other, _] = printed.lines().collect::<Vec<_>>()[..] else { panic!("{printed}") };
    let curl = |token: &str, path: &str, more: &[&str]| {
        let (header, url) = (format!("Authorization: Bearer {token}"), format!("http://{address}/{path}"));
        on_host(&rig, "curl", &[&["-si", "-H", &header, &url], more].concat()).out
    };
    let created = curl(own, "v1/children/c?wait", &["-d", r#"{"command": ["true"]}"#]);
    assert!(created.starts_with("HTTP/1.1 201") && created.contains(r#""parent":"t""#), "{created}");
    for token in [other, &own[..own.len() - 2], ""] {
        assert!(curl(token, "v1/children/c", &[]).starts_with("HTTP/1.1 401"));
    }
    let grpc = ["--http2-prior-knowledge", "-X", "POST", "-H", "Content-Type: application/grpc"];
    for method in ["Decide", "Fork", "Resume", "Import"] {
        assert!(curl(own, &format!("ax.v1.Ax/{method}"), &grpc).contains("grpc-status: 7"), "{method}");
    }
    assert!(!curl("", "ax.v1.Ax/Decide", &grpc).contains("grpc-status: 7"));
    rig.ax(&["cancel", "t"]);
    until(|| curl(own, "v1/children/c", &[]).starts_with("HTTP/1.1 401").then_some(()));
}
