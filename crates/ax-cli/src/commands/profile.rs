//! `ax profile`, for SDKs: prints the keys of a spec that the sandbox flags stand for.

use anyhow::Result;

use crate::exit::{self, Code};
use crate::output::say;
use crate::profile::SandboxFlags;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    sandbox: SandboxFlags,
}

impl Args {
    pub(super) fn execute(self) -> Result<Code> {
        say!("{}", serde_json::to_string(&self.sandbox.profile())?)?;
        Ok(exit::DONE)
    }
}
