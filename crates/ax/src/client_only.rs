//! On a system other than Linux, ax is only a client of a server elsewhere.

use std::pin::Pin;

use anyhow::{Result, bail};
use ax_cli::{Backend, Finding, Migrated, ServeOptions};
use ax_config::Config;
use ax_config::home::Home;

pub(crate) struct Platform;

impl Backend for Platform {
    fn serve(&self, _: ServeOptions) -> Result<()> {
        bail!("a server needs Linux")
    }

    fn migrate<'a>(&self, _: &'a Home, _: &'a Home) -> Pin<Box<dyn Future<Output = Result<Migrated>> + 'a>> {
        Box::pin(async { bail!("run `ax migrate` on the Linux machine that has the server's data") })
    }

    fn diagnose(&self, _: &Home, _: &Config) -> Vec<Finding> {
        let detail = "sandboxes need Linux: name a server with --server or AX_SERVER".into();
        vec![Finding { name: "kernel".into(), ok: false, limited: false, detail }]
    }
}
