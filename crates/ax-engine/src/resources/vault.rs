//! Encrypts Secrets with a key that is kept beside the log, and not in it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use ax_core::manifest::SecretData;
use ax_core::message::Blob;
use ax_core::resource::Name;
use parking_lot::Mutex;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

use crate::error::{Error, Result};
use crate::key_files::{random, write_key};

pub const SECRETS_KEY: &str = "secrets.key";

pub(crate) struct Vault {
    path: PathBuf,
    /// The key is read or created on first use.
    key: Mutex<Option<LessSafeKey>>,
}

impl Vault {
    pub(crate) fn new(folder: &Path) -> Self {
        Self { path: folder.join(SECRETS_KEY), key: Mutex::default() }
    }

    /// Returns a nonce, the encrypted values and a tag. The tag covers `name`, so they decrypt under no other name.
    pub(crate) fn seal(&self, name: &Name, data: &SecretData) -> Result<Blob> {
        let (nonce, mut bytes) = (random::<NONCE_LEN>()?, serde_json::to_vec(data)?);
        self.key(true)?
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), label(name), &mut bytes)
            .map_err(|_| Error::Internal(format!("cannot encrypt {name}")))?;
        Ok(Blob([&nonce, bytes.as_slice()].concat()))
    }

    pub(crate) fn open(&self, name: &Name, sealed: &Blob) -> Result<SecretData> {
        let wrong = || {
            let path = self.path.display();
            Error::Conflict(format!("{name} was not encrypted with the key in {path}; apply its values again"))
        };
        let (nonce, bytes) = sealed.0.split_first_chunk().ok_or_else(wrong)?;
        let (nonce, mut bytes) = (Nonce::assume_unique_for_key(*nonce), bytes.to_vec());
        let plain = self.key(false)?.open_in_place(nonce, label(name), &mut bytes).map_err(|_| wrong())?;
        serde_json::from_slice(plain).map_err(|_| wrong())
    }

    fn key(&self, may_create: bool) -> Result<LessSafeKey> {
        let mut known = self.key.lock();
        if let Some(key) = &*known {
            return Ok(key.clone());
        }
        let unusable = |why: &dyn std::fmt::Display| {
            let (path, fix) = (self.path.display(), "restore it, or remove it and apply the Secrets again");
            Error::Conflict(format!("cannot use {path}, the key for Secrets: {why}; {fix}"))
        };
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && may_create => self.create(),
            read => read,
        };
        let key = UnboundKey::new(&CHACHA20_POLY1305, &bytes.map_err(|error| unusable(&error))?);
        Ok(known.insert(LessSafeKey::new(key.map_err(|_| unusable(&"it is not 32 bytes long"))?)).clone())
    }

    fn create(&self) -> io::Result<Vec<u8>> {
        let key = random::<32>()?;
        write_key(&self.path, &key).map(|()| key.into())
    }
}

fn label(name: &Name) -> Aad<String> {
    Aad::from(format!("{}/{name}", name.atespace))
}
