//! Parses connection strings as libpq does. The driver handles everything but the TLS keys.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::Config;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres_rustls::MakeRustlsConnect;

/// A connection to a server that has gone silent is closed after about this long.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Default, PartialEq)]
struct Tls {
    mode: Option<String>,
    root: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
}

impl Tls {
    /// Stores `value` if `key` is a TLS key, and returns whether it is.
    fn take(&mut self, key: &str, value: &str) -> bool {
        let slot = match key {
            "sslmode" => &mut self.mode,
            "sslrootcert" => &mut self.root,
            "sslcert" => &mut self.certificate,
            "sslkey" => &mut self.key,
            _ => return false,
        };
        *slot = Some(value.into());
        true
    }
}

/// Returns the driver's settings and the TLS connector for `dsn`. No error quotes `dsn`, which may hold a password.
pub(super) fn parse(dsn: &str) -> Result<(Config, MakeRustlsConnect), String> {
    let (rest, tls) = split(dsn.trim());
    let mut config: Config = rest.parse().map_err(|error| {
        let why = std::error::Error::source(&error).map(ToString::to_string).filter(|why| !why.contains("unknown"));
        let why = why.unwrap_or_else(|| "it has an option that ax does not know".into());
        format!("the DSN is not valid ({why}); write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE")
    })?;
    if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
        return Err("the DSN names no host; write it as postgres://USER:PASSWORD@HOST:PORT/DATABASE".into());
    }
    let mode = effective_mode(&tls, is_local(&config));
    config.ssl_mode(match mode {
        "disable" => SslMode::Disable,
        "allow" | "prefer" => SslMode::Prefer,
        "require" | "verify-ca" | "verify-full" => SslMode::Require,
        _ => return Err("sslmode must be disable, prefer, require, verify-ca or verify-full".into()),
    });
    if config.get_connect_timeout().is_none() {
        config.connect_timeout(SILENCE_TIMEOUT / 2);
    }
    if config.get_application_name().is_none() {
        config.application_name("ax");
    }
    if config.get_tcp_user_timeout().is_none() {
        config
            .tcp_user_timeout(SILENCE_TIMEOUT)
            .keepalives_idle(SILENCE_TIMEOUT / 2)
            .keepalives_interval(SILENCE_TIMEOUT / 5);
    }
    Ok((config, MakeRustlsConnect::new(client(&tls, mode)?)))
}

/// Returns whether every server that the DSN names is on this machine.
fn is_local(config: &Config) -> bool {
    let is_loopback = |host: &Host| match host {
        Host::Tcp(name) => name == "localhost" || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()),
        Host::Unix(_) => true,
    };
    match config.get_hostaddrs() {
        [] => config.get_hosts().iter().all(is_loopback),
        addresses => addresses.iter().all(IpAddr::is_loopback),
    }
}

/// Returns the `sslmode` to use. An explicit mode means what it means to libpq. Unlike libpq, ax verifies a server on
/// another machine by default.
fn effective_mode(tls: &Tls, is_local: bool) -> &str {
    tls.mode.as_deref().unwrap_or(if is_local && tls.root.is_none() { "prefer" } else { "verify-full" })
}

fn split(dsn: &str) -> (String, Tls) {
    let mut tls = Tls::default();
    if dsn.starts_with("postgres://") || dsn.starts_with("postgresql://") {
        let Some((base, query)) = dsn.split_once('?') else { return (dsn.into(), tls) };
        let mut is_ours = |pair: &str| {
            pair.split_once('=')
                .is_some_and(|(key, value)| tls.take(key, &percent_decode_str(value).decode_utf8_lossy()))
        };
        let kept: Vec<&str> = query.split('&').filter(|pair| !is_ours(pair)).collect();
        return (format!("{base}?{}", kept.join("&")), tls);
    }
    let (mut kept, mut rest) = (String::new(), dsn);
    while let Some((key, after)) = rest.split_once('=') {
        let (value, after) = keyword_value(after.trim_start());
        if !tls.take(key.trim(), &value) {
            kept.push_str(&rest[..rest.len() - after.len()]);
        }
        rest = after;
    }
    (kept + rest, tls)
}

/// Splits a value, which may be in single quotes and have backslash escapes, from the text that follows it.
fn keyword_value(text: &str) -> (String, &str) {
    let (mut value, quoted) = (String::new(), text.starts_with('\''));
    let mut chars = text[usize::from(quoted)..].chars();
    loop {
        let rest = chars.as_str();
        match chars.next() {
            None => return (value, ""),
            Some('\'') if quoted => return (value, chars.as_str()),
            Some(c) if c.is_whitespace() && !quoted => return (value, rest),
            Some('\\') => value.extend(chars.next()),
            Some(c) => value.push(c),
        }
    }
}

fn client(tls: &Tls, mode: &str) -> Result<ClientConfig, String> {
    #[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds without cmake")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let certificates = |key: &str, path: &str| {
        let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        read.map_err(|error| format!("cannot read {key} {path}: {error}"))
    };
    let roots = match tls.root.as_deref() {
        _ if mode == "disable" => None,
        None if !mode.starts_with("verify") => None,
        None | Some("system") => Some(rustls_native_certs::load_native_certs().certs),
        Some(path) => Some(certificates("sslrootcert", path)?),
    };
    let chain = roots.map(|roots| {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots);
        let built = WebPkiServerVerifier::builder_with_provider(store.into(), provider.clone()).build();
        built.map_err(|_| "there is no authority to verify the server with; name one with sslrootcert")
    });
    let verifier = Verifier {
        chain: chain.transpose()?,
        checks_name: mode == "verify-full",
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder =
        builder.map_err(|error| error.to_string())?.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    match (&tls.certificate, &tls.key) {
        (None, None) => Ok(builder.with_no_client_auth()),
        (Some(certificate), Some(path)) => {
            let key =
                PrivateKeyDer::from_pem_file(path).map_err(|error| format!("cannot read sslkey {path}: {error}"))?;
            let built = builder.with_client_auth_cert(certificates("sslcert", certificate)?, key);
            built.map_err(|error| format!("cannot use sslcert with sslkey: {error}"))
        }
        _ => Err("sslcert and sslkey go together; set both".into()),
    }
}

/// Verifies as much as the `sslmode` asks for: nothing, the certificate chain, or the host name too.
#[derive(Debug)]
struct Verifier {
    chain: Option<Arc<WebPkiServerVerifier>>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let Some(chain) = &self.chain else { return Ok(ServerCertVerified::assertion()) };
        match chain.verify_server_cert(own, others, name, ocsp, now) {
            // The name is checked last, so this error means that the chain is valid.
            Err(rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }))
                if !self.checks_name =>
            {
                Ok(ServerCertVerified::assertion())
            }
            other => other,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_give_up_their_tls_keys_and_keep_the_rest() {
        let tls = || Tls { mode: Some("verify-ca".into()), root: Some("/a b/ca.pem".into()), ..Tls::default() };
        assert_eq!(
            split("postgres://u:p@h/d?sslmode=verify-ca&connect_timeout=3&sslrootcert=/a%20b/ca.pem"),
            ("postgres://u:p@h/d?connect_timeout=3".into(), tls())
        );
        assert_eq!(
            split(r"host=h sslmode = verify-ca password='x\' sslmode=disable' sslrootcert='/a b/ca.pem' user=u"),
            (r"host=h password='x\' sslmode=disable' user=u".into(), tls())
        );
    }

    #[test]
    fn a_server_on_another_machine_is_verified_unless_the_dsn_says_otherwise() {
        for (dsn, expected) in [
            ("postgres://u@db.test/d", "verify-full"),
            ("postgres://u@192.0.2.1/d", "verify-full"),
            ("postgres://u@db.test/d?sslmode=require", "require"),
            ("postgres://u@localhost,db.test/d", "verify-full"),
            ("host=localhost hostaddr=192.0.2.1", "verify-full"),
            ("host=db.test sslmode=disable", "disable"),
            ("postgres://u@[::1]/d", "prefer"),
            ("host=/run/postgresql", "prefer"),
        ] {
            let (rest, tls) = split(dsn);
            assert_eq!(effective_mode(&tls, is_local(&rest.parse().unwrap())), expected, "{dsn}");
        }
    }

    #[test]
    fn an_error_names_the_mistake_and_never_the_password() {
        for (dsn, complaint) in [
            ("postgres://u:hunter2@h:port/d", "not valid"),
            ("mysql://u:hunter2@h/d?a=b", "not valid"),
            ("user=u password=hunter2", "names no host"),
            ("postgres://u:hunter2@h/d?sslmode=yes", "sslmode must be"),
            ("postgres://u:hunter2@h/d?sslcert=a", "set both"),
        ] {
            let error = parse(dsn).err().unwrap();
            assert!(error.contains(complaint) && !error.contains("hunter2"), "{error}");
        }
    }
}
