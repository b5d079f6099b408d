//! Authentication, roles and quotas. Most tests are the Python ones beside this file.

use std::fs;
use std::process::Command;

use ax_scripted::registry::{Layer, Registry, TestImage};
use ax_scripted::{Answer, ModelServer, Provider};
use serde_json::{Value, json};

use crate::egress::web::Web;
use crate::manifests::manifest;
use crate::prepared::{clones, serve_app};
use crate::rig::{Done, Rig, finish, repository};

fn pytest(file: &str) {
    let model = ModelServer::start(|_| Answer::text("done"));
    let status = Command::new(repository(".cache/python/bin/python"))
        .args(["-B", "-m", "pytest", "--quiet", "--tb=short", "-p", "no:cacheprovider", file])
        .current_dir(repository("crates/ax/tests/e2e/access"))
        .env("AX", env!("CARGO_BIN_EXE_ax"))
        .env("PYTHONPATH", std::env::join_paths(["sdk/python/src", "sdk/python/tests"].map(repository)).unwrap())
        .envs(model.env(Provider::OpenAi))
        .status();
    assert!(status.unwrap().success());
}

#[test]
fn every_rpc_and_route_refuses_those_without_the_role() {
    pytest("test_walk.py");
}

#[test]
fn callers_prove_who_they_are() {
    pytest("test_callers.py");
}

#[test]
fn clients_reach_a_server_through_a_proxy() {
    pytest("test_proxy.py");
}

#[test]
fn atespaces_keep_to_their_quotas() {
    pytest("test_quotas.py");
}

/// Serves with `config`, and with an admin for each of the atespaces `a` and `b`.
fn serve_tenants(rig: &mut Rig, mut config: Value) -> String {
    let token = |name: &str| json!({"name": name, "file": rig.write(name, name.repeat(20))});
    let role = |name: &str| json!({"role": "admin", "atespaces": [name], "subjects": [format!("token:{name}")]});
    config["auth"] = json!({"tokens": [token("a"), token("b")], "roles": [role("a"), role("b")]});
    rig.configure(&config.to_string());
    rig.serve()
}

fn as_tenant(rig: &Rig, address: &str, name: &str, arguments: &[&str]) -> Done {
    let mut command = rig.command(&[&["--server", address, "-a", name], arguments].concat());
    finish(command.env("AX_TOKEN", name.repeat(20)).spawn().unwrap())
}

#[test]
fn a_private_image_in_the_cache_is_served_to_no_tenant() {
    let (mut rig, registry) = (Rig::new(), Registry::start_with_login());
    let image = TestImage::busybox().layer(Layer::new().file("etc/edition", "private"));
    fs::write(rig.folder.path().join("config.json"), registry.docker_config()).unwrap();
    rig.env.push(("DOCKER_CONFIG", rig.folder.path().display().to_string()));
    let address = serve_tenants(&mut rig, json!({"sandbox": {"open_registries": [registry.address()]}}));
    let references = [registry.push("agent:1", &image), format!("{}/agent@{}", registry.address(), image.digest())];
    for reference in references {
        let run = ["run", "--image", &reference, "--", "cat", "/etc/edition"];
        assert_eq!(rig.ax(&[&["-a", "a"], &run[..]].concat()), "private");
        for tenant in ["a", "b"] {
            let done = as_tenant(&rig, &address, tenant, &run);
            assert!(done.out.is_empty() && done.err.contains("ImagePullFailed"), "{done:?}");
        }
    }
}

#[test]
fn a_private_clone_and_its_secret_stay_in_their_atespace() {
    let mut web = Web::new();
    let url = serve_app(&web, "Bearer s3cret");
    let egress = json!({"nameserver": web.nameserver.address.to_string(), "private_networks": ["127.0.0.0/8"]});
    let address = serve_tenants(&mut web.rig, json!({"egress": egress}));
    let commit = crate::prepared::host(&web.rig, "git -C app rev-parse HEAD");
    let header = json!({"name": "Authorization", "prefix": "Bearer ", "secretKeyRef": {"name": "s", "key": "k"}});
    let rule = json!({"host": "a.site.test", "port": web.site.port, "headers": [header]});
    let workspace = json!({"git": [{"repo": url, "dir": ".", "ref": commit}], "setup": {"gateway": {"name": "g"}}});
    let clone = |tenant: &str, secret: &str| {
        let items = [
            manifest("Secret", &format!("{tenant}/{secret}"), json!({"k": "s3cret"})),
            manifest("Gateway", &format!("{tenant}/g"), json!({"egress": {"allowlist": {"hosts": [rule]}}})),
            manifest("Workspace", &format!("{tenant}/w"), workspace.clone()),
        ];
        web.rig.write("all.json", json!({"items": items}).to_string());
        let applied = as_tenant(&web.rig, &address, tenant, &["apply", "-f", "all.json"]);
        assert_eq!(applied.code, 0, "{applied:?}");
        as_tenant(&web.rig, &address, tenant, &["run", "-w", "w", "--", "cat", "a"])
    };
    let first = clone("a", "s");
    assert_eq!(first.out, "two", "{first:?}");
    let second = clone("b", "unrelated");
    assert_eq!((second.code, second.out.as_str(), clones(&web)), (125, "", 1), "{second:?}");
    assert_eq!((clone("b", "s").out.as_str(), clones(&web)), ("two", 2));
}
