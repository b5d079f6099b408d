use std::collections::BTreeMap;
use std::fs;

use ax_core::message::{Content, Signature, ToolCall};
use rusqlite::params;
use serde_json::json;
use tempfile::TempDir;

use super::*;

struct Log {
    database: Connection,
    path: PathBuf,
    folder: TempDir,
}

impl Log {
    fn new(seq: &str, setup: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("log 100%?#.sqlite");
        let database = Connection::open(&path).unwrap();
        let schema = format!(
            "PRAGMA synchronous = OFF; {setup};
             CREATE TABLE conversation_log (conversation_id TEXT NOT NULL, {seq} INTEGER NOT NULL,
                                            payload TEXT NOT NULL, PRIMARY KEY (conversation_id, {seq}))"
        );
        database.execute_batch(&schema).unwrap();
        Self { database, path, folder }
    }

    fn add(&self, id: &str, seq: u32, payload: &Value) {
        let row = params![id, seq, payload.to_string()];
        self.database.execute("INSERT INTO conversation_log VALUES (?, ?, ?)", row).unwrap();
    }
}

fn text(role: &str, text: &str) -> Value {
    json!({"role": role, "content": {"text": {"text": text}}})
}

fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

#[test]
fn events_get_their_agent_and_times_from_the_execution_log() {
    let log = Log::new(
        "seq",
        r#"CREATE TABLE execution_log (exec_id TEXT NOT NULL, payload TEXT NOT NULL, timestamp DATETIME NOT NULL);
           INSERT INTO execution_log VALUES
             ('e', '{"agent_id": "__planner", "agent_config": "e30=", "timestamp": "2026-05-20T10:00:00.5Z"}', ''),
             ('e', '{"torn', ''),
             ('e', '{"agent_id": "__planner", "state": "STATE_COMPLETED", "timestamp": "2026-05-20T10:00:09Z"}', '')"#,
    );
    let call = json!({"id": "1", "signature": "c2ln", "function_call": {"name": "f", "arguments": {"n": 3}}});
    let messages = json!([text("user", "hi"), {"role": "user"}, {"role": "model", "content": {"tool_call": call}}]);
    log.add("b", 2, &json!({"exec_id": "e", "state": "STATE_COMPLETED"}));
    log.add("b", 1, &json!({"exec_id": "e", "state": "STATE_PENDING", "messages": messages, "new_field": 1}));
    log.add("a", 1, &json!({"exec_id": "never ran", "state": "STATE_PENDING"}));

    let call = Content::ToolCall(ToolCall { id: "1".into(), name: "f".into(), arguments: json!({"n": 3}) });
    let signature = Some(Signature::new("google", "c2ln"));
    let first = Event {
        seq: 1,
        exec_id: "e".into(),
        agent: "__planner".into(),
        config: b"{}".into(),
        time: "2026-05-20T10:00:00.5Z".parse().ok(),
        messages: vec![Message::text("user", "hi"), Message { signature, ..Message::new("model", call) }],
        completed: false,
    };
    let time = "2026-05-20T10:00:09Z".parse().ok();
    let last = Event { seq: 2, time, messages: Vec::new(), completed: true, ..first.clone() };
    let [a, b] = read(&log.path).unwrap().try_into().unwrap();
    assert_eq!((&*a.id, &*a.events[0].agent, a.events[0].time), ("a", "", None));
    assert_eq!(b, Conversation { id: "b".into(), events: vec![first, last] });
}

#[test]
fn a_harness_log_is_read_under_either_name_of_its_counter() {
    for seq in ["seq", "step"] {
        let log = Log::new(seq, "");
        log.add(
            "c",
            1,
            &json!({seq: 1, "harness_id": "h", "harness_config": {"a": 1}, "messages": [text("user", "hi")]}),
        );
        log.add("c", 2, &json!({seq: 2, "state": "STATE_COMPLETED"}));
        let [first, last] = read(&log.path).unwrap().remove(0).events.try_into().unwrap();
        assert_eq!((&*first.agent, &*first.config), ("h", &br#"{"a":1}"#[..]));
        assert_eq!(first.messages, [Message::text("user", "hi")]);
        assert_eq!((last.seq, &*last.agent, last.completed), (2, "h", true));
    }
}

#[test]
fn reading_leaves_the_folder_as_it_was() {
    let check = |folder: &Path, path: &Path| {
        let before = contents(folder);
        assert!(is_legacy(path));
        assert_eq!(read(path).unwrap().len(), 1);
        assert!(contents(folder) == before, "now {:?}", contents(folder).keys());
    };
    for mode in ["DELETE", "WAL"] {
        let log = Log::new("seq", &format!("PRAGMA journal_mode = {mode}"));
        log.add("c", 1, &json!({}));
        // What a crash would leave: in WAL mode, nothing has reached the main file yet.
        let crashed = tempfile::tempdir().unwrap();
        let copy = |path: &Path| crashed.path().join(path.file_name().unwrap());
        contents(log.folder.path()).iter().for_each(|(path, bytes)| fs::write(copy(path), bytes).unwrap());
        check(crashed.path(), &copy(&log.path));
        drop(log.database);
        check(log.folder.path(), &log.path);
    }
}

#[test]
fn a_log_in_the_middle_of_a_write_is_recognised_but_not_read() {
    let log = Log::new("seq", "");
    log.database.execute_batch("BEGIN").unwrap();
    log.add("c", 1, &json!({}));
    assert!(is_legacy(&log.path));
    assert!(read(&log.path).unwrap_err().to_string().contains("stop AX"));
}

#[test]
fn an_unreadable_event_is_named() {
    for payload in [json!({"messages": 5}), json!({"messages": [{"content": {"hologram": {}}}]}), json!({"steps": []})]
    {
        let log = Log::new("seq", "");
        log.add("c", 7, &payload);
        assert!(read(&log.path).unwrap_err().to_string().contains(r#"event 7 of conversation "c": "#), "{payload}");
    }
}

#[test]
fn other_files_are_not_taken_for_a_log() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    fs::write(path("empty"), "").unwrap();
    fs::write(path("text"), "{}\n".repeat(100)).unwrap();
    Connection::open(path("other")).unwrap().execute_batch("CREATE TABLE events (payload)").unwrap();
    let before = contents(folder.path());
    for name in ["empty", "text", "other", "missing", "."] {
        assert!(!is_legacy(&path(name)) && read(&path(name)).is_err(), "{name}");
    }
    assert_eq!(contents(folder.path()), before);
}
