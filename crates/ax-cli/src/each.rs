//! The `-l` flag of commands that otherwise take one run, and how they act on each Task that it selects.

use anyhow::{Context, Result, bail};
use ax_core::resource::Kind;
use futures::{StreamExt, stream};

use crate::client::{Client, Document};
use crate::exit::{self, Code};
use crate::output::Closed;
use crate::reference::{Selection, selector};

#[derive(clap::Args)]
pub(crate) struct Each {
    /// In place of a REF, each Task whose labels match, such as batch=nightly; if none does, each such Sandbox
    #[arg(short = 'l', long, value_parser = selector)]
    selector: Option<String>,
}

impl Each {
    pub(crate) fn is_set(&self) -> bool {
        self.selector.is_some()
    }

    /// Returns the matching Tasks or else Sandboxes, oldest first, after checking that each name is safe to use as a file
    /// name. The kinds are not mixed, because a Task and a Sandbox may have the same name.
    pub(crate) async fn tasks(&self, client: &Client) -> Result<Vec<Document>> {
        let selector = self.selector.clone().context("no selector was given")?;
        let matching = |kind| Selection::Matching { kind, selector: selector.clone(), all_atespaces: false };
        let mut tasks = matching(Kind::Task).get(client).await?;
        if tasks.is_empty() {
            tasks = matching(Kind::Sandbox).get(client).await?;
        }
        if tasks.is_empty() {
            bail!("no task matches {selector:?}, and no sandbox does");
        }
        // The Tasks of preparation stages have a dot in their names.
        let mut parts = tasks.iter().flat_map(|task| task.metadata.name.split('.'));
        parts.try_for_each(|part| Kind::Task.check_name(part))?;
        Ok(tasks)
    }
}

/// Acts on `at_once` Tasks at a time, starting them in order. A failure is reported and does not stop the others.
pub(crate) async fn for_each(tasks: &[Document], at_once: usize, act: impl AsyncFn(&Document) -> Result<()>) -> Code {
    let act = async |task| (task, act(task).await);
    let mut results = std::pin::pin!(stream::iter(tasks).map(act).buffer_unordered(at_once));
    let mut code = exit::DONE;
    while let Some((task, result)) = results.next().await {
        match result {
            Ok(()) => {}
            Err(error) if error.is::<Closed>() => return exit::OUTPUT_CLOSED,
            Err(error) if exit::explain(&error).contains(&task.reference()) => {
                code = exit::report(&error, exit::FAILED)
            }
            Err(error) => code = exit::report(&error.context(task.reference()), exit::FAILED),
        }
    }
    code
}
