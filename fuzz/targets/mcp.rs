//! What an MCP server in a sandbox sends: the result of a call, and the schema of a tool.
#![no_main]

#[path = "../../crates/ax-agents/src/mcp/output.rs"]
mod output;
#[path = "../../crates/ax-agents/src/mcp/schema.rs"]
mod schema;

use serde_json::Value;

// These stand for the parts of ax-agents that would bring its HTTP and gRPC clients with them.
struct ListedTool {
    description: String,
    schema: Value,
}

mod model {
    use super::Value;

    pub struct Tool {
        pub name: String,
        pub description: String,
        pub parameters: Value,
    }

    pub struct Failure {
        pub message: String,
    }

    pub fn text_of(value: &Value) -> &str {
        value.as_str().unwrap_or_default()
    }

    pub fn items_of(value: &Value) -> &[Value] {
        value.as_array().map_or(&[], Vec::as_slice)
    }
}

mod secrets {
    pub struct Secrets;

    impl Secrets {
        pub fn redact(&self, text: &str) -> String {
            text.into()
        }

        pub fn redact_json(&self, value: super::Value) -> super::Value {
            value
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(value) = serde_json::from_slice::<Value>(bytes) else { return };
    assert!(output::ToolOutput::of(&value, &secrets::Secrets).images.len() <= 10);
    let offered = ListedTool { description: String::new(), schema: value }.offer(&Default::default()).parameters;
    assert!(offered["type"] == "object" && offered["properties"].is_object());
    // The server logs a schema, and has to read it back.
    serde_json::from_str::<Value>(&offered.to_string()).unwrap();
});
