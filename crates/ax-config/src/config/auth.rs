//! The server's TLS certificate, how callers authenticate, and which roles they have.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use ax_core::access::{Binding, Grant, Role};
use ax_core::id::ObjectId;

use crate::yaml::Field;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Auth {
    pub tokens: Vec<(String, Token)>,
    pub client_ca_file: Option<PathBuf>,
    pub oidc: Option<Oidc>,
    pub bindings: Vec<Binding>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Token {
    Sha256([u8; 32]),
    File(PathBuf),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Oidc {
    pub issuer: String,
    pub audience: String,
    pub user_claim: String,
    pub groups_claim: String,
    pub ca_file: Option<PathBuf>,
}

/// Reads a file's path. A relative one starts at the folder of `config`.
fn path(field: &Field<'_>, config: &Path) -> Option<PathBuf> {
    field.parse(r#"the path of a file ("~" is not expanded)"#, |name| {
        std::path::absolute(config.with_file_name(name)).ok().filter(|_| !name.starts_with("~/"))
    })
}

/// Whether traffic to `url` is safe from the network, because it uses TLS or stays on this machine.
pub fn is_private_url(url: &str) -> bool {
    let Ok(url) = url.parse::<http::Uri>() else { return false };
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback());
    url.scheme_str() == Some("https") || (url.scheme_str() == Some("http") && is_loopback)
}

impl Tls {
    pub(super) fn read(tls: &Field<'_>, config: &Path) -> Option<Self> {
        let [cert, key] = tls.is_set().then(|| tls.keys(["cert_file", "key_file"]))?;
        let (cert_file, key_file) = path(cert.required(), config).zip(path(key.required(), config))?;
        Some(Self { cert_file, key_file })
    }
}

impl Auth {
    pub(super) fn read(section: &Field<'_>, has_tls: bool, config: &Path) -> Option<Self> {
        let [tokens, authority, oidc, roles] =
            section.is_set().then(|| section.keys(["tokens", "client_ca_file", "oidc", "roles"]))?;
        if authority.is_set() && !has_tls {
            authority.error("needs server.tls, as certificates are shown in the TLS handshake");
        }
        let mut auth =
            Self { client_ca_file: path(&authority, config), oidc: Oidc::read(&oidc, config), ..Self::default() };
        for token in tokens.items() {
            auth.read_token(&token, config);
        }
        for binding in roles.items() {
            auth.read_binding(&binding);
        }
        Some(auth)
    }

    fn read_token(&mut self, token: &Field<'_>, config: &Path) -> Option<()> {
        let [name, sha256, file] = token.keys(["name", "sha256", "file"]);
        if sha256.is_set() == file.is_set() {
            token.error("needs either sha256 or file");
        }
        // The error does not quote the value, which may be the token itself.
        let digest = sha256.string().and_then(|text| {
            let wrong = |_: &_| sha256.error("must be the token's SHA-256, in 64 hex digits");
            text.parse::<ObjectId>().inspect_err(wrong).ok()
        });
        let secret = digest.map(|digest| Token::Sha256(digest.0)).or(path(&file, config).map(Token::File));
        self.tokens.push(name.required().string().zip(secret)?);
        Some(())
    }

    fn read_binding(&mut self, binding: &Field<'_>) -> Option<()> {
        let [role, atespaces, subjects] = binding.keys(["role", "atespaces", "subjects"]);
        let atespace = |field: &Field<'_>| {
            let parse = |text: &str| if text == "*" { Some(None) } else { text.parse().ok().map(Some) };
            field.required().parse(r#"the name of an atespace, or "*" for all"#, parse)
        };
        let atespaces: Vec<_> = atespaces.required().items().iter().filter_map(atespace).collect();
        let subjects: Vec<_> = subjects.required().items().iter().filter_map(Self::subject).collect();
        let role = role.required().choice(&Role::ALL)?;
        for subject in subjects {
            let grants = atespaces.iter().cloned().map(|atespace| Grant { role, atespace });
            self.bindings.extend(grants.map(|grant| Binding { subject: subject.clone(), grant }));
        }
        Some(())
    }

    fn subject(field: &Field<'_>) -> Option<String> {
        field.required().parse("token:NAME, cert:NAME, oidc:NAME or group:NAME", |text| {
            let (kind, name) = text.split_once(':')?;
            (["token", "cert", "oidc", "group"].contains(&kind) && !name.is_empty()).then(|| text.to_owned())
        })
    }

    /// Describes each subject that has a role but no way to authenticate. Such a file is not refused, because a token
    /// that was removed while its role was left would then stay valid.
    pub fn unprovable(&self) -> BTreeSet<String> {
        let (has_certificates, has_oidc) = (self.client_ca_file.is_some(), self.oidc.is_some());
        let describe = |Binding { subject, .. }: &Binding| {
            let why = match subject.split_once(':')? {
                ("token", name) if self.tokens.iter().all(|(known, _)| known != name) => "is not in auth.tokens",
                ("cert", _) if !has_certificates => "needs auth.client_ca_file",
                ("oidc", _) if !has_oidc => "needs auth.oidc",
                ("group", _) if !has_certificates && !has_oidc => "needs auth.oidc or auth.client_ca_file",
                _ => return None,
            };
            Some(format!("{subject:?} in auth.roles {why}"))
        };
        self.bindings.iter().filter_map(describe).collect()
    }

    pub fn token_files(&self) -> impl Iterator<Item = &PathBuf> {
        self.tokens.iter().filter_map(|(_, token)| if let Token::File(path) = token { Some(path) } else { None })
    }
}

impl Oidc {
    fn read(oidc: &Field<'_>, config: &Path) -> Option<Self> {
        let [issuer, audience, user, groups, authority] =
            oidc.is_set().then(|| oidc.keys(["issuer", "audience", "user_claim", "groups_claim", "ca_file"]))?;
        let issuer = issuer.required().parse("an https:// URL", |url| is_private_url(url).then(|| url.into()));
        let (issuer, audience) = issuer.zip(audience.required().string())?;
        Some(Self {
            issuer,
            audience,
            user_claim: user.string().unwrap_or_else(|| "sub".into()),
            groups_claim: groups.string().unwrap_or_else(|| "groups".into()),
            ca_file: path(&authority, config),
        })
    }
}
