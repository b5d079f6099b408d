//! The rotation of the cluster's key.

use std::fs;

use ax_scripted::Site;
use serde_json::{Value, json};

use super::servers::curl;
use super::{KEY, Node, Stores, start};
use crate::manifests::{apply, manifest};
use crate::rig::until;

fn give(node: &Node, keys: &[&str]) {
    let folder = node.own.folder.path();
    fs::write(folder.join("draft"), keys.join("\n")).unwrap();
    fs::rename(folder.join("draft"), folder.join("key")).unwrap();
}

#[test]
fn the_key_is_rotated_under_a_running_task_and_the_old_one_then_opens_nothing() {
    let (stores, site, new) = (Stores::new(), Site::start(), "e".repeat(64));
    drop(stores.node("earlier", "api").started());
    stores.query(include_str!("earlier_keys.sql"));
    let [api, worker] = start([stores.node("api", "api"), stores.node("worker", "worker")]);
    let secret = |name: &str| manifest("Secret", name, json!({"token": name}));
    let gateway = |secrets: &[&str]| {
        let header = |name| json!({"name": format!("x-{name}"), "secretKeyRef": {"name": name, "key": "token"}});
        let headers = Vec::from_iter(secrets.iter().map(header));
        let rule = json!({"host": "host.ax.internal", "port": site.port, "headers": headers});
        manifest("Gateway", "g", json!({"egress": {"allowlist": {"hosts": [rule]}}}))
    };
    api.ax(&["run", "-d", "--debug", "--name", "t", "--", "sh", "-c", "echo up; exec sleep 1000"]);
    api.until_printed("t", "up");
    // Each of these requests passes from one server to the other.
    let token = || api.ax(&["ssh", "t", "--", "sh", "-c", "curl -s $AX_METADATA_URL/v1/identity/jwt?audience=ax"]);
    let accepts = |token: &str| {
        let (header, url) = (format!("Authorization: Bearer {token}"), format!("http://{}/v1/children", api.address()));
        curl(&["-H", &header, "-o", "/dev/null", "-w", "%{http_code}", &url]) == "200"
    };
    let published = || {
        let get = |name: &str| curl(&[&format!("http://{}/.well-known/{name}", api.address())]);
        (get("jwks.json").matches("\"kid\"").count(), get("spiffe-bundle.pem").matches("BEGIN").count())
    };
    let until_all = |holds: &dyn Fn(&Value) -> bool| until(|| api.workers().iter().all(holds).then_some(()));
    let (old_token, old_name) = (token(), api.workers()[0]["keyInUse"].clone());

    // A key is not used while one server lacks it, and a server keeps the key in use whatever its file says.
    give(&api, &[&new, KEY]);
    give(&worker, &[&new]);
    until(|| (published() == (2, 2) && worker.messages().contains("keeps the keys that it has")).then_some(()));
    assert!(api.workers().iter().all(|server| server["keyInUse"] == old_name) && accepts(&token()));

    give(&worker, &[&new, KEY]);
    until_all(&|server| server["keyInUse"] != old_name);
    let new_token = token();
    assert!(accepts(&old_token) && accepts(&new_token));
    assert!(api.ax(&["get", "workers", "-o", "wide"]).contains(&format!("(+{})", old_name.as_str().unwrap())));
    apply(&api, &[], &[secret("new"), gateway(&["old", "new"])]);

    [&api, &worker].into_iter().for_each(|node| give(node, &[&new]));
    until_all(&|server| server["keys"].as_array().unwrap().len() == 1);
    let sealed = "SELECT name FROM ax.settings WHERE name LIKE '%.%'
                  UNION SELECT jsonb_object_keys(value::jsonb->'sealed') FROM ax.settings WHERE name = 'keys'";
    until(|| (api.workers()[0]["keyInUse"] == stores.query(sealed)).then_some(()));
    assert_eq!((accepts(&old_token), accepts(&new_token), published()), (false, true, (1, 1)));
    assert_eq!(api.events("t", "started").len(), 1);
    assert!(stores.node("stale", "worker").refusal().contains("not the key of this database's cluster"));

    // A server that never had the old key opens the Secrets from before.
    let fresh = stores.node("fresh", "worker");
    give(&fresh, &[&new]);
    let _fresh = fresh.started();
    drop(worker);
    api.ax(&["run", "--gateway", "g", "--", "curl", "-s", &format!("http://host.ax.internal:{}/", site.port)]);
    assert_eq!(["x-old", "x-new"].map(|name| site.visits()[0].headers[name].clone()), ["old", "new"]);
}
