//! A Sandbox as E2B's SDKs see it: its id, its token, and the options that its spec has no key for.

use std::collections::BTreeMap;
use std::sync::Arc;

use ax_core::id::{Atespace, RunId};
use ax_core::quantity::Quantity;
use ax_core::resource::{Kind, Name, Tags};
use ax_core::summary::Phase;
use ax_engine::run::Run;
use ax_store::Record;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::account::Account;
use super::network::Network;
use super::template::Defaults;
use super::{E2b, Result};
use crate::error::invalid;
use crate::wire::e2b::RANDOM_DIGITS;

/// The SDKs turn their features on by this.
pub(super) const ENVD_VERSION: &str = "0.6.4";
const ANNOTATION: &str = "ax.io/e2b";
/// A label of a host name has at most 63 bytes, and `PORT-` comes before the id.
const LONGEST_ID: usize = 57;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Options {
    #[serde(flatten)]
    pub(super) defaults: Defaults,
    pub(super) metadata: BTreeMap<String, String>,
    pub(super) network: Network,
    /// Whether a request lets it go on while it is paused.
    pub(super) auto_resume: bool,
}

pub(super) fn read_annotation<T: DeserializeOwned>(tags: &Tags) -> Option<T> {
    serde_json::from_str(tags.annotations.get(ANNOTATION)?).ok()
}

pub(super) fn write_annotation(tags: &mut Tags, value: &impl Serialize) {
    tags.annotations.insert(ANNOTATION.into(), json!(value).to_string());
}

/// A sandbox's id is its name. A request to a port has nothing else, so outside `default` the name ends in `--ATESPACE`.
pub(super) fn name_of(id: &str) -> Option<Name> {
    let atespace = id.split_once("--").map_or(Ok(Atespace::default()), |(_, atespace)| atespace.parse()).ok()?;
    Kind::Sandbox.check_name(id).ok().map(|()| Name { atespace, kind: Kind::Sandbox, name: id.into() })
}

pub(super) fn generate_name(atespace: &Atespace, secret: &blake3::Hash) -> Result<Name> {
    let random = format!("i{}", &secret.to_hex()[..RANDOM_DIGITS]);
    let name = if *atespace == Atespace::default() { random } else { format!("{random}--{atespace}") };
    if name.len() > LONGEST_ID {
        let most = LONGEST_ID - RANDOM_DIGITS - 3;
        return Err(
            invalid(format!("a sandbox's host name has its atespace; use one of at most {most} letters")).into()
        );
    }
    Ok(Name { atespace: atespace.clone(), kind: Kind::Sandbox, name })
}

pub(super) fn random_name(atespace: &Atespace) -> Result<Name> {
    generate_name(atespace, &blake3::hash(uuid::Uuid::new_v4().as_bytes()))
}

/// Each token is derived from the Sandbox's uid, so it opens no other, not even a fork or a later one of the same name.
#[derive(Clone, Copy)]
pub(super) enum Token {
    /// For commands, files and ports.
    Access,
    /// For ports alone.
    Traffic,
}

impl Token {
    /// The tokens that open the Sandbox. The first is the one to give out.
    pub(super) async fn of(self, e2b: &E2b, sandbox: RunId) -> Result<Vec<blake3::Hash>> {
        let purpose = match self {
            Self::Access => "e2b access",
            Self::Traffic => "e2b traffic",
        };
        Ok(e2b.identities.accepted_tags(purpose, sandbox.0.as_bytes()).await?)
    }
}

#[derive(Clone)]
pub(super) struct Sandbox {
    pub(super) record: Record,
    /// The defaults, for a Sandbox that the adapter did not make.
    pub(super) options: Options,
}

impl From<Record> for Sandbox {
    fn from(record: Record) -> Self {
        Self { options: read_annotation(&record.summary.tags).unwrap_or_default(), record }
    }
}

impl Sandbox {
    pub(super) fn id(&self) -> &str {
        &self.record.name.name
    }

    pub(super) fn is_alive(&self) -> bool {
        let phase = self.record.summary.status.phase;
        !phase.is_ended() && phase != Phase::Terminating
    }

    pub(super) fn is_made_by_adapter(&self) -> bool {
        !self.options.defaults.template.is_empty()
    }

    pub(super) fn is_paused(&self) -> bool {
        self.record.summary.spec.paused
    }

    pub(super) fn run(&self, e2b: &E2b) -> Arc<Run> {
        e2b.requests.runs.open(&self.record)
    }

    pub(super) async fn token(&self, e2b: &E2b, token: Token) -> Result<blake3::Hash> {
        Ok(token.of(e2b, self.record.id).await?[0])
    }

    /// Its limit, or else the cores of the machine.
    pub(super) fn cpu_count(&self) -> u64 {
        let own = || std::thread::available_parallelism().map_or(1, |count| count.get() as u64);
        self.record.summary.resources().limits.cpu.as_ref().map_or_else(own, |cpu| cpu.millis().div_ceil(1000))
    }

    /// Its limit, or else the memory of the machine.
    pub(super) fn memory_bytes(&self) -> u64 {
        let own = || {
            let system = rustix::system::sysinfo();
            system.totalram * u64::from(system.mem_unit)
        };
        self.record.summary.resources().limits.memory.as_ref().map_or_else(own, Quantity::whole)
    }

    /// What every description of it has.
    pub(super) fn identity(&self, account: &Account) -> Value {
        json!({
            "sandboxID": self.id(),
            "templateID": self.options.defaults.template,
            "alias": self.options.defaults.template,
            "clientID": "ax",
            "envdVersion": ENVD_VERSION,
            "domain": account.domain(),
            "cpuCount": self.cpu_count(),
            "memoryMB": self.memory_bytes() >> 20,
        })
    }

    /// What a client needs in order to use it.
    pub(super) async fn connection(&self, e2b: &E2b, account: &Account) -> Result<Value> {
        let mut described = self.identity(account);
        described["envdAccessToken"] = self.token(e2b, Token::Access).await?.to_string().into();
        if self.options.network.allow_public_traffic == Some(false) {
            described["trafficAccessToken"] = self.token(e2b, Token::Traffic).await?.to_string().into();
        }
        Ok(described)
    }
}
