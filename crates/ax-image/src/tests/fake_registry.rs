//! A fake registry, for the misbehaviour that a real one does not show.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

/// An HTTP server that runs until the test's runtime ends.
pub(super) struct FakeRegistry {
    pub(super) address: SocketAddr,
    heads: Arc<Mutex<Vec<String>>>,
}

impl FakeRegistry {
    /// Starts the server. `answer` gets each request's path and its whole head and body, and returns the response's bytes.
    pub(super) async fn start(at: Ipv4Addr, mut answer: impl FnMut(&str, &str) -> Vec<u8> + Send + 'static) -> Self {
        let listener = TcpListener::bind((at, 0)).await.unwrap();
        let server = Self { address: listener.local_addr().unwrap(), heads: Arc::default() };
        let heads = server.heads.clone();
        tokio::spawn(async move {
            loop {
                let (mut stream, mut head) = (BufReader::new(listener.accept().await.unwrap().0), String::new());
                while stream.read_line(&mut head).await.unwrap() > 2 {}
                let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                (&mut stream).take(length.unwrap_or(0)).read_to_string(&mut head).await.unwrap();
                heads.lock().unwrap().push(head.clone());
                // The client may hang up before the end.
                let _ = stream.write_all(&answer(head.split([' ', '?']).nth(1).unwrap(), &head)).await;
            }
        });
        server
    }

    pub(super) fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }
}

/// Returns an HTTP response. `start` is the status, and may go on with headers.
pub(super) fn reply(start: &str, body: &[u8]) -> Vec<u8> {
    [format!("HTTP/1.0 {start}\r\nContent-Length: {}\r\n\r\n", body.len()).as_bytes(), body].concat()
}

/// Returns a response with the blob of the layout in `dir` whose digest is in `path`. Any other path gets the token
/// `t`.
pub(super) fn stored(dir: &Path, path: &str) -> Vec<u8> {
    match path.rsplit_once("sha256:") {
        Some((_, hex)) => reply("200 OK", &fs::read(dir.join("blobs/sha256").join(hex)).unwrap()),
        None => reply("200 OK", br#"{"token": "t"}"#),
    }
}
