//! The tools `read`, `write` and `edit`.

use std::io::{self, ErrorKind};

use ax_core::conversation::{Edit, Read, Write};
use ax_core::message::MAX_MESSAGE_BYTES;
use ax_host::Host;

/// The text for the model, on success or on failure.
type Answer = Result<String, String>;

pub(super) async fn read(host: &Host, read: Read) -> Answer {
    let bytes = host.files().read(read.path.as_ref(), MAX_MESSAGE_BYTES).await;
    bytes.and_then(|bytes| read.page(&bytes).map_err(io::Error::other)).map_err(|why| cannot("read", &read.path, &why))
}

pub(super) async fn write(host: &Host, Write { path, content }: Write) -> Answer {
    let answer = format!("Wrote {} bytes.", content.len());
    host.files().write(path.as_ref(), content.into()).await.map(|()| answer).map_err(|why| cannot("write", &path, &why))
}

pub(super) async fn edit(host: &Host, edit: Edit) -> Answer {
    let path = edit.path.clone();
    let change = move |bytes: &[u8]| edit.apply(bytes).map_err(io::Error::other);
    match host.files().edit(path.as_ref(), MAX_MESSAGE_BYTES, change).await {
        Ok(1) => Ok("Edited.".into()),
        Ok(places) => Ok(format!("Edited {places} places.")),
        Err(why) => Err(cannot("edit", &path, &why)),
    }
}

pub(super) fn cannot(verb: &str, path: &str, error: &io::Error) -> String {
    let why = match error.kind() {
        ErrorKind::IsADirectory => "It is a folder. List it with bash.".into(),
        ErrorKind::Unsupported => "It is not an ordinary file. Use bash.".into(),
        ErrorKind::FileTooLarge if error.raw_os_error().is_none() => "It is larger than 16 MiB. Use bash.".into(),
        _ => error.to_string(),
    };
    format!("Cannot {verb} {path:?}: {why}")
}
