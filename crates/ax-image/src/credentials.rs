//! Logins for registries, from an atespace's Secret or from the server's own Docker configuration.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use ax_core::manifest::REGISTRY_SECRET;
use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};
use serde_json::{Value, json};

#[derive(Clone)]
pub(crate) enum Login {
    Password {
        user: String,
        password: String,
    },
    /// An OAuth 2 refresh token, which only the registry's token service takes.
    IdentityToken(String),
}

pub(crate) fn config_path() -> Option<PathBuf> {
    let named = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    Some(named.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json"))
}

/// Returns the server's login for a registry. The error is shown only if the registry asks for a login.
pub(crate) fn of_server(config: Option<&Path>, registry: &str) -> Result<Option<Login>, String> {
    let Some(path) = config else { return Ok(None) };
    let unusable = |why: &dyn std::fmt::Display| format!("the login in {} is unusable ({why})", path.display());
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text.map_err(|error| unusable(&error))?,
    };
    find(text.trim_start_matches('\u{feff}'), registry).map_err(|failure| match failure {
        // The helper's output is not quoted, because it could contain a secret.
        Failure::HelperFailure { helper, .. } => format!("{helper} gave no login for {registry}"),
        failure => unusable(&failure),
    })
}

/// Like [`of_server`], for the values of an atespace's Secret. Each is the text of a Docker `config.json`.
pub(crate) fn of_atespace(configs: &[String], registry: &str) -> Result<Option<Login>, String> {
    let unusable = || format!("a value of secret/{REGISTRY_SECRET} is not a Docker config.json with `auths`");
    let read = |text: &String| {
        let config: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|_| unusable())?;
        // Only `auths` is passed on. The other keys name programs, which a tenant must not have the server run.
        let auths = config.get("auths").ok_or_else(unusable)?;
        find(&json!({"auths": auths}).to_string(), registry).map_err(|_| unusable())
    };
    let found = configs.iter().filter_map(|text| read(text).transpose());
    found.min_by_key(Result::is_err).transpose()
}

fn find(config: &str, registry: &str) -> Result<Option<Login>, Failure> {
    // `docker login` stores Docker Hub's login under its old address, also in credential helpers.
    let servers =
        if registry == "docker.io" { &["https://index.docker.io/v1/", registry][..] } else { &[registry][..] };
    for server in servers {
        return match docker_credential::get_credential_from_reader(config.as_bytes(), server) {
            Ok(DockerCredential::UsernamePassword(user, password)) => Ok(Some(Login::Password { user, password })),
            Ok(DockerCredential::IdentityToken(token)) => Ok(Some(Login::IdentityToken(token))),
            Err(Failure::NoCredentialConfigured) => continue,
            Err(failure) => Err(failure),
        };
    }
    Ok(None)
}
