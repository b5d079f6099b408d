//! The stated limits, just over their edges, with little memory for the clients and the server.

use ax_scripted::ModelServer;

use crate::models::{agent, echo, rig_for, words};
use crate::rig::Rig;

const MIB: usize = 1 << 20;

fn capped(mut rig: Rig) -> (Rig, u32) {
    rig.memory_cap = Some(512 << 20);
    rig.ax(&["daemon", "start"]);
    rig.ax(&["run", "-d", "--name", "bystander", "--", "sleep", "1000"]);
    let server = rig.server_pid();
    (rig, server)
}

fn assert_unharmed(rig: &Rig, server: u32) {
    assert_eq!((rig.server_pid(), rig.events("bystander", "started").len()), (server, 1));
}

fn padded(start: &str, length: usize) -> String {
    format!("{start}{}\n", "x".repeat(length - start.len() - 1))
}

#[test]
fn files_over_a_limit_are_refused_by_its_name() {
    let (rig, server) = capped(Rig::new());
    let task = |spec: String| format!("kind: Task\nmetadata: {{name: t}}\nspec: {spec}\n");
    let nested = |levels: usize| task(format!("{{config: {{a: {}{}}}}}", "[".repeat(levels), "]".repeat(levels)));
    let aliases: String =
        (1..30).map(|level| format!("a{level}: &a{level} [*a{0}, *a{0}, *a{0}]\n", level - 1)).collect();
    let apply: &[&str] = &["apply", "-f", "file"];
    let batch: &[&str] = &["run", "--each", "file", "--", "true"];
    for (command, content, limit) in [
        (apply, padded("#", 64 * MIB + 1), "64 MiB"),
        (apply, padded("kind: Secret\nstringData:\n  a: ", MIB + 1), "1 MiB"),
        (apply, task(format!("{{command: [{}]}}", "x".repeat(120 << 10))), "120 KiB"),
        (apply, nested(62), "64"),
        (apply, nested(24), "24"),
        (apply, "[".repeat(MIB - 1), "64"),
        (apply, format!("a0: &a0 x\n{aliases}"), "alias"),
        (apply, format!("kind: Task\nmetadata: {{labels: {{a: {}}}}}", "x".repeat(64)), "63"),
        (&["get", "--config", "file"], padded("planner:\n  system_prompt: ", MIB + 1), "1 MiB"),
        (&["run", "--each", "file", "--attempts", "1000", "--", "true"], "x\n".repeat(1001), "1000000"),
        (batch, padded("", (120 << 10) + 2), "120 KiB"),
    ] {
        rig.write("file", content);
        let error = rig.refused(command);
        assert!(error.contains(limit) && error.len() < 1000, "{limit}: {error:.1000}");
    }
    assert_eq!(rig.ax(&["get", "tasks", "-o", "name"]), "task/bystander");
    assert_unharmed(&rig, server);
}

#[test]
fn a_sandbox_over_a_limit_harms_only_itself() {
    let model = ModelServer::start(echo);
    let (rig, server) = capped(rig_for(&model));
    let requests = r#"
import zlib
def post(body, **headers):
    url = urlsplit(os.environ["OPENAI_BASE_URL"])
    connection = http.client.HTTPConnection(url.netloc)
    connection.request("POST", url.path + "/chat/completions", body, headers)
    print(connection.getresponse().read().decode())
post(b" " * (2**24 + 1))
bomb = zlib.compressobj()
post(b"".join(bomb.compress(bytes(2**20)) for _ in range(1024)) + bomb.flush(), **{"Content-Encoding": "deflate"})
"#;
    let answers = rig.ax(&words(&agent("requests", "--model openai/m", requests)));
    assert!(answers.lines().count() == 2 && answers.lines().all(|line| line.contains(" MiB")), "{answers}");

    rig.ax(&["run", "-d", "--name", "flood", "--disk", "16Mi", "--", "sh", "-c", "yes | head -c 300M; echo end"]);
    rig.ax(&["wait", "flood"]);
    let kept = rig.ax(&["logs", "flood"]);
    assert!((32 * MIB..49 * MIB).contains(&kept.len()) && kept.ends_with("end"));

    let error = rig.refused(&["run", "--", "mkdir", "-p", &"d/".repeat(257)]);
    assert!(error.contains("256"), "{error:.1000}");
    assert_unharmed(&rig, server);
}
