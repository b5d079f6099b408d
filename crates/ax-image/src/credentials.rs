//! The server's Docker credentials.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use docker_credential::{CredentialRetrievalError as Failure, DockerCredential};

#[derive(Clone)]
pub(crate) struct Login {
    pub(crate) user: String,
    pub(crate) password: String,
}

pub(crate) fn config_path() -> Option<PathBuf> {
    let named = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    Some(named.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json"))
}

/// Returns the login for a registry, or the reason why there is none. The reason is shown only if the registry asks for
/// a login.
pub(crate) fn find(config: Option<&Path>, registry: &str) -> Result<Login, String> {
    let none = || format!("the server has no login for {registry}");
    let path = config.ok_or_else(none)?;
    let unusable = |why: &dyn std::fmt::Display| format!("the login in {} is unusable ({why})", path.display());
    let text = fs::read_to_string(path)
        .map_err(|error| if error.kind() == io::ErrorKind::NotFound { none() } else { unusable(&error) })?;
    // `docker login` stores Docker Hub's login under this address, also in credential helpers.
    let server = if registry == "docker.io" { "https://index.docker.io/v1/" } else { registry };
    match docker_credential::get_credential_from_reader(text.trim_start_matches('\u{feff}').as_bytes(), server) {
        Ok(DockerCredential::UsernamePassword(user, password)) => Ok(Login { user, password }),
        Ok(DockerCredential::IdentityToken(_)) => {
            Err(unusable(&"it is an identity token; use a password or access token"))
        }
        Err(Failure::NoCredentialConfigured) => Err(none()),
        // The helper's output is not quoted, because it could contain a secret.
        Err(Failure::HelperFailure { helper, .. }) => Err(format!("{helper} gave no login for {registry}")),
        Err(error) => Err(unusable(&error)),
    }
}
