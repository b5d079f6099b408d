//! Converts a tool's result to text and images that every provider accepts.

use ax_core::message::{Blob, Media};
use serde_json::Value;

use crate::model::{items_of, text_of};
use crate::secrets::Secrets;

/// This is five megabytes once it is in base64. A provider that rejects one image rejects every later call of the
/// conversation too.
const MAX_IMAGE_BYTES: usize = 3_750_000;
const MAX_IMAGES: usize = 10;
/// Each supported image type, with the offset and the value of its magic bytes.
const IMAGE_TYPES: [(&str, usize, &[u8]); 4] = [
    ("image/png", 0, b"\x89PNG\r\n\x1a\n"),
    ("image/jpeg", 0, b"\xff\xd8\xff"),
    ("image/gif", 0, b"GIF8"),
    ("image/webp", 8, b"WEBP"),
];

#[derive(Debug, Default)]
pub struct ToolOutput {
    pub text: String,
    pub images: Vec<Media>,
    pub is_error: bool,
}

impl ToolOutput {
    pub(super) fn failure(text: String) -> Self {
        Self { text, images: Vec::new(), is_error: true }
    }

    pub(super) fn of(result: &Value, secrets: &Secrets) -> Self {
        let (mut lines, mut images, mut has_text) = (Vec::new(), Vec::new(), false);
        for block in items_of(&result["content"]) {
            let content = block.get("resource").unwrap_or(block);
            has_text |= content["text"].is_string();
            lines.push(match (content["text"].as_str(), content["data"].as_str().or(content["blob"].as_str())) {
                (Some(text), _) => text.into(),
                (None, Some(data)) => match image(data).filter(|_| images.len() < MAX_IMAGES) {
                    Some(image) => {
                        images.push(image);
                        format!("[Image {} follows.]", images.len())
                    }
                    None => {
                        let (kind, bytes) = (text_of(&content["mimeType"]), data.len() / 4 * 3);
                        format!("[Not shown: {kind} of about {bytes} bytes.]")
                    }
                },
                (None, None) => format!("[{}]({})", text_of(&content["name"]), text_of(&content["uri"])),
            });
        }
        // Servers are meant to repeat structured content as text, so it is used only if there is no text.
        let structured = result.get("structuredContent").filter(|_| !has_text);
        lines.extend(structured.map(|value| secrets.redact_json(value.clone()).to_string()));
        Self { text: secrets.redact(&lines.join("\n")), images, is_error: result["isError"] == true }
    }
}

/// Decodes a supported image. Its type is taken from the bytes, because providers reject a wrong one.
fn image(base64: &str) -> Option<Media> {
    let Blob(bytes) = base64.parse().ok().filter(|Blob(bytes)| bytes.len() <= MAX_IMAGE_BYTES)?;
    let fits =
        |(_, offset, magic): &(&str, usize, &[u8])| bytes.get(*offset..).is_some_and(|rest| rest.starts_with(magic));
    let (kind, ..) = IMAGE_TYPES.into_iter().find(fits)?;
    Some(Media::inline(kind, bytes))
}
