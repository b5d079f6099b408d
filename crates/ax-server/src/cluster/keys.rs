//! The cluster's key, and the keys for Secrets and identities, which servers share by way of the database. They are
//! sealed there, so that a copy of the database opens no Secret.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, bail, ensure};
use ax_config::home::create_private;
use ax_core::resource::Kind;
use ax_store::{Postgres, Store};
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use ax_engine::identity;
use ax_engine::key_files::{random, write_key};
use ax_engine::resources::SECRETS_KEY;

const SHORTEST: usize = 32;
pub(crate) const SHARED: [&str; 2] = [SECRETS_KEY, identity::KEYS];

pub(crate) struct ClusterKey(Vec<u8>);

impl ClusterKey {
    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        let (shown, fix) = (path.display(), "make one with `openssl rand -hex 32`, and give all servers the same");
        let bytes =
            fs::read(path).map_err(|error| anyhow::anyhow!("cannot read cluster.key_file {shown}: {error}; {fix}"))?;
        ensure!(
            bytes.trim_ascii().len() >= SHORTEST,
            "cluster.key_file {shown} has fewer than {SHORTEST} bytes; {fix}"
        );
        Ok(Self(bytes.trim_ascii().into()))
    }

    pub(super) fn authority_seed(&self) -> [u8; 32] {
        blake3::derive_key("ax 2026 the authority of a cluster's servers", &self.0)
    }

    fn cipher(&self) -> anyhow::Result<LessSafeKey> {
        let key = UnboundKey::new(&CHACHA20_POLY1305, &blake3::derive_key("ax 2026 the keys in a database", &self.0));
        Ok(LessSafeKey::new(key.ok().context("cannot make a cipher")?))
    }

    pub(crate) fn seal(&self, name: &str, mut bytes: Vec<u8>) -> anyhow::Result<String> {
        let nonce = random::<NONCE_LEN>()?;
        let sealed =
            self.cipher()?.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(name), &mut bytes);
        sealed.ok().context("cannot encrypt a key")?;
        Ok(BASE64.encode([&nonce, bytes.as_slice()].concat()))
    }

    fn open(&self, name: &str, sealed: &str) -> anyhow::Result<Vec<u8>> {
        let (mut bytes, cipher) = (BASE64.decode(sealed)?, self.cipher()?);
        let opened = bytes.split_first_chunk_mut().and_then(|(nonce, rest)| {
            cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), rest).ok()
        });
        Ok(opened
            .context("cluster.key_file is not the key of this database's cluster; give all servers the same")?
            .into())
    }

    /// Writes the shared keys to `into`. The first server brings those in `own`, its folder, or else makes new ones.
    pub(crate) async fn fetch(&self, database: &Postgres, own: &Path, into: &Path) -> anyhow::Result<()> {
        create_private(into)?;
        // Check this before reading the key. A cluster stores its key before any Secret, so Secrets with no key are
        // from a lone server.
        let has_secrets = !database.resources(Kind::Secret, None, None, 1).await?.is_empty();
        for name in SHARED {
            let sealed = match database.setting(name).await? {
                Some(sealed) => sealed,
                None => {
                    let bytes = match read_own(&own.join(name))? {
                        Some(bytes) => bytes,
                        None if name == identity::KEYS => identity::new_keys()?.into(),
                        None if has_secrets => bail!(
                            "the database's Secrets were sealed by a server that was alone; start the cluster on that \
                             server first, or copy its {name} to {}",
                            own.display()
                        ),
                        None => random::<32>()?.into(),
                    };
                    database.setting_or_insert(name, &self.seal(name, bytes)?).await?
                }
            };
            write_key(&into.join(name), &self.open(name, &sealed)?)?;
        }
        Ok(())
    }
}

pub(crate) fn read_own(path: &Path) -> anyhow::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}
