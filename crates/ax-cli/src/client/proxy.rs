//! Opens the TCP connection to a server with TLS, through the proxy in `HTTPS_PROXY` unless `NO_PROXY` exempts it.

use std::io;

use anyhow::{Context, Result, ensure};
use ax_config::is_private_url;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::net::TcpStream;
use tonic::transport::Uri;
use tower::ServiceExt;

use super::variable;

const ADVICE: &str = "check HTTPS_PROXY, or add the server to NO_PROXY";

/// The way to one server.
#[derive(Clone)]
pub(super) struct Dialer {
    server: Uri,
    proxy: Option<Intercept>,
}

impl Dialer {
    /// `address` is `HOST:PORT`.
    pub(super) fn new(address: &str) -> Result<Self> {
        let either = |name: &str| variable(name).or_else(|| variable(&name.to_lowercase())).unwrap_or_default();
        Self::with(address, &either("HTTPS_PROXY"), &either("NO_PROXY"))
    }

    /// No error quotes `proxy`, which may hold a password.
    fn with(address: &str, proxy: &str, exempt: &str) -> Result<Self> {
        let server: Uri = format!("https://{address}").parse()?;
        // The matcher knows no ports and no `*.`, and takes `*` only for names.
        let port = format!(":{}", server.port_u16().unwrap_or_default());
        let hosts = exempt.split(',').map(|entry| entry.trim().trim_start_matches("*."));
        let hosts: Vec<_> =
            hosts.map(|host| host.strip_suffix(&port).unwrap_or(host).trim_matches(['[', ']'])).collect();
        let intercept = |proxy: &str| Matcher::builder().https(proxy).no(hosts.join(",")).build().intercept(&server);
        let is_exempt = hosts.contains(&"*") || intercept("any").is_none();
        if proxy.is_empty() || is_exempt || is_private_url(&format!("http://{address}")) {
            return Ok(Self { server, proxy: None });
        }
        let proxy = intercept(proxy).filter(|proxy| proxy.uri().scheme_str() == Some("http"));
        ensure!(proxy.is_some(), "HTTPS_PROXY is not http://[USER:PASSWORD@]HOST:PORT; {ADVICE}");
        Ok(Self { server, proxy })
    }

    pub(super) async fn dial(&self) -> io::Result<TcpStream> {
        let stream = match &self.proxy {
            Some(proxy) => self.tunnel(proxy).await.map_err(|error| io::Error::other(format!("{error:#}")))?,
            None => TcpStream::connect(self.server.authority().map_or("", |address| address.as_str())).await?,
        };
        stream.set_nodelay(true).map(|()| stream)
    }

    async fn tunnel(&self, proxy: &Intercept) -> Result<TcpStream> {
        let mut tunnel = Tunnel::new(proxy.uri().clone(), HttpConnector::new());
        if let Some(credentials) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let stream = tunnel.oneshot(self.server.clone()).await;
        Ok(stream.with_context(|| format!("the proxy at {} gave no connection", proxy.uri()))?.into_inner())
    }

    /// What to try if the server could not be reached through a proxy. None if there is no proxy.
    pub(super) fn advice(&self) -> Option<&'static str> {
        self.proxy.as_ref().map(|_| ADVICE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_and_what_no_proxy_lists_go_direct() {
        let is_direct =
            |address: &str, exempt: &str| Dialer::with(address, "proxy.test:3128", exempt).unwrap().proxy.is_none();
        for exempt in ["*", "a.test, site.test", ".site.test", "*.site.test", "ax.site.test:443"] {
            assert!(is_direct("ax.site.test:443", exempt), "{exempt}");
        }
        for exempt in ["", "ite.test", "ax.site.test:80", "10.0.0.0/8"] {
            assert!(!is_direct("ax.site.test:443", exempt), "{exempt}");
        }
        for (address, exempt) in
            [("10.1.2.3:1", "10.0.0.0/8"), ("10.1.2.3:1", "*"), ("localhost:1", ""), ("[::1]:1", "")]
        {
            assert!(is_direct(address, exempt), "{address}");
        }
    }
}
