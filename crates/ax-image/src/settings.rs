//! The settings and the limits that all pulls of a server share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::budget::Limits;
use crate::credentials;
use crate::retry::Patience;
use crate::transport::{self, PrivateCheck};

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) open_registries: Vec<String>,
    pub(crate) mirrors: BTreeMap<String, Vec<String>>,
    pub(crate) is_private: PrivateCheck,
    pub(crate) docker_config: Option<PathBuf>,
    pub(crate) remember_tag: Duration,
    pub(crate) stall_timeout: Duration,
    pub(crate) patience: Patience,
    pub(crate) limits: Limits,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            open_registries: Vec::new(),
            mirrors: BTreeMap::new(),
            is_private: transport::is_private,
            docker_config: credentials::config_path(),
            remember_tag: Duration::from_secs(60),
            stall_timeout: Duration::from_secs(30),
            patience: Patience { first_pause: Duration::from_millis(250), longest_wait: Duration::from_secs(600) },
            limits: Limits { bytes: 64 << 30, entries: 2_000_000, name_bytes: 512 << 20 },
        }
    }
}
