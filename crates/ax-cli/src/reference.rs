//! How a command line names runs and resources.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use ax_core::resource::Kind;
use ax_core::selector::Selector;
use ax_proto::v1::{ListRequest, Ref};
use futures::{StreamExt, TryStreamExt, stream};

use crate::client::{CONCURRENT_CALLS, Client, Document};
use crate::exit::usage;
use crate::status::is_missing;

/// A run or resource as the user named it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Reference {
    /// This is `None` for a bare name, which names a Task or, if there is no such Task, a Sandbox.
    kind: Option<Kind>,
    name: String,
}

impl Reference {
    pub(crate) fn conversation(id: &str) -> Self {
        Self { kind: Some(Kind::Conversation), name: id.into() }
    }

    pub(crate) fn sandbox(name: &str) -> Self {
        Self { kind: Some(Kind::Sandbox), name: name.into() }
    }

    /// Parses `KIND/NAME` or a bare name.
    pub(crate) fn parse(word: &str) -> Result<Self> {
        let (kind, name) = match word.split_once('/') {
            Some((kind, name)) => (Some(parse_kind(kind)?), name),
            None => (None, word),
        };
        if name.is_empty() {
            return Err(usage(format!("{word:?} has no name: write task/NAME, sandbox/NAME or conversation/ID")));
        }
        Ok(Self { kind, name: name.into() })
    }

    /// Parses `KIND NAME…`, or else each word as a reference of its own.
    pub(crate) fn parse_all(words: &[String]) -> Result<Vec<Self>> {
        if let [first, names @ ..] = words
            && !names.is_empty()
            && let Ok(kind) = parse_kind(first)
        {
            return Ok(names.iter().map(|name| Self { kind: Some(kind), name: name.clone() }).collect());
        }
        words.iter().map(|word| Self::parse(word)).collect()
    }

    /// Returns the reference that `words` start with, and the words after it.
    pub(crate) fn parse_first(words: &[String]) -> Result<(Self, &[String])> {
        if let [kind, name, rest @ ..] = words
            && let Ok(kind) = parse_kind(kind)
        {
            return Ok((Self { kind: Some(kind), name: name.clone() }, rest));
        }
        let (word, rest) =
            words.split_first().ok_or_else(|| usage("name a run, as task/NAME, sandbox/NAME or conversation/ID"))?;
        Ok((Self::parse(word)?, rest))
    }

    pub(crate) fn is_run(&self) -> bool {
        self.kind.is_none_or(Kind::is_run)
    }

    pub(crate) fn to_ref(&self, client: &Client) -> Ref {
        let kind = self.kind.unwrap_or(Kind::Task).to_string();
        let name = match self.kind {
            Some(Kind::Image) => ax_core::spec::anchor_image(&self.name, &std::env::current_dir().unwrap_or_default()),
            _ => self.name.clone(),
        };
        Ref { atespace: client.atespace(), kind, name, uid: String::new() }
    }

    /// Fetches what is named. Unlike `get`, it gives no advice, so a missing run is always NOT_FOUND.
    pub(crate) async fn find(&self, client: &Client) -> Result<Document> {
        let named = self.to_ref(client);
        let found = client.get(&named).await;
        if self.kind.is_none() && found.as_ref().is_err_and(is_missing) {
            let sandbox = client.get(&Ref { kind: Kind::Sandbox.to_string(), ..named }).await;
            if !sandbox.as_ref().is_err_and(is_missing) {
                return sandbox;
            }
        }
        found
    }

    pub(crate) async fn get(&self, client: &Client) -> Result<Document> {
        let found = self.find(client).await;
        let conversation = Self::conversation(&self.name).to_ref(client);
        if self.kind.is_none() && found.as_ref().is_err_and(is_missing) && client.get(&conversation).await.is_ok() {
            bail!("there is no task {0:?}; for the conversation, write conversation/{0}", self.name);
        }
        found
    }

    /// Like `get`, for a command that works only on Sandboxes. A bare name then names no Task.
    pub(crate) async fn get_sandbox(&self, client: &Client) -> Result<Document> {
        match self.kind {
            None | Some(Kind::Sandbox) => client.get(&Self::sandbox(&self.name).to_ref(client)).await,
            Some(kind) => Err(usage(format!("this works on a sandbox, not on a {kind}"))),
        }
    }

    /// Whether this can name the run that prints as `KIND/NAME`, which need not exist any more.
    pub(crate) fn matches(&self, run: &str) -> bool {
        let kinds = self.kind.map_or(vec![Kind::Task, Kind::Sandbox], |kind| vec![kind]);
        kinds.iter().any(|kind| format!("{kind}/{}", self.name) == run)
    }

    /// Like `get`, but refuses a kind that is not a run.
    pub(crate) async fn get_run(&self, client: &Client) -> Result<Document> {
        self.kind.map_or(Ok(()), require_run)?;
        self.get(client).await
    }
}

/// Parses a kind, including the form `task.ax.io` that commands print.
fn parse_kind(text: &str) -> Result<Kind> {
    text.strip_suffix(".ax.io").unwrap_or(text).parse().map_err(usage)
}

fn require_run(kind: Kind) -> Result<()> {
    if kind.is_run() {
        Ok(())
    } else {
        Err(usage(format!("this works on a task, a sandbox or a conversation, not on a {kind}")))
    }
}

// The arguments of a command that takes one run. This is no doc comment, because clap would show that as help.
#[derive(clap::Args)]
pub(crate) struct One {
    /// task/NAME, sandbox/NAME, conversation/ID, KIND NAME, or the bare name of a Task or a Sandbox
    #[arg(value_name = "REF", required = true)]
    words: Vec<String>,
}

impl One {
    pub(crate) fn parse_words(words: &[String]) -> Result<Reference> {
        let one = <[Reference; 1]>::try_from(Reference::parse_all(words)?);
        one.map(|[reference]| reference)
            .map_err(|_| usage("name one run, as task/NAME, sandbox/NAME or conversation/ID; a command goes after --"))
    }

    pub(crate) fn parse(&self) -> Result<Reference> {
        Self::parse_words(&self.words)
    }
}

// The arguments of a command that takes any number of runs or resources. This is no doc comment, because clap would
// show that as help.
#[derive(clap::Args)]
pub(crate) struct Many {
    /// task/NAME, sandbox/NAME, conversation/ID, KIND NAME… or bare names; or a KIND alone [default: tasks]
    #[arg(value_name = "REF")]
    words: Vec<String>,
    /// Only those whose labels match, such as batch=nightly,tier!=slow
    #[arg(short = 'l', long, value_parser = selector)]
    selector: Option<String>,
    /// All of the kind
    #[arg(long, conflicts_with = "selector")]
    all: bool,
    /// In every atespace
    #[arg(short = 'A', long)]
    all_atespaces: bool,
}

/// Parses `-l`. An empty selector is refused, because an unset shell variable would otherwise match everything.
pub(crate) fn selector(text: &str) -> Result<String> {
    if text.trim().is_empty() {
        bail!("it is empty; --all selects everything");
    }
    text.parse::<Selector>()?;
    Ok(text.into())
}

#[derive(Debug, PartialEq)]
pub(crate) enum Selection {
    Named(Vec<Reference>),
    Matching { kind: Kind, selector: String, all_atespaces: bool },
}

impl Many {
    /// Whether the arguments ask for `workers`, which are not resources and which only `ax get` lists.
    pub(crate) fn are_workers(&self) -> Result<bool> {
        match self.words.as_slice() {
            [kind, names @ ..] if matches!(kind.as_str(), "workers" | "worker") => match (names, &self.selector) {
                ([], None) => Ok(true),
                _ => Err(usage("workers are listed all together, so give neither names nor -l")),
            },
            _ => Ok(false),
        }
    }

    /// Returns the selection for a command that only reads. With no names, everything of the kind is selected.
    pub(crate) fn or_all(&self) -> Result<Selection> {
        let kind = match self.words.as_slice() {
            [] => Some(Kind::Task),
            [word] => parse_kind(word).ok(),
            _ => None,
        };
        match kind {
            Some(kind) => {
                let selector = self.selector.clone().unwrap_or_default();
                Ok(Selection::Matching { kind, selector, all_atespaces: self.all_atespaces })
            }
            None if self.all || self.all_atespaces || self.selector.is_some() => {
                Err(usage("names cannot be combined with -l, --all or -A"))
            }
            None => Reference::parse_all(&self.words).map(Selection::Named),
        }
    }

    /// Like `or_all`, but also accepts several kinds, as in `all` or `tasks,workspaces`.
    pub(crate) fn each_kind(&self) -> Result<Vec<Selection>> {
        let kinds = match self.words.as_slice() {
            [word] if word == "all" => "tasks,sandboxes,conversations,workspaces,gateways,models,secrets,snapshots",
            [word] if word.contains(',') && !word.contains('/') => word,
            _ => return Ok(vec![self.or_all()?]),
        };
        let (selector, all_atespaces) = (self.selector.clone().unwrap_or_default(), self.all_atespaces);
        let matching =
            |kind| Ok(Selection::Matching { kind: parse_kind(kind)?, selector: selector.clone(), all_atespaces });
        kinds.split(',').map(matching).collect()
    }

    /// Like `explicit`, but also accepts several kinds together with -l or --all.
    pub(crate) fn explicit_kinds(&self) -> Result<Vec<Selection>> {
        if self.all || self.selector.is_some() { self.each_kind() } else { Ok(vec![self.explicit()?]) }
    }

    /// Whether the arguments stand for every kind.
    pub(crate) fn is_every_kind(&self) -> bool {
        self.words == ["all"]
    }

    /// Returns the selection for a command that changes things. A whole kind is selected only by -l or --all.
    pub(crate) fn explicit(&self) -> Result<Selection> {
        match self.or_all()? {
            Selection::Matching { kind, .. } if !self.all && self.selector.is_none() => {
                Err(usage(format!("say which: {kind}/NAME, -l SELECTOR or --all")))
            }
            selection => Ok(selection),
        }
    }
}

impl Selection {
    /// Returns the kinds that are selected. A bare name's kind is known only from the documents that were `found`.
    pub(crate) fn kinds(&self, found: &[Document]) -> BTreeSet<Kind> {
        match self {
            Self::Named(references) => {
                references.iter().filter_map(|named| named.kind).chain(found.iter().map(|one| one.kind)).collect()
            }
            Self::Matching { kind, .. } => [*kind].into(),
        }
    }

    pub(crate) fn of_runs(self) -> Result<Self> {
        self.kinds(&[]).into_iter().try_for_each(require_run).map(|()| self)
    }

    /// Returns one list request for each kind. Together they cover everything that is selected.
    pub(crate) fn lists(&self, client: &Client, found: &[Document]) -> Vec<ListRequest> {
        let mut list = ListRequest { atespace: client.atespace(), ..Default::default() };
        if let Self::Matching { selector, all_atespaces, .. } = self {
            list.selector.clone_from(selector);
            if *all_atespaces {
                list.atespace = "*".into();
            }
        } else {
            // This selector matches everything, including the runs of preparation stages, which lists otherwise hide.
            list.selector = format!("{}!=-", ax_core::prepare::LABEL);
        }
        self.kinds(found).into_iter().map(|kind| ListRequest { kind: kind.to_string(), ..list.clone() }).collect()
    }

    /// Fetches what is selected. A name that cannot be fetched gives an error in its place.
    pub(crate) async fn each(&self, client: &Client) -> Result<Vec<Result<Document>>> {
        match self {
            Self::Named(references) => {
                Ok(stream::iter(references).map(|named| named.get(client)).buffered(CONCURRENT_CALLS).collect().await)
            }
            Self::Matching { .. } => {
                let lists = stream::iter(self.lists(client, &[])).then(|list| client.list(list));
                Ok(lists.try_concat().await?.into_iter().map(Ok).collect())
            }
        }
    }

    pub(crate) async fn get(&self, client: &Client) -> Result<Vec<Document>> {
        self.each(client).await?.into_iter().collect()
    }

    pub(crate) fn is_single(&self) -> bool {
        matches!(self, Self::Named(references) if references.len() == 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn many(line: &str) -> Many {
        let words = line.split_whitespace().map(String::from).collect();
        Many { words, selector: None, all: false, all_atespaces: false }
    }

    fn named(kind: Option<Kind>, name: &str) -> Reference {
        Reference { kind, name: name.into() }
    }

    #[test]
    fn every_spelling_of_a_task_names_it() {
        for line in ["task/a", "Tasks/a", "task a", "task.ax.io/a"] {
            assert_eq!(many(line).explicit().unwrap(), Selection::Named(vec![named(Some(Kind::Task), "a")]), "{line}");
        }
        assert_eq!(many("a b").explicit().unwrap(), Selection::Named(vec![named(None, "a"), named(None, "b")]));
    }

    #[test]
    fn a_conversation_id_may_hold_slashes() {
        for line in ["conversation/a/b", "conversation a/b"] {
            assert_eq!(One::parse_words(&many(line).words).unwrap(), Reference::conversation("a/b"));
        }
    }

    #[test]
    fn acting_on_a_whole_kind_has_to_be_asked_for() {
        assert!(many("tasks").or_all().is_ok());
        assert!(many("tasks").explicit().is_err());
        assert!(many("").explicit().is_err());
        assert!(Many { all: true, ..many("tasks") }.explicit().is_ok());
        assert!(Many { all: true, ..many("task a") }.explicit().is_err());
        assert!(selector(" ").is_err());
    }
}
