//! E2B's network options, as the rules of a Sandbox's gateway.

use std::net::IpAddr;

use ax_core::egress::IpNet;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::account::Account;
use super::sandbox::{Options, write_annotation};
use super::{Adapter, OtherKeys, Result, parse, refuse};
use crate::error::invalid;

/// A rule that allows nothing. With it a Sandbox has a gateway, which can get other rules later.
const NOTHING: &str = "!0.0.0.0/0";

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Network {
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub(super) internet: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    allow_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deny_out: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) allow_public_traffic: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expose_localhost_ports: Option<bool>,
    /// The `Host` that a port's requests get, in which `${PORT}` stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) mask_request_host: Option<String>,
    #[serde(flatten, skip_serializing)]
    others: OtherKeys,
}

fn block(text: &str) -> Option<IpNet> {
    text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))
}

impl Network {
    /// The value of `spec.allow`. There `*` stands for public addresses only.
    pub(super) fn rules(&self) -> Result<Vec<String>> {
        refuse(&self.others)?;
        if self.expose_localhost_ports == Some(false) {
            return Err(invalid("ax reaches all ports on a sandbox's loopback; leave out exposeLocalhostPorts").into());
        }
        let is_everything = |block: &IpNet| block.prefix_len() == 0 && block.addr().is_ipv4();
        let denied = self.deny_out.iter().flatten().map(|text| {
            block(text).ok_or_else(|| invalid(format!("denyOut takes addresses and blocks, which {text:?} is not")))
        });
        let denied = denied.collect::<Result<Vec<_>, _>>()?;
        let allowed = self.allow_out.iter().flatten();
        let allowed = allowed.map(|text| if block(text).is_some_and(|it| is_everything(&it)) { "*" } else { text });
        let mut rules = Vec::from_iter(allowed.map(String::from));
        // What is allowed comes before what is denied.
        if self.internet != Some(false) && !denied.iter().any(is_everything) && !rules.iter().any(|rule| rule == "*") {
            rules.push("*".into());
            rules.extend(denied.iter().map(|block| format!("!{block}")));
        }
        Ok(if rules.is_empty() { vec![NOTHING.into()] } else { rules })
    }
}

/// Replaces the rules for going out. They hold for open connections too.
pub(super) async fn update(
    State(e2b): Adapter,
    account: Account,
    Path(id): Path<String>,
    body: Bytes,
) -> Result<StatusCode> {
    let (sandbox, asked) = (account.sandbox(&e2b, &id).await?, parse::<Network>(&body)?);
    let (allow, Network { internet, allow_out, deny_out, .. }) = (asked.rules()?, asked);
    let network = Network { internet, allow_out, deny_out, ..sandbox.options.network };
    let options = Options { network, ..sandbox.options };
    let editing = e2b.applier.edit_run(account.caller, &sandbox.record, move |tags, spec| {
        write_annotation(tags, &options);
        spec.profile.allow = allow;
    });
    Ok(editing.await.map(|_| StatusCode::NO_CONTENT)?)
}
