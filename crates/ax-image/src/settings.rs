//! The settings and the limits that all pulls of a server share.

use std::path::PathBuf;
use std::time::Duration;

use crate::budget::Budget;
use crate::credentials;
use crate::transport::{self, PrivateCheck};

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) owner: (u32, u32),
    pub(crate) open_registries: Vec<String>,
    pub(crate) is_private: PrivateCheck,
    pub(crate) docker_config: Option<PathBuf>,
    pub(crate) remember_tag: Duration,
    pub(crate) stall_timeout: Duration,
    pub(crate) budget: Budget,
}

impl Settings {
    pub(crate) fn new(owner: (u32, u32)) -> Self {
        Self {
            owner,
            open_registries: Vec::new(),
            is_private: transport::is_private,
            docker_config: credentials::config_path(),
            remember_tag: Duration::from_secs(60),
            stall_timeout: Duration::from_secs(30),
            budget: Budget { bytes: 64 << 30, entries: 2_000_000, name_bytes: 512 << 20 },
        }
    }
}
