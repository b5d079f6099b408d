//! The spec of a child Task, which a sandbox posts, and any other manifest.
#![no_main]

use ax_config::manifest::{from_json, task_spec};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = task_spec(text);
    // What was accepted is stored as JSON, and has to be read back.
    if let Ok(manifest) = from_json(text) {
        assert_eq!(serde_json::from_value(serde_json::to_value(&manifest).unwrap()).ok(), Some(manifest));
    }
});
