//! Conversations on a Model.

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::{Value, json};

use super::{apply, manifest};
use crate::rig::Rig;

fn model(name: &str, server: &ModelServer) -> Value {
    let secret = json!({"name": "keys", "key": "MY_KEY"});
    let spec = json!({
        "provider": "openai", "model": name, "baseUrl": server.base_url(Provider::OpenAi),
        "secretKey": secret, "parameters": {"top_p": 0.25},
    });
    manifest("Model", name, spec)
}

fn last_call(server: &ModelServer) -> (String, String) {
    let seen = server.requests().pop().unwrap();
    assert_eq!(seen.body["top_p"], 0.25);
    (seen.model, seen.key.unwrap())
}

#[test]
fn a_conversation_uses_the_model_that_it_names_or_else_its_atespaces() {
    let (rig, server) = (Rig::new(), ModelServer::start(|_| Answer::text("hi")));
    let secret = manifest("Secret", "keys", json!({"MY_KEY": "from-the-secret\n"}));
    apply(&rig, &[], &[model("default", &server), model("other", &server), secret]);
    let turn = |flags: &[&str]| {
        assert_eq!(rig.ax(&[&["exec", "--conversation", "c", "--input", "go"], flags].concat()), "hi");
        last_call(&server)
    };
    assert_eq!(turn(&[]), ("default".into(), "from-the-secret".into()));
    assert_eq!([turn(&["--model", "other"]).0, turn(&[]).0], ["other", "other"]);
    assert!(!rig.ax(&["export", "conversation/c"]).contains("from-the-secret"));
    assert!(rig.refused(&["exec", "--model", "absent", "--input", "go"]).contains("model \"absent\" not found"));
}

#[test]
fn the_owners_variable_stands_in_for_a_missing_secret() {
    let (mut rig, server) = (Rig::new(), ModelServer::start(|_| Answer::text("hi")));
    apply(&rig, &[], &[model("only", &server)]);
    assert!(rig.refused(&["exec", "--input", "go"]).contains("apply it, or set MY_KEY"));
    rig.env.push(("MY_KEY", "from-the-variable".into()));
    rig.ax(&["exec", "--input", "go"]);
    assert_eq!(last_call(&server).1, "from-the-variable");
}

#[test]
fn a_turn_whose_secret_is_gone_waits_until_it_is_applied_again() {
    let (rig, server) = (Rig::new(), ModelServer::script(vec![Answer::bash("true"), Answer::text("done")]));
    let secret = |value: &str| manifest("Secret", "keys", json!({"MY_KEY": value}));
    apply(&rig, &[], &[model("only", &server), secret("old")]);
    assert_eq!(rig.run(&["exec", "--conversation", "c", "--input", "go"]).code, 3);
    rig.ax(&["delete", "secret/keys"]);
    rig.run(&["approve", "conversation/c"]);
    assert_eq!(rig.status("conversation/c")["reason"], "CredentialMissing");
    apply(&rig, &[], &[secret("new")]);
    rig.ax(&["wait", "conversation/c"]);
    assert_eq!(last_call(&server).1, "new");
}
