//! Synchronises a conversation's files with the user's folder between turns.

use std::path::Path;

use anyhow::{Context, Result};
use ax_proto::v1::{DiffRequest, Ref};

use super::Session;
use super::target::Target;
use crate::changes::pull::Pull;
use crate::changes::{Folder, diff, listed, shown};
use crate::client::Client;
use crate::exit::{self, usage};
use crate::output::note;
use crate::upload::{Consent, push};

/// Returns the user's folder for this conversation. An existing conversation has one only if it is linked to the
/// `named` folder, or else to the current one.
pub(super) async fn find(client: &Client, target: &Target, named: Option<&Path>) -> Result<Option<Folder>> {
    if let Some(new) = &target.to_create {
        return new.dir.as_deref().map(Folder::open).transpose();
    }
    let Ok(folder) = Folder::open(named.unwrap_or(Path::new("."))) else { return Ok(None) };
    match push::is_linked(client, &target.conversation, &folder).await? {
        false if named.is_some() => Err(usage(format!(
            "conversation/{} exists, and keeps its sandbox: --dir can only name a folder that it was started from or \
             pulled into",
            target.conversation.name
        ))),
        linked => Ok(linked.then_some(folder)),
    }
}

/// Pushes the user's edits. A failure is only reported, so that an unreadable folder does not lose what the user typed.
pub(super) async fn send_edits(client: &Client, run: &Ref, folder: Option<&Folder>, consent: Consent) {
    if let Some(folder) = folder
        && let Err(error) = push::push(client, run, folder, consent).await
    {
        note!("Your own changes were not sent: {}", exit::explain(&error));
    }
}

impl Session<'_> {
    /// Runs `input` if it is `/diff` or `/pull`, and returns whether it was.
    pub(super) async fn run_slash_command(&self, input: &str) -> bool {
        let done = match input {
            "/diff" | "/pull" if self.target.to_create.is_some() => Err(usage("the agent has not had a turn yet")),
            "/diff" => self.show_unpulled().await,
            "/pull" => self.pull().await,
            _ => return false,
        };
        done.unwrap_or_else(|error| note!("Error: {}", exit::explain(&error)));
        true
    }

    async fn unpulled(&self) -> Result<DiffRequest> {
        let request = match &self.folder {
            Some(folder) => folder.unpulled().await?,
            None => DiffRequest::default(),
        };
        Ok(DiffRequest { run: Some(self.target.conversation.clone()), ..request })
    }

    async fn show_unpulled(&self) -> Result<()> {
        diff::print(self.client, self.unpulled().await?).await
    }

    async fn pull(&self) -> Result<()> {
        let folder = self.folder.as_ref().context("this chat has no folder of yours; name one with `ax pull --dir`")?;
        Pull { run: &self.target.conversation, folder, workspace: "", named: true, paths: &[] }
            .perform(self.client)
            .await
            .map(drop)
    }

    /// Returns a command line that uses the same folder.
    pub(super) fn hint_with_folder(&self, words: &[&str]) -> String {
        match self.folder.as_ref().filter(|folder| std::env::current_dir().is_ok_and(|here| here != folder.path)) {
            Some(folder) => self.client.hint(&[words, &["--dir", &folder.path.to_string_lossy()]].concat()),
            None => self.client.hint(words),
        }
    }

    /// Lists the files that the turn changed and, in a chat, asks whether to pull them.
    pub(super) async fn offer_pull(&mut self) -> Result<()> {
        let Some(folder) = &self.folder else { return Ok(()) };
        let question = format!("Pull into {}? [y/n/d] ", shown(&folder.path));
        let changes = diff::list(self.client, self.unpulled().await?).await?;
        if changes.is_empty() {
            return Ok(());
        }
        note!("The agent changed {}.", listed(changes.iter().map(|change| change.path.as_path())));
        let is_chat = self.is_chat();
        while let Some(prompt) = self.prompt.as_mut().filter(|_| is_chat) {
            prompt.forget_typing()?;
            let answer = tokio::select! {
                answer = prompt.ask(&question) => answer?,
                () = self.interrupts.next() => {
                    note!("");
                    None
                }
            };
            match answer.map(|answer| answer.to_ascii_lowercase()).as_deref() {
                Some("y" | "yes") => return self.pull().await,
                Some("d" | "diff") => self.show_unpulled().await?,
                None | Some("n" | "no") => break,
                Some(_) => {
                    note!("Type y to merge the changes into your files, n to leave that for later, or d to see them.")
                }
            }
        }
        let command = self.hint_with_folder(&["pull", &format!("conversation/{}", self.target.conversation.name)]);
        note!("Bring that home with{}: {command}", if is_chat { " /pull, or" } else { "" });
        Ok(())
    }
}
