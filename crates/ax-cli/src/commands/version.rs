//! `ax version`.

use anyhow::Result;
use ax_core::resource::API_VERSION;
use serde_json::json;

use crate::client::local::VERSION;
use crate::exit::{self, Code};
use crate::output::{Structured, say};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The form of the output [default: text]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Structured>,
}

impl Args {
    pub(super) fn execute(self) -> Result<Code> {
        match self.output {
            Some(form) => form.print(&json!({"version": VERSION, "apiVersion": API_VERSION}))?,
            None => say!("ax version {VERSION} ({API_VERSION})")?,
        }
        Ok(exit::DONE)
    }
}
