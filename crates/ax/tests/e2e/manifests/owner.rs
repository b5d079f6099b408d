//! What only the server's owner may name.

use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::json;

use super::{apply, manifest, task, try_apply};
use crate::egress::web::Web;
use crate::rig::Rig;

#[test]
fn nobody_else_names_the_host_or_uses_what_does() {
    let rig = Rig::new();
    let (address, folder) = (rig.serve(), rig.write("app/a", "private").with_file_name(""));
    let as_user = ["--server", &address];
    let local = manifest("Workspace", "w", json!({"local": {"path": folder}}));
    let image = json!({"image": format!("oci:{}", folder.display())});
    for (manifest, key) in [
        (task("t", "true", json!({"mounts": [{"path": folder}]})), "spec.mounts"),
        (task("t", "true", image.clone()), "spec.image"),
        (manifest("Workspace", "w", image), "spec.image"),
        (local.clone(), "spec.local"),
        (manifest("Model", "m", json!({"baseUrl": format!("http://{address}")})), "spec.baseUrl"),
    ] {
        let done = try_apply(&rig, &as_user, &[manifest]);
        assert!(done.code == 1 && done.err.contains("only the server's owner") && done.err.contains(key), "{done:?}");
    }

    // One Task is the user's from the start, and one becomes theirs while it waits.
    let reader = |name, script| task(name, script, json!({"workspaces": [{"name": "w"}]}));
    apply(&rig, &[], &[reader("owners", "cat a"), reader("taken", "true")]);
    apply(&rig, &as_user, &[reader("users", "cat a"), reader("taken", "cat a")]);
    apply(&rig, &[], &[local]);
    assert!(rig.run(&["wait", "--all"]).out.starts_with("1 completed, 2 failed\nWorkspaceFailed (2)"));
    assert_eq!(rig.ax(&["logs", "owners"]), "private");
    for command in [["logs", "owners"], ["get", "workspace/w"], ["delete", "workspace/w"]] {
        assert!(rig.refused(&[command, as_user].concat()).contains("only the server's owner"));
    }
    assert_eq!(try_apply(&rig, &as_user, &[manifest("Workspace", "w", json!({}))]).code, 1);
}

#[test]
fn a_gateway_opens_a_private_address_only_if_the_owner_wrote_both_it_and_the_task() {
    let Web { rig, site, a, .. } = &Web::new();
    let address = rig.serve();
    let as_user = ["--server", &address];
    let gateway =
        |name, host: &str| manifest("Gateway", name, json!({"egress": {"allowlist": {"hosts": [{"host": host}]}}}));
    let fetch = |name, gateway: &str| {
        task(name, &format!("curl -fsS https://{a}/{name}"), json!({"gateway": {"name": gateway}}))
    };
    apply(rig, &as_user, &[gateway("users", "a.site.test"), fetch("by-user", "owners")]);
    apply(rig, &[], &[gateway("owners", "a.site.test"), fetch("both", "owners"), fetch("by-owner", "users")]);
    assert!(rig.run(&["wait", "--all"]).out.starts_with("1 completed, 2 failed"));
    assert_eq!(site.lines(), ["GET /both"]);
    assert!(try_apply(rig, &as_user, &[gateway("owners", "b.site.test")]).err.contains("only the server's owner"));
}

#[test]
fn a_model_reads_no_variable_for_anybody_else() {
    let (mut rig, server) = (Rig::new(), ModelServer::start(|_| Answer::text("hi")));
    rig.env.extend([("OPENAI_BASE_URL", server.base_url(Provider::OpenAi)), ("MY_KEY", "the-owners".into())]);
    let address = rig.serve();
    let as_user = ["--server", &address];
    let model =
        |name| manifest("Model", name, json!({"provider": "openai", "secretKey": {"name": "s", "key": "MY_KEY"}}));
    apply(&rig, &[], &[model("owners")]);
    apply(&rig, &as_user, &[model("users")]);
    for (model, flags) in [("owners", &as_user[..]), ("users", &as_user), ("users", &[])] {
        let refusal = rig.refused(&[&["exec", "--input", "go", "--model", model], flags].concat());
        assert!(refusal.contains("secret \"s\" not found"), "{refusal}");
    }
    assert!(server.requests().is_empty());
    rig.ax(&["exec", "--input", "go", "--model", "owners"]);
}
