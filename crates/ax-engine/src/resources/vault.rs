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
    /// The first encrypts. Unless a cluster has given its keys, one is read or created on first use.
    keys: Mutex<Vec<LessSafeKey>>,
}

impl Vault {
    pub(crate) fn new(folder: &Path) -> Self {
        Self { path: folder.join(SECRETS_KEY), keys: Mutex::default() }
    }

    /// Uses the keys that are concatenated in `bytes`, in place of the file's.
    pub(crate) fn use_keys(&self, bytes: &[u8]) -> Result<()> {
        let keys = bytes.chunks(CHACHA20_POLY1305.key_len()).map(|key| UnboundKey::new(&CHACHA20_POLY1305, key));
        let keys = keys.map(|key| key.map(LessSafeKey::new)).collect::<Result<_, _>>();
        *self.keys.lock() = keys.map_err(|_| Error::Internal("the cluster's keys for Secrets are damaged".into()))?;
        Ok(())
    }

    /// Returns a nonce, the encrypted values and a tag. The tag covers `name`, so they decrypt under no other name.
    pub(crate) fn seal(&self, name: &Name, data: &SecretData) -> Result<Blob> {
        let (nonce, mut bytes) = (random::<NONCE_LEN>()?, serde_json::to_vec(data)?);
        self.keys(true)?[0]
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
        let open = |key: &LessSafeKey| {
            let (nonce, mut bytes) = (Nonce::assume_unique_for_key(*nonce), bytes.to_vec());
            serde_json::from_slice(key.open_in_place(nonce, label(name), &mut bytes).ok()?).ok()
        };
        self.keys(false)?.iter().find_map(open).ok_or_else(wrong)
    }

    fn keys(&self, may_create: bool) -> Result<Vec<LessSafeKey>> {
        let mut known = self.keys.lock();
        if !known.is_empty() {
            return Ok(known.clone());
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
        known.push(LessSafeKey::new(key.map_err(|_| unusable(&"it is not 32 bytes long"))?));
        Ok(known.clone())
    }

    fn create(&self) -> io::Result<Vec<u8>> {
        let key = random::<32>()?;
        write_key(&self.path, &key).map(|()| key.into())
    }
}

fn label(name: &Name) -> Aad<String> {
    Aad::from(format!("{}/{name}", name.atespace))
}
