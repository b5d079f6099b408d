//! Where a server listens, and how a connection to it is made.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, future, io};

use anyhow::{Context, Result, bail};

use hyper_util::rt::TokioIo;
use tonic::transport::{Endpoint, Uri};

use super::Stub;
use super::remote::Bearer;

#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Address {
    /// `HOST:PORT`.
    Tcp(String),
    /// `HOST:PORT`, with TLS.
    Tls(String),
    Unix(PathBuf),
}

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(path) = text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:")) {
            return Ok(Self::Unix(path.into()));
        }
        if let Some(bare) = text.strip_prefix("https://").map(|bare| bare.trim_end_matches('/')) {
            return match format!("https://{bare}").parse::<Uri>().as_ref().map(|uri| (uri.host(), uri.port_u16())) {
                Ok((Some(host), None)) if bare == host => Ok(Self::Tls(format!("{host}:443"))),
                Ok((Some(host), Some(port))) if bare == format!("{host}:{port}") => Ok(Self::Tls(bare.into())),
                _ => bail!("{text:?} is not https://HOST or https://HOST:PORT"),
            };
        }
        let bare = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/');
        let full = if bare.starts_with(':') { format!("127.0.0.1{bare}") } else { bare.into() };
        match format!("http://{full}").parse::<Uri>() {
            Ok(uri) if uri.path() == "/" && uri.port().is_some() => Ok(Self::Tcp(full)),
            _ => bail!("{text:?} is not HOST:PORT, :PORT, https://HOST:PORT, http://HOST:PORT or unix:PATH"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Tls(address) => write!(f, "https://{address}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

/// Makes a stub on a connected socket. It never reconnects by itself, because each connection must start with `Hello`.
pub(super) async fn over_socket(socket: UnixStream) -> Result<Stub> {
    socket.set_nonblocking(true)?;
    let mut socket = Some(TokioIo::new(tokio::net::UnixStream::from_std(socket)?));
    let once = move |_| future::ready(socket.take().ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected)));
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(tower::service_fn(once)).await;
    channel.map(|channel| Stub::new(channel, Bearer::default())).context("the server closed the connection")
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
        for text in
            ["https://localhost:443/api", "https://me@localhost", "localhost", "localhost:80/api", "localhost:port", ""]
        {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
