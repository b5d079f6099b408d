//! Real clients get through each kind of rule what they get from the same server directly.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use ax_scripted::Nameserver;
use ax_scripted::registry::{Layer, Registry, TestImage};
use serde_json::{Value, json};

use crate::manifests::{apply, manifest};
use crate::rig::{Rig, repository, until};

/// The files that `prepare.sh` makes, as a tar.
static FILES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let source = repository("crates/ax/tests/e2e/egress/parity");
    shell(folder.path(), &format!("cp {}/*.* . && bash prepare.sh >&2 && tar c .", source.display()))
});

/// What the clients get from a server in their own sandbox, with no gateway between.
static DIRECT: LazyLock<BTreeMap<String, String>> = LazyLock::new(|| {
    let outcomes = Stage::new().run_clients(&["--allow", "unused.test"], "", "");
    let failed: Vec<_> = outcomes.iter().filter(|(_, outcome)| !outcome.starts_with("exit 0\n")).collect();
    assert!(failed.is_empty() && outcomes.len() > 70, "{failed:#?}");
    outcomes
});

fn shell(folder: &Path, script: &str) -> Vec<u8> {
    let mut command = Command::new("bash");
    command.args(["-ec", script]).current_dir(folder).env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin");
    let done = command.output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    done.stdout
}

/// A rig that has the files, trusts their authority, and resolves `a.site.test` to loopback.
struct Stage {
    rig: Rig,
    servers: Vec<Child>,
    _nameserver: Nameserver,
}

impl Stage {
    fn new() -> Self {
        let (mut rig, nameserver) = (Rig::new(), Nameserver::start());
        fs::write(rig.folder.path().join("files.tar"), &*FILES).unwrap();
        shell(&rig.work(), "tar xf ../files.tar");
        rig.env.push(("SSL_CERT_FILE", rig.work().join("root.pem").display().to_string()));
        rig.configure(&format!("egress: {{nameserver: \"{}\"}}", nameserver.address));
        Self { rig, servers: Vec::new(), _nameserver: nameserver }
    }

    /// Starts one of the servers on the host, and returns each of its ports as `a.site.test:PORT`.
    fn serve(&mut self, program: &str) -> Vec<String> {
        let mut python = Command::new(repository(".cache/python/bin/python"));
        python.arg(program).current_dir(self.rig.work()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut server = python.spawn().unwrap();
        let line = BufReader::new(server.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
        self.servers.push(server);
        line.split(' ').map(|port| format!("a.site.test:{port}")).collect()
    }

    /// What each client got from `host`, but for those that `left_out` matches. Whatever they ask for is approved.
    fn run_clients(&self, flags: &[&str], host: &str, left_out: &str) -> BTreeMap<String, String> {
        let (rig, command) = (&self.rig, ["--", "bash", "clients.sh", host, left_out]);
        rig.ax(&[&["run", "-d", "--name", "t", "--dir", "."], flags, &command].concat());
        // A wait ends at each question. Each client has a time limit of its own.
        loop {
            match rig.command(&["wait", "t"]).output().unwrap().status.code() {
                Some(3) => drop(rig.ax(&["approve", "t"])),
                code => break assert_eq!(code, Some(0), "{}", rig.status("t")),
            }
        }
        let printed = rig.ax(&["logs", "t"]);
        let parts = printed.split("=== ").filter_map(|part| part.split_once(": "));
        parts.map(|(name, outcome)| (name.into(), format!("{}\n", outcome.trim_end()))).collect()
    }

    /// Applies the Gateway `g`, with one rule for the host.
    fn allow(&self, mut rule: Value) {
        rule["host"] = "a.site.test".into();
        let gateway = manifest("Gateway", "g", json!({"egress": {"allowlist": {"hosts": [rule]}}}));
        apply(&self.rig, &[], &[manifest("Secret", "s", json!({"key": "key-7f3a91"})), gateway]);
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.servers.iter_mut().for_each(|server| drop(server.kill().and_then(|()| server.wait())));
    }
}

fn credential() -> Value {
    json!([{"name": "X-Key", "secretKeyRef": {"name": "s", "key": "key"}}])
}

fn compare(rule: Value, flags: &[&str], left_out: &str) {
    let (direct, mut stage) = (&*DIRECT, Stage::new());
    let host = stage.serve("server.py").remove(0);
    stage.allow(rule);
    let through = stage.run_clients(&[&["--gateway", "g"], flags].concat(), &host, left_out);
    let differing = through.iter().filter(|(name, outcome)| direct[*name] != **outcome);
    let report: String = differing
        .map(|(name, outcome)| {
            format!("{name}, directly: {:.1500}\n{name}, through it: {outcome:.1500}\n", direct[name])
        })
        .collect();
    assert!(report.is_empty(), "{report}");
    assert!(through.len() == direct.len() || (!left_out.is_empty() && through.contains_key("npm")), "{through:?}");
}

#[test]
fn clients_work_through_a_rule_for_the_host() {
    compare(json!({}), &[], "");
}

#[test]
fn clients_work_through_a_rule_for_methods_and_all_paths() {
    compare(json!({"methods": ["GET", "HEAD", "POST", "PUT", "PROPFIND"], "paths": ["/*"]}), &[], "");
}

#[test]
fn clients_work_through_a_rule_for_some_paths() {
    compare(json!({"paths": ["/t/*"]}), &[], "");
}

#[test]
fn clients_work_through_a_rule_with_a_credential() {
    compare(json!({"headers": credential()}), &[], "");
}

/// Where a request may have to wait, a client that has stopped sending is taken to have left.
#[test]
fn clients_work_through_a_rule_with_an_approval() {
    compare(json!({"approval": "required"}), &[], "half-close");
}

#[test]
fn clients_work_while_their_requests_are_recorded_for_replay() {
    compare(json!({"paths": ["/t/*"]}), &["--recovery", "replay"], "half-close");
}

#[test]
fn grpc_gets_its_credential_and_is_held_to_its_paths() {
    let mut stage = Stage::new();
    let (ports, venv) = (stage.serve("grpc_peer.py"), repository(".cache/python").canonicalize().unwrap());
    let run =
        ["run", "--dir", ".", "--gateway", "g", "--mount", venv.to_str().unwrap(), "--", "python", "grpc_peer.py"];
    let call = || stage.rig.ax(&[&run[..], &[&ports[0], &ports[1]]].concat()) + "\n";
    stage.allow(json!({}));
    assert_eq!(call(), "ONE\nkey=none none\nNOT_FOUND\nUNIMPLEMENTED\nTWO\n".repeat(2));
    stage.allow(json!({"paths": ["/t.T/*"], "headers": credential()}));
    assert_eq!(call(), "ONE\nkey=********** **********\nNOT_FOUND\nPERMISSION_DENIED\nTWO\n".repeat(2));

    stage.rig.ax(&[&["run", "-d", "--name", "held"], &run[1..], &[&ports[0], "hold"]].concat());
    stage.rig.until_printed("held", "ONE");
    stage.allow(json!({"paths": ["/t.T/Key"]}));
    stage.rig.until_printed("held", "UNAVAILABLE");
}

#[test]
fn a_replay_asks_before_it_sends_a_grpc_call_again() {
    let mut stage = Stage::new();
    let (ports, venv) = (stage.serve("grpc_peer.py"), repository(".cache/python").canonicalize().unwrap());
    stage.allow(json!({"paths": ["/t.T/*"]}));
    let run = ["run", "-d", "--name", "t", "--recovery", "replay", "--dir", ".", "--gateway", "g", "--mount"];
    let rig = &stage.rig;
    rig.ax(&[&run[..], &[venv.to_str().unwrap(), "--", "python", "grpc_peer.py", &ports[0], "hold"]].concat());
    rig.until_printed("t", "ONE");
    rig.crash();
    let question = until(|| rig.status("t")["pendingApproval"]["action"].as_str().map(str::to_owned));
    assert!(question.starts_with(&format!("Connect to {} again?", ports[0])), "{question}");
    let replies = || rig.ax(&["logs", "t"]).matches("ONE").count();
    assert_eq!(replies(), 1);
    rig.ax(&["approve", "t"]);
    until(|| (replies() == 2).then_some(()));
}

#[test]
fn a_remote_agent_is_reached_over_tls_only_under_a_name_that_its_certificate_has() {
    let mut stage = Stage::new();
    let port = stage.serve("grpc_peer.py")[0].replace("a.site.test:", "");
    let agent = |id: &str, host: &str| json!({"id": id, "address": format!("https://{host}:{port}")});
    let agents = [agent("right", "localhost"), agent("wrong", "127.0.0.1")];
    stage.rig.configure(&json!({"registry": {"remote_agents": agents}}).to_string());
    // The server is no agent, which it can say only once TLS is up.
    assert!(stage.rig.refused(&["exec", "--agent", "right", "--input", "hi"]).contains("does not serve this call"));
    let mut client = stage.rig.spawn(&["exec", "--conversation", "c", "--agent", "wrong", "--input", "hi"]);
    until(|| stage.rig.run(&["events", "conversation/c", "-o", "json"]).out.contains("certificate").then_some(()));
    client.kill().and_then(|()| client.wait()).unwrap();
}

#[test]
fn a_server_in_the_sandbox_is_reached_by_each_of_its_names() {
    let script = "python3 -m http.server 8000 2>/dev/null & until curl -so/dev/null localhost:8000; do sleep .05; done
                  for name in 0.0.0.0 127.0.0.2 app.localhost $(hostname); do curl -fsSo/dev/null $name:8000 || exit; done";
    Rig::new().ax(&["run", "--allow", "unused.test", "--", "sh", "-c", script]);
}

#[test]
fn the_trust_stores_of_an_image_and_of_a_mounted_jdk_gain_the_gateway_and_keep_their_own() {
    let (stage, registry) = (Stage::new(), Registry::start());
    let (rig, work) = (&stage.rig, stage.rig.work());
    let without_password = "-J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE -J-Dkeystore.pkcs12.macAlgorithm=NONE";
    let import = "keytool -importcert -noprompt -alias own -file server.pem -storepass changeit -keystore";
    shell(&work, &format!("{import} jks -storetype JKS; mkdir -p jdk/lib/security"));
    shell(&work, &format!("{import} jdk/lib/security/cacerts -storetype PKCS12 {without_password}"));
    let (own, jks) = (fs::read_to_string(work.join("server.pem")).unwrap(), fs::read(work.join("jks")).unwrap());
    let (pem_store, java_store) = ("/etc/ssl/certs/ca-certificates.crt", "/opt/java/openjdk/lib/security/cacerts");
    let layer = Layer::new().file(&pem_store[1..], &own).file(&java_store[1..], jks);
    let (image, jdk) = (registry.push("jdk:1", &TestImage::busybox().layer(layer)), work.join("jdk"));
    let jdk = jdk.to_str().unwrap();
    // The last step is what update-ca-certificates does.
    let script = format!(
        "cp {pem_store} $SSL_CERT_FILE /usr/local/share/ca-certificates/* . && cp {java_store} jks &&
         cp {jdk}/lib/security/cacerts pkcs12 && cp {pem_store} {pem_store}.new && mv {pem_store}.new {pem_store}"
    );
    rig.ax(&[
        "run",
        "--name",
        "t",
        "--image",
        &image,
        "--mount",
        jdk,
        "--allow",
        "unused.test",
        "--",
        "sh",
        "-c",
        &script,
    ]);
    rig.ax(&["cp", "t:/workspace", "got"]);
    let read = |name: &str| fs::read_to_string(work.join("got").join(name)).unwrap();
    for store in ["ca-certificates.crt", "ca-bundle.crt"].map(read) {
        assert!(store.contains(&own) && store.contains(&read("ax-gateway.crt")), "{store}");
    }
    for store in ["jks", "pkcs12"] {
        let listed = shell(&work, &format!("keytool -list -v -storepass changeit -keystore got/{store} | grep ^Owner"));
        let listed = String::from_utf8(listed).unwrap();
        assert!(["CN=site", "CN=parity", "CN=ax gateway"].iter().all(|owner| listed.contains(owner)), "{listed}");
    }
}
