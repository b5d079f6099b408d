//! Connects to a server that the user named, with TLS and the user's token or certificate.

use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ax_config::is_private_url;
use ax_core::id::Atespace;
use ax_proto::v1::HelloRequest;
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use serde::{Deserialize, Serialize};
use tonic::Status;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Channel, Endpoint};

use super::address::{Address, over_socket};
use super::proxy::Dialer;
use super::{Stub, variable};
use crate::exit::usage;
use crate::status::is_broken;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a quiet TCP connection is checked, so that a follower notices a machine that vanished.
const KEEP_ALIVE: Duration = Duration::from_secs(20);
/// How long a token from a file or a command is used before it is read again.
const TOKEN_CACHE_TIME: Duration = Duration::from_secs(30);

pub(crate) struct Remote {
    pub(crate) server: Address,
    pub(crate) atespace: Option<Atespace>,
    pub(crate) access: Access,
}

#[derive(Clone, Default, clap::Args, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Access {
    #[arg(skip)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) token: Option<String>,
    /// A file that holds the token, and is read each time
    #[arg(long, value_name = "FILE", group = "source")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) token_file: Option<PathBuf>,
    /// A shell command that prints the token, such as one of an OIDC issuer
    #[arg(long, value_name = "COMMAND", group = "source")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) token_command: Option<String>,
    /// The authorities to trust, in PEM [default: the system's]
    #[arg(long, value_name = "FILE")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) ca_file: Option<PathBuf>,
    /// A client certificate, in PEM
    #[arg(long, value_name = "FILE", requires = "key_file")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) cert_file: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) key_file: Option<PathBuf>,
}

impl Access {
    /// Fills in unset fields from `AX_TOKEN`, `AX_CERT_FILE`, `AX_KEY_FILE` and `AX_CA_FILE`.
    pub(super) fn or_variables(mut self) -> Self {
        let path = |name| variable(name).map(PathBuf::from);
        if !self.has_token() {
            self.token = variable("AX_TOKEN");
        }
        if self.cert_file.is_none() {
            (self.cert_file, self.key_file) = (path("AX_CERT_FILE"), path("AX_KEY_FILE"));
        }
        self.ca_file = self.ca_file.or_else(|| path("AX_CA_FILE"));
        self
    }

    pub(crate) fn has_token(&self) -> bool {
        self.token.is_some() || self.token_file.is_some() || self.token_command.is_some()
    }

    /// Returns the `authorization` header, if there is a token. No error quotes the token.
    fn header(&self) -> Result<Option<AsciiMetadataValue>> {
        let text = match (&self.token, &self.token_file, &self.token_command) {
            (Some(token), ..) => token.clone(),
            (_, Some(path), _) => read(path)?,
            (.., Some(command)) => {
                let mut shell = Command::new("sh");
                let done = shell.args(["-c", command]).stdin(Stdio::null()).stderr(Stdio::inherit()).output()?;
                ensure!(done.status.success(), "the context's token command failed ({})", done.status);
                String::from_utf8_lossy(&done.stdout).into()
            }
            _ => return Ok(None),
        };
        let token = text.trim_start_matches('\u{feff}').trim();
        ensure!(!token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()), "the token is not one word");
        let mut header: AsciiMetadataValue = format!("Bearer {token}").parse()?;
        header.set_sensitive(true);
        Ok(Some(header))
    }

    pub(super) fn tls(&self) -> Result<rustls::ClientConfig> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca_file {
            Some(path) => certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
        let builder = builder.with_root_certificates(roots);
        let mut config = match (&self.cert_file, &self.key_file) {
            (Some(certificate), Some(path)) => {
                let key = PrivateKeyDer::from_pem_slice(read(path)?.as_bytes()).ok();
                let key = key.with_context(|| format!("{} holds no private key in PEM", path.display()))?;
                let both = builder.with_client_auth_cert(certificates(certificate)?, key);
                both.with_context(|| format!("cannot use {} with {}", path.display(), certificate.display()))?
            }
            (None, None) => builder.with_no_client_auth(),
            _ => return Err(usage("set both AX_CERT_FILE and AX_KEY_FILE, or neither")),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config)
    }
}

fn read(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = CertificateDer::pem_slice_iter(read(path)?.as_bytes()).filter_map(Result::ok).collect();
    ensure!(!all.is_empty(), "{} holds no certificate in PEM", path.display());
    Ok(all)
}

/// Adds the token, if there is one, to each request.
#[derive(Clone, Default)]
pub(crate) struct Bearer(Option<Arc<Mutex<(Access, AsciiMetadataValue, Instant)>>>);

impl Bearer {
    pub(super) fn new(access: &Access) -> Result<Self> {
        Ok(Self(access.header()?.map(|header| Arc::new(Mutex::new((access.clone(), header, Instant::now()))))))
    }

    pub(super) fn header(&self) -> Result<Option<AsciiMetadataValue>> {
        let Some(shared) = &self.0 else { return Ok(None) };
        let (access, header, fetched) = &mut *shared.lock().unwrap_or_else(PoisonError::into_inner);
        if fetched.elapsed() > TOKEN_CACHE_TIME
            && let Some(fresh) = access.header()?
        {
            (*header, *fetched) = (fresh, Instant::now());
        }
        Ok(Some(header.clone()))
    }
}

impl tonic::service::Interceptor for Bearer {
    fn call(&mut self, mut request: tonic::Request<()>) -> Result<tonic::Request<()>, Status> {
        if let Some(header) = self.header().map_err(|error| Status::unauthenticated(format!("{error:#}")))? {
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }
}

impl Remote {
    pub(super) fn at(server: Address) -> Self {
        Self { server, atespace: None, access: Access::default().or_variables() }
    }

    /// Refuses to send a token unencrypted to another machine, and checks that the TLS files are usable.
    pub(crate) fn check(&self) -> Result<()> {
        match &self.server {
            Address::Tcp(address) if self.access.has_token() && !is_private_url(&format!("http://{address}")) => {
                Err(usage(format!("a token is not sent to {address} without TLS; write https://{address}")))
            }
            Address::Tls(_) => self.access.tls().map(drop),
            _ => Ok(()),
        }
    }

    pub(crate) async fn connect(&self) -> Result<Stub> {
        let server = &self.server;
        let dialer = if let Address::Tls(address) = server { Some(Dialer::new(address)?) } else { None };
        let proxy_advice = dialer.as_ref().and_then(Dialer::advice);
        let unreachable = |error: anyhow::Error| {
            let cause = error.root_cause().to_string();
            let advice = match () {
                () if cause.contains("UnknownIssuer") => {
                    "name its authority in AX_CA_FILE, or with `ax ctx add --ca-file`"
                }
                () if cause.contains("CaUsedAsEndEntity") => {
                    "it shows an authority's certificate as its own, so make one with basicConstraints=CA:FALSE"
                }
                () if cause.contains("certificate") => "use a name that its certificate has, or renew that",
                () if cause.contains("corrupt message") => "if it has no TLS, leave https:// out",
                () => proxy_advice.unwrap_or("is `ax serve` running there?"),
            };
            anyhow!("cannot connect to {server}: {cause}; {advice}")
        };
        let (address, tls) = match server {
            Address::Unix(path) => {
                return async { over_socket(UnixStream::connect(path)?).await }.await.map_err(unreachable);
            }
            Address::Tcp(address) => (address, self.check().map(|()| None)?),
            Address::Tls(address) => (address, Some(self.access.tls()?)),
        };
        let bearer = Bearer::new(&self.access)?;
        let advice = if tls.is_some() {
            "it may not trust the client certificate"
        } else {
            "check the port, or write https:// for TLS"
        };
        let mut stub = Stub::new(channel(address, tls.zip(dialer)).await.map_err(unreachable)?, bearer);
        // A server that rejects TLS or gRPC closes the connection only at the first request. Later, that would look
        // like a restart.
        match stub.hello(HelloRequest::default()).await {
            Err(status) if is_broken(&status) => bail!("cannot connect to {server}: it hangs up on gRPC; {advice}"),
            _ => Ok(stub),
        }
    }
}

async fn channel(address: &str, tls: Option<(rustls::ClientConfig, Dialer)>) -> Result<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://{address}"))?
        .connect_timeout(CONNECT_TIMEOUT)
        .http2_keep_alive_interval(KEEP_ALIVE);
    let Some((tls, dialer)) = tls else { return Ok(endpoint.connect().await?) };
    let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
    let (name, tls) = (ServerName::try_from(host)?, tokio_rustls::TlsConnector::from(Arc::new(tls)));
    let endpoint = endpoint.origin(format!("https://{address}").parse()?);
    let connect = move |_| {
        let (dialer, name, tls) = (dialer.clone(), name.clone(), tls.clone());
        async move { tls.connect(name, dialer.dial().await?).await.map(TokioIo::new) }
    };
    Ok(endpoint.connect_with_connector(tower::service_fn(connect)).await?)
}
