//! `ax watch`.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use ax_core::resource::Kind;
use ax_proto::v1::Ref;
use futures::TryStreamExt;

use crate::client::{self, Change, Client, Document};
use crate::exit::{self, Code};
use crate::output::{self, Listing, Structured, say};
use crate::reference::{Many, Selection};
use crate::view::columns;
use crate::view::table::Table;

#[derive(clap::Args)]
#[command(after_help = "With names, it exits once each has ended or been deleted. A list is watched until Ctrl-C.")]
pub(super) struct Args {
    #[command(flatten)]
    targets: Many,
    /// The form of the output; json is one object a line [default: a table]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Listing>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let selection = self.targets.or_all()?;
        let is_named = matches!(selection, Selection::Named(_));
        let first = selection.get(client).await?;
        let mut printer = Printer { output: self.output, tables: HashMap::new() };
        for kind in selection.kinds(&first) {
            let rows: Vec<_> = first.iter().filter(|document| document.kind == kind).collect();
            printer.print(kind, &rows, false)?;
        }

        let mut open: HashSet<Ref> = HashSet::new();
        for document in &first {
            if !has_ended(document)? {
                open.insert(document.pinned());
            }
        }
        let mut changes = client::watch(client, selection.lists(client, &first), &first);
        while !(is_named && open.is_empty())
            && let Some(change) = changes.try_next().await?
        {
            let (document, deleted) = match change {
                Change::Seen(document) => (document, false),
                Change::Deleted(document) => (document, true),
            };
            if !is_named || open.contains(&document.pinned()) {
                printer.print(document.kind, &[&document], deleted)?;
            }
            if deleted || has_ended(&document)? {
                open.remove(&document.pinned());
            }
        }
        Ok(exit::DONE)
    }
}

fn has_ended(document: &Document) -> Result<bool> {
    Ok(document.kind.is_run() && document.run()?.status.phase.is_ended())
}

struct Printer {
    output: Option<Listing>,
    tables: HashMap<Kind, Table>,
}

impl Printer {
    fn print(&mut self, kind: Kind, documents: &[&Document], deleted: bool) -> Result<()> {
        let value = |document: &Document| {
            let mut value = document.value()?;
            if deleted {
                value["deleted"] = true.into();
            }
            anyhow::Ok(value)
        };
        let mut each = documents.iter().copied();
        match self.output {
            Some(Listing::Json) => each.try_for_each(|document| say!("{}", value(document)?)),
            Some(Listing::Yaml) => {
                each.try_for_each(|document| say!("---").and(Structured::Yaml.print(&value(document)?)))
            }
            Some(Listing::Name) => each.try_for_each(|document| say!("{}", document.reference())),
            Some(Listing::Wide) | None => {
                let wide = self.output.is_some();
                let mut rows =
                    Vec::from_iter((!self.tables.contains_key(&kind)).then(|| columns::headings(kind, wide)));
                for document in each {
                    let mut cells = columns::cells(document, wide)?;
                    cells.extend(deleted.then(|| "deleted".into()));
                    rows.push(cells);
                }
                output::stdout(
                    self.tables.entry(kind).or_insert_with(|| Table::fitting(&columns::widest(kind))).render(&rows),
                )
            }
        }
    }
}
