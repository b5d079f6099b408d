//! `ax completion`.

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::exit::{self, Code};
use crate::output;

#[derive(clap::Args)]
#[command(after_help = "For bash, add this to ~/.bashrc: source <(ax completion bash)")]
pub(super) struct Args {
    /// The shell that reads the script
    shell: Shell,
}

impl Args {
    pub(super) fn execute(self) -> Result<Code> {
        // The generator panics if it cannot write.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut super::Cli::command(), "ax", &mut script);
        output::stdout(script).map(|()| exit::DONE)
    }
}
