//! Keeps a conversation and the user's folder in step, between turns.

use std::path::Path;

use anyhow::{Context, Result};
use ax_proto::v1::{DiffRequest, Ref};

use super::Session;
use super::opening::Opening;
use crate::changes::pull::Pull;
use crate::changes::{Folder, diff, listed, shown};
use crate::client::Client;
use crate::exit::{self, usage};
use crate::output::note;
use crate::upload::{Consent, push};

/// A conversation that goes on from an earlier command has a folder only if it knows the current or the `named` one.
pub(super) async fn find(client: &Client, opening: &Opening, named: Option<&Path>) -> Result<Option<Folder>> {
    if let Some(new) = &opening.to_create {
        return new.dir.as_deref().map(Folder::open).transpose();
    }
    let Ok(folder) = Folder::open(named.unwrap_or(Path::new("."))) else { return Ok(None) };
    match push::is_linked(client, &opening.conversation, &folder).await? {
        false if named.is_some() => Err(usage(format!(
            "conversation/{} exists, and keeps its sandbox: --dir can only name a folder that it was started from or \
             pulled into",
            opening.conversation.name
        ))),
        linked => Ok(linked.then_some(folder)),
    }
}

/// Only reports a failure, so that what the user has typed is not lost to a folder that cannot be read.
pub(super) async fn send_edits(client: &Client, run: &Ref, folder: Option<&Folder>, consent: Consent) {
    if let Some(folder) = folder
        && let Err(error) = push::push(client, run, folder, consent).await
    {
        note!("Your own changes were not sent: {}", exit::explain(&error));
    }
}

impl Session<'_> {
    /// Does what `input` says, if it is meant for ax and not for the agent.
    pub(super) async fn run_slash_command(&self, input: &str) -> bool {
        let done = match input {
            "/diff" | "/pull" if self.opening.to_create.is_some() => Err(usage("the agent has not had a turn yet")),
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
        Ok(DiffRequest { run: Some(self.opening.conversation.clone()), ..request })
    }

    async fn show_unpulled(&self) -> Result<()> {
        diff::print(self.client, self.unpulled().await?).await
    }

    async fn pull(&self) -> Result<()> {
        let folder = self.folder.as_ref().context("this chat has no folder of yours; name one with `ax pull --dir`")?;
        Pull { run: &self.opening.conversation, folder, workspace: "", named: true, paths: &[] }
            .perform(self.client)
            .await
            .map(drop)
    }

    /// A command line that finds the same folder.
    pub(super) fn hint_with_folder(&self, words: &[&str]) -> String {
        match self.folder.as_ref().filter(|folder| std::env::current_dir().is_ok_and(|here| here != folder.path)) {
            Some(folder) => self.client.hint(&[words, &["--dir", &folder.path.to_string_lossy()]].concat()),
            None => self.client.hint(words),
        }
    }

    /// After a turn that changed files.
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
        let command = self.hint_with_folder(&["pull", &format!("conversation/{}", self.opening.conversation.name)]);
        note!("Bring that home with{}: {command}", if is_chat { " /pull, or" } else { "" });
        Ok(())
    }
}
