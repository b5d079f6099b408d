//! Where a server listens, and how a connection to it is made.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, future, io};

use anyhow::{Context, Result, anyhow, bail};
use ax_api::v1::MAX_FRAME_BYTES;
use hyper_util::rt::TokioIo;
use tonic::transport::{Channel, Endpoint, Uri};

use super::Stub;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a quiet TCP connection is checked, so that a follower notices a machine that vanished.
const KEEP_ALIVE: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Address {
    /// `HOST:PORT`.
    Tcp(String),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(path) = text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:")) {
            return Ok(Self::Unix(path.into()));
        }
        if text.starts_with("https://") {
            bail!("ax does not speak TLS: use http://, through a tunnel if the network is not trusted");
        }
        let bare = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/');
        let full = if bare.starts_with(':') { format!("127.0.0.1{bare}") } else { bare.into() };
        match format!("http://{full}").parse::<Uri>() {
            Ok(uri) if uri.path() == "/" && uri.port().is_some() => Ok(Self::Tcp(full)),
            _ => bail!("{text:?} is not HOST:PORT, :PORT, http://HOST:PORT or unix:PATH"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl Address {
    pub(crate) async fn connect(&self) -> Result<Stub> {
        let connected = async {
            match self {
                Self::Unix(path) => over_socket(UnixStream::connect(path)?).await,
                Self::Tcp(address) => {
                    let endpoint = Endpoint::from_shared(format!("http://{address}"))?
                        .connect_timeout(CONNECT_TIMEOUT)
                        .http2_keep_alive_interval(KEEP_ALIVE);
                    Ok(stub(endpoint.connect().await?))
                }
            }
        };
        connected.await.map_err(|error: anyhow::Error| {
            anyhow!("cannot connect to {self}: {}; is `ax serve` running there?", error.root_cause())
        })
    }
}

/// The channel never connects a second time, since a new connection has to begin with its own greeting.
pub(super) async fn over_socket(socket: UnixStream) -> Result<Stub> {
    socket.set_nonblocking(true)?;
    let mut socket = Some(TokioIo::new(tokio::net::UnixStream::from_std(socket)?));
    let once = move |_| future::ready(socket.take().ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected)));
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(tower::service_fn(once)).await;
    channel.map(stub).context("the server closed the connection")
}

fn stub(channel: Channel) -> Stub {
    Stub::new(channel).max_decoding_message_size(MAX_FRAME_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_an_address_is_understood() {
        for text in [":8494", "127.0.0.1:8494", "http://127.0.0.1:8494/"] {
            assert_eq!(text.parse::<Address>().unwrap(), Address::Tcp("127.0.0.1:8494".into()));
        }
        for text in ["unix:/run/ax.sock", "unix:///run/ax.sock"] {
            assert_eq!(text.parse::<Address>().unwrap(), Address::Unix("/run/ax.sock".into()));
        }
    }

    #[test]
    fn an_address_that_would_be_used_only_in_part_is_refused() {
        for text in ["https://localhost:443", "localhost", "localhost:80/api", "localhost:port", ""] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
