//! Serves an HTTP/1 connection request by request, and relays it after a protocol upgrade.

use std::io;

use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;

use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, copy, split};
use tokio::sync::Mutex;

use crate::body;
use crate::connection::Connection;
use crate::exchange::{Forwarder, Upgrade};
use crate::redact::Redactor;
use crate::upstream::{MAX_BUFFER, MAX_HEADERS, Origin};

/// Serves `client` until it closes. If `origin` is `None`, the client speaks to the proxy and each request names its
/// own origin. With `half_close`, a client that has stopped sending still gets its response.
pub(crate) async fn serve(
    connection: &Connection,
    client: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    origin: Option<Origin>,
    half_close: bool,
) -> io::Result<()> {
    let model = connection.shared.model.get().filter(|_| origin.is_none());
    let forwarder = Mutex::new(Forwarder::new(connection, origin));
    let service = service_fn(|request: Request<Incoming>| {
        Box::pin(async {
            if let Some(model) = model.filter(|model| model.takes(request.uri())) {
                return Ok(model.serve(request, &*connection.shared.hooks, &connection.shared.buffer_space).await);
            }
            let mut forwarder = forwarder.lock().await;
            match forwarder.forward(request).await {
                // The server closed a reused connection. Closing the client's too makes it retry, as it would without
                // the gateway.
                Err(refusal) if forwarder.failed_on_reuse => Err(io::Error::from(refusal)),
                response => Ok(response.unwrap_or_else(|refusal| body::fallible(body::refusal(refusal)))),
            }
        })
    });
    let mut server = http1::Builder::new();
    server.max_buf_size(MAX_BUFFER).preserve_header_case(true).auto_date_header(false);
    server.max_headers(MAX_HEADERS).half_close(half_close);
    server.serve_connection(TokioIo::new(client), service).with_upgrades().await.map_err(io::Error::other)?;
    let mut forwarder = forwarder.into_inner();
    let Some(Upgrade { client, upstream, redactor }) = forwarder.upgrade.take() else { return Ok(()) };
    let (client, upstream) = tokio::try_join!(client, upstream).map_err(io::Error::other)?;
    let (mut from_client, mut to_client) = split(TokioIo::new(client));
    let (mut from_upstream, mut to_upstream) = split(TokioIo::new(upstream));
    let up = async { copy(&mut from_client, &mut to_upstream).await.and(to_upstream.shutdown().await) };
    let down = async {
        let copied = if redactor.is_empty() {
            copy(&mut from_upstream, &mut to_client).await.map(drop)
        } else {
            copy_frames(BufReader::new(from_upstream), &mut to_client, redactor).await
        };
        copied.and(to_client.shutdown().await)
    };
    tokio::try_join!(up, down).map(drop)
}

/// Copies a server's WebSocket frames, and redacts them. It parses the frames so that nothing is held back past the end
/// of a message, and so that a secret which spans two frames is found.
async fn copy_frames(
    mut from: impl AsyncRead + Unpin,
    to: &mut (impl AsyncWrite + Unpin),
    mut redactor: Redactor,
) -> io::Result<()> {
    const FINAL: u8 = 0x80;
    const CONTROL: u8 = 0x08;
    let mut piece = Vec::new();
    while let Ok([mut kind, length]) = from.read_u16().await.map(u16::to_be_bytes) {
        let mut left = match length {
            0..126 => length.into(),
            126 => from.read_u16().await?.into(),
            127 => from.read_u64().await?,
            _ => return Err(io::Error::other("the server masked a frame")),
        };
        // Control frames are short, and may come in the middle of a message.
        let mut apart = (kind & CONTROL != 0).then(|| redactor.fresh());
        let redactor = apart.as_mut().unwrap_or(&mut redactor);
        loop {
            piece.resize(usize::try_from(left).unwrap_or(usize::MAX).min(MAX_BUFFER / 4), 0);
            left -= from.read_exact(&mut piece).await? as u64;
            let last = left == 0 && kind & FINAL != 0;
            let payload = redactor.push(std::mem::take(&mut piece).into(), last);
            let mut frame = vec![if last { kind } else { kind & !FINAL }];
            match (u8::try_from(payload.len()), u16::try_from(payload.len())) {
                (Ok(length @ 0..126), _) => frame.push(length),
                (_, Ok(length)) => frame.extend([126].into_iter().chain(length.to_be_bytes())),
                _ => frame.extend([127].into_iter().chain((payload.len() as u64).to_be_bytes())),
            }
            to.write_all(&[&frame, &payload[..]].concat()).await?;
            to.flush().await?;
            // The remaining pieces of this frame are sent as continuation frames.
            kind &= FINAL;
            if left == 0 {
                break;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_secret_that_spans_frames_is_masked_and_no_message_is_held_back() {
        let frames = b"\x01\x05a sec\x89\x01s\x80\x05ret s";
        let mut copied = Vec::new();
        copy_frames(&frames[..], &mut copied, Redactor::new(["secret"])).await.unwrap();
        assert_eq!(copied, b"\x01\x02a \x89\x01s\x80\x08****** s");
    }
}
