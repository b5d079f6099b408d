//! Finds the fields of a request that the protocol does not have, which a protobuf decoder would drop in silence.

use prost::bytes::Bytes;
use prost_reflect::{DynamicMessage, MessageDescriptor, ReflectMessage, Value};

use crate::POOL;

/// Only the server sets a status, so whatever a client sends in one is dropped, as in a manifest.
const STATUS: &str = "ax.v1alpha1.TaskStatus";

/// The message type that an RPC takes.
#[derive(Clone)]
pub struct RequestType(MessageDescriptor);

impl RequestType {
    /// Looks up the RPC at `path`, which is `/SERVICE/METHOD`.
    pub fn of(path: &str) -> Option<Self> {
        let (service, method) = path.strip_prefix('/')?.split_once('/')?;
        let method = POOL.get_service_by_name(service)?.methods().find(|known| known.name() == method)?;
        Some(Self(method.input()))
    }

    /// Refuses a message with an unknown field. One that cannot be decoded at all is left to its handler.
    pub fn check(&self, message: Bytes) -> Result<(), String> {
        let Some((path, field)) = DynamicMessage::decode(self.0.clone(), message).ok().and_then(|read| find(&read))
        else {
            return Ok(());
        };
        Err(format!(
            "unknown field {field} in {}{path}; leave it out, or use a server that is as new as this client",
            self.0.name()
        ))
    }
}

/// Returns the path to the first message that has an unknown field, and that field's number.
fn find(message: &DynamicMessage) -> Option<(String, u32)> {
    if message.descriptor().full_name() == STATUS {
        return None;
    }
    if let Some(field) = message.unknown_fields().next() {
        return Some((String::new(), field.number()));
    }
    message
        .fields()
        .find_map(|(field, value)| find_in(value).map(|(path, number)| (format!(".{}{path}", field.name()), number)))
}

fn find_in(value: &Value) -> Option<(String, u32)> {
    match value {
        Value::Message(message) => find(message),
        Value::List(items) => (items.iter().enumerate())
            .find_map(|(index, item)| find_in(item).map(|(path, number)| (format!("[{index}]{path}"), number))),
        Value::Map(entries) => entries.values().find_map(find_in),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rpc_refuses_a_field_that_it_does_not_have() {
        let field_999 = Bytes::from_static(&[0xb8, 0x3e, 1]);
        for service in POOL.services() {
            for method in service.methods() {
                let request = RequestType::of(&format!("/{}/{}", service.full_name(), method.name())).unwrap();
                assert_eq!(request.check(Bytes::new()), Ok(()));
                assert!(request.check(field_999.clone()).unwrap_err().starts_with("unknown field 999 in "));
            }
        }
    }
}
