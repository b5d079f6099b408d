//! Bytes in the log: readable where they are text, and never much larger than they are.

use serde::{Deserialize, Serialize};

use crate::message::Blob;

/// In JSON, one key of the enclosing object: `text` or `base64`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Data {
    Text(String),
    Base64(Blob),
}

impl Data {
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Base64(blob) => &blob.0,
        }
    }
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        let escapes: usize = bytes
            .iter()
            .map(|byte| match byte {
                b'"' | b'\\' | b'\n' | b'\r' | b'\t' => 1,
                0..0x20 => 5,
                _ => 0,
            })
            .sum();
        if escapes > bytes.len() / 3 + 32 {
            return Self::Base64(Blob(bytes));
        }
        String::from_utf8(bytes).map_or_else(|error| Self::Base64(Blob(error.into_bytes())), Self::Text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back_and_cost_at_most_a_third_more() {
        for bytes in [b"plain\n".repeat(500), vec![0; 3000], vec![0xff; 3000], vec![b'"'; 3000]] {
            let json = serde_json::to_string(&Data::from(bytes.clone())).unwrap();
            assert!(json.len() <= 4000 + 64, "{} bytes", json.len());
            assert_eq!(serde_json::from_str::<Data>(&json).unwrap().bytes(), bytes);
        }
        assert_eq!(Data::from(b"hi\n".to_vec()), Data::Text("hi\n".into()));
    }
}
