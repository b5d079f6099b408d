//! Snapshots in a bucket, and the way there from one machine.

use std::fs;

use ax_scripted::{S3Server, Site};
use serde_json::json;

use super::{Node, Stores, start};
use crate::manifests::{apply, manifest};
use crate::rig::{Rig, finish, until};

const MIB: u64 = 1 << 20;

fn noise(seed: u8, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

fn cached_bytes(node: &Node) -> u64 {
    let folder = fs::read_dir(node.own.home().join("configs")).unwrap().next().unwrap().unwrap().path();
    fs::read_dir(folder.join("scratch/snapshots/cache"))
        .unwrap()
        .map(|pack| pack.unwrap().metadata().unwrap().len())
        .sum()
}

#[test]
fn a_bucket_gets_few_requests_outlasts_an_outage_and_is_collected() {
    let stores = Stores::new();
    let mut config = stores.config("worker");
    config["snapshots"]["s3"]["cache_size"] = "3Mi".into();
    let [api, worker] = start([stores.node("api", "api"), Node::new("worker", &config)]);
    let send = |name: &str| api.ax(&["run", "--name", name, "--dir", name, "--", "sh", "-c", "cat * | wc -c"]);
    for (name, seed) in [("a", 1), ("b", 2), ("c", 3)] {
        noise(seed, 2 << 20)
            .chunks(4096)
            .enumerate()
            .for_each(|(index, bytes)| _ = api.write(&format!("{name}/{index}"), bytes));
        assert_eq!(send(name), "2097152");
    }
    assert_eq!(stores.objects().iter().filter(|size| **size > 1000).count(), 3);
    assert!((2 * MIB..=3 * MIB).contains(&cached_bytes(&worker)));

    stores.to_bucket.set_cut(true);
    let client = api.spawn(&["run", "--name", "stalled", "--", "sh", "-c", "echo written > f"]);
    until(|| worker.messages().contains("the store of snapshots is away").then_some(()));
    assert_eq!(api.status("stalled")["phase"], "Running");
    stores.to_bucket.set_cut(false);
    assert_eq!(finish(client).code, 0);
    assert!(api.ax(&["diff", "stalled"]).contains("+written"));

    api.ax(&["delete", "a", "b"]);
    worker.ax(&["gc"]);
    assert!((2 * MIB..3 * MIB).contains(&stores.objects().iter().sum()));
    // The other server must not believe that it has these files still.
    assert_eq!(send("a"), "2097152");
    assert_eq!(api.ax(&["ssh", "c", "--at", "1", "--", "sh", "-c", "cat * | wc -c"]), "2097152");
}

#[test]
fn history_that_one_server_thins_leaves_the_bucket_and_the_caches_while_another_runs_the_sandbox() {
    let stores = Stores::new();
    let [api, worker] = start([stores.node("api", "api"), stores.node("worker", "worker")]);
    api.ax(&["create", "sandbox", "s"]);
    let at = [0, 1, 2, 3].map(|number| {
        api.ax(&["ssh", "s", "--", "sh", "-c", &format!("head -c 1M /dev/urandom > data; echo {number} > step")]);
        api.events("s", "files_changed").pop().unwrap()["seq"].to_string()
    });
    api.ax(&["fork", "s", "--at", &at[1], "--name", "fork"]);
    assert_eq!(api.ax(&["gc", "--keep-history", "1"]), "sandbox/s thinned by 2 steps");
    assert_eq!(stores.objects().iter().sum::<u64>() / MIB, 2);
    until(|| (cached_bytes(&worker) < 3 * MIB).then_some(()));
    assert!(worker.refused(&["fork", "s", "--at", &at[2]]).contains("history was thinned"));
    assert_eq!(["fork", "s"].map(|run| api.ax(&["ssh", run, "--", "cat", "step"])), ["1", "3"]);
    assert_eq!(api.json(&["df"])["snapshots"]["bytes"].as_u64().unwrap() / MIB, 2);
    assert!(api.refused(&["backup", "copy"]).contains("for PostgreSQL, back up the database"));
}

#[test]
fn servers_go_on_writing_and_reusing_files_while_either_collects() {
    let stores = Stores::new();
    let nodes = start([stores.node("one", "both"), stores.node("two", "both")]);
    std::thread::scope(|scope| {
        for (node, own) in nodes.iter().zip(["a", "b"]) {
            scope.spawn(move || {
                node.write("project/shared", noise(1, 300_000));
                // Each round makes garbage of the very files that the other server is about to use.
                for round in 0..6 {
                    let name = format!("{own}{round}");
                    node.ax(&["run", "--name", &name, "--dir", "project", "--", "sh", "-c", "seq 50000 > counted"]);
                    node.ax(&["gc"]);
                    node.ax(&["cp", &format!("{name}:/workspace"), &name]);
                    let read = |file| fs::read(node.work().join(&name).join(file)).unwrap();
                    assert!(read("shared") == noise(1, 300_000) && read("counted").ends_with(b"\n50000\n"));
                    node.ax(&["delete", &name]);
                }
            });
        }
    });
    nodes[0].ax(&["gc"]);
    assert!(stores.objects().iter().sum::<u64>() < 1000);
}

#[test]
fn one_command_moves_a_machines_runs_files_and_secrets_into_a_cluster() {
    let (stores, site, mut old) = (Stores::new(), Site::start(), Rig::on_sqlite());
    old.env.extend(S3Server::ENV.map(|(name, value)| (name, value.into())));
    let header = json!({"name": "Authorization", "secretKeyRef": {"name": "s", "key": "token"}});
    let rule = json!({"host": "host.ax.internal", "port": site.port, "headers": [header]});
    let secret = json!({"apiVersion": "ax.io/v1alpha1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"token": "t0ken"}});
    apply(&old, &[], &[secret, manifest("Gateway", "g", json!({"egress": {"allowlist": {"hosts": [rule]}}}))]);
    old.ax(&["run", "--name", "source", "--", "sh", "-c", "echo one >> f"]);
    old.ax(&["fork", "source", "--name", "fork"]);
    old.ax(&["wait", "fork"]);
    old.ax(&["delete", "source"]);
    let (log, patch) = (old.log("fork"), old.ax(&["diff", "fork"]));

    let node = stores.node("node", "both");
    let target = node.own.folder.path().join("ax.yaml").display().to_string();
    assert!(old.refused(&["migrate", "--to", &target]).contains("ax daemon stop"));
    old.ax(&["daemon", "stop"]);
    assert!(old.ax(&["migrate", "--to", &target]).starts_with("Copied"));
    assert!(old.refused(&["migrate", "--to", &target]).contains("holds runs or resources already"));

    let node = node.started();
    assert_eq!((node.log("fork"), node.ax(&["diff", "fork"])), (log.clone(), patch));
    node.ax(&["run", "--gateway", "g", "--", "curl", "-s", &format!("http://host.ax.internal:{}/", site.port)]);
    assert_eq!(site.visits()[0].headers["authorization"], "t0ken");
    assert_eq!(old.log("fork"), log);
}

#[test]
fn a_server_starts_although_its_first_request_to_the_bucket_hangs() {
    let stores = Stores::new();
    stores.to_bucket.withhold_next_answer();
    assert_eq!(stores.node("node", "both").started().ax(&["run", "--", "sh", "-c", "echo one > f; cat f"]), "one");
}

#[test]
fn a_server_that_is_alone_needs_only_a_dsn_and_can_move_its_files_later() {
    let (stores, mut rig) = (Stores::new(), Rig::on_sqlite());
    rig.env.extend(S3Server::ENV.map(|(name, value)| (name, value.into())));
    let alone = json!({"eventlog": stores.config("node")["eventlog"]}).to_string();
    rig.write("ax.yaml", &alone);
    assert!(rig.refused(&["get"]).contains("pass --config"));
    rig.configure(&alone);
    rig.ax(&["run", "--name", "t", "--", "sh", "-c", "echo one > f"]);
    rig.crash();
    assert_eq!(rig.status("t")["phase"], "Completed");
    rig.ax(&["daemon", "stop"]);

    assert!(stores.node("node", "both").refusal().contains("move them with `ax migrate`"));
    let node = stores.node("node", "both");
    rig.ax(&["migrate", "--to", &node.own.folder.path().join("ax.yaml").display().to_string()]);
    assert!(node.started().ax(&["diff", "t"]).contains("+one"));
}

#[test]
fn a_collection_keeps_what_a_server_logs_after_the_marking_and_before_it_leaves() {
    let stores = Stores::new();
    let node = Node::new("one", &stores.config("one")).started();
    node.ax(&["run", "--name", "t", "--", "sh", "-c", "echo kept > f"]);
    // SQL plays the other server, which has stored the Task's files and has yet to log them.
    stores.query(
        "CREATE TABLE unlogged AS SELECT * FROM ax.snapshots; DELETE FROM ax.snapshots;
         INSERT INTO ax.servers SELECT gen_random_uuid(), 'other', false, false, now() + '1h', body FROM ax.servers",
    );
    let collecting = node.spawn(&["gc"]);
    until(|| (stores.query("SELECT count(*) FROM ax.collection") == "1").then_some(()));
    stores
        .query("INSERT INTO ax.barriers SELECT c.id, s.id FROM ax.collection c, ax.servers s WHERE instance = 'other'");
    until(|| (stores.query("SELECT is_sealing FROM ax.collection") == "t").then_some(()));
    stores.query("INSERT INTO ax.snapshots SELECT * FROM unlogged; DELETE FROM ax.servers WHERE instance = 'other'");
    assert_eq!(finish(collecting).code, 0);

    node.ax(&["cp", "t:f", "out"]);
    assert_eq!(fs::read_to_string(node.work().join("out")).unwrap(), "kept\n");
}
