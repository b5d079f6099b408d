//! Asks before an upload that may be far more than was meant, or that holds what was kept out before.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use ax_snapshot::Bounds;

use crate::changes::{listed, shown};
use crate::exit::usage;
use crate::output::note;
use crate::terminal::Prompt;

const HUGE: Bounds = Bounds { files: 200_000, bytes: 2 << 30 };

thread_local! {
    /// A chat asks about each path once, and not before every turn.
    static REFUSED: RefCell<HashSet<PathBuf>> = RefCell::default();
}

// What the user has agreed to in advance. A doc comment here would become the help text of each command that has these.
#[derive(clap::Args, Clone, Copy, Default, PartialEq)]
pub(crate) struct Consent {
    /// Do not ask before copying your home folder, or a huge one
    #[arg(long)]
    confirm_copy: bool,
    /// Do not ask before sending files that were kept out until an agent or a later edit changed the ignore rules
    #[arg(long)]
    send_withheld: bool,
}

impl Consent {
    /// The consent for a path that a manifest names.
    pub(crate) const ANY_SIZE: Self = Self { confirm_copy: true, send_withheld: false };

    pub(crate) fn to_copy(confirm_copy: bool) -> Self {
        Self { confirm_copy, send_withheld: false }
    }

    /// Calls `scan` with the bounds that need no question, and again without any if it exceeds them and the user agrees.
    pub(super) async fn within_bounds<T>(
        self,
        path: &Path,
        ignore_file: &str,
        scan: impl AsyncFn(Option<Bounds>) -> Result<T>,
    ) -> Result<T> {
        if self.confirm_copy {
            return scan(None).await;
        }
        let (real, home) = (path.canonicalize()?, std::env::home_dir().and_then(|home| home.canonicalize().ok()));
        let which = if real.parent().is_none() || home.is_some_and(|home| home.starts_with(&real)) {
            "which holds your home folder, with its keys and logins".into()
        } else {
            match scan(Some(HUGE)).await {
                Err(error) if matches!(error.downcast_ref(), Some(ax_snapshot::Error::OutOfBounds)) => {}
                other => return other,
            }
            format!("which is over {} GiB or {} files", HUGE.bytes >> 30, HUGE.files)
        };
        let what = format!("the sandbox would get a copy of all of {}, {which}", shown(path));
        match ask(&format!("Careful: {what}.\nCopy it? [y/n] ")).await? {
            Some(true) => scan(None).await,
            Some(false) => bail!("nothing was copied; name a smaller folder, or leave things out in {ignore_file}"),
            None => Err(usage(format!(
                "{what}: name a smaller folder, leave things out in {ignore_file}, or add --confirm-copy if that is meant"
            ))),
        }
    }

    /// Returns whether to send the withheld `paths`. It asks the user, and prints a note if they stay out.
    pub(super) async fn to_send_withheld(self, paths: &[PathBuf]) -> Result<bool> {
        let names = listed(paths.iter().map(PathBuf::as_path));
        let is_new = REFUSED.with_borrow(|refused| paths.iter().any(|path| !refused.contains(path)));
        let question =
            format!("Careful: the ignore rules have changed, and no longer keep out {names}.\nSend these? [y/n] ");
        if self.send_withheld || (is_new && ask(&question).await? == Some(true)) {
            return Ok(true);
        }
        REFUSED.with_borrow_mut(|refused| refused.extend(paths.iter().cloned()));
        note!(
            "Still left out, though the ignore rules have changed: {names}. To send them, give `ax run` or `ax exec` \
             --send-withheld."
        );
        Ok(false)
    }
}

/// Asks a yes-or-no question, or returns `None` if there is no terminal.
async fn ask(question: &str) -> Result<Option<bool>> {
    let Some(mut prompt) = Prompt::open() else { return Ok(None) };
    prompt.forget_typing()?;
    let answer = prompt.ask(question).await?.unwrap_or_default();
    Ok(Some(matches!(answer.to_ascii_lowercase().as_str(), "y" | "yes")))
}
