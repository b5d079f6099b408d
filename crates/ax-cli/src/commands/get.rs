//! `ax get`.

use anyhow::Result;
use ax_core::resource::Kind;
use ax_core::worker::Worker;
use ax_proto::v1::WorkersRequest;
use serde_json::json;

use crate::client::{Client, Document};
use crate::exit::{self, Code};
use crate::output::{self, Listing, Structured, say};
use crate::reference::{Many, Selection};
use crate::text;
use crate::view::table::Table;
use crate::view::{self, columns};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    targets: Many,
    /// The form of the output [default: a table]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Listing>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        if self.targets.are_workers()? {
            return workers(client, self.output).await.map(|()| exit::DONE);
        }
        let (selections, mut documents) = (self.targets.each_kind()?, Vec::new());
        for selection in &selections {
            documents.extend(selection.get(client).await?);
        }
        match self.output {
            Some(Listing::Json) => print_structured(Structured::Json, &selections[0], &documents)?,
            Some(Listing::Yaml) => print_structured(Structured::Yaml, &selections[0], &documents)?,
            Some(Listing::Name) => documents.iter().try_for_each(|document| say!("{}", document.reference()))?,
            Some(Listing::Wide) | None => {
                let is_shown = |kind: &Kind| selections.len() == 1 || documents.iter().any(|one| one.kind == *kind);
                let tables = selections
                    .iter()
                    .flat_map(|selection| selection.kinds(&documents))
                    .filter(is_shown)
                    .map(|kind| table(kind, &documents, self.output.is_some()));
                output::stdout(tables.collect::<Result<Vec<_>>>()?.join("\n"))?;
            }
        }
        Ok(exit::DONE)
    }
}

async fn workers(client: &Client, form: Option<Listing>) -> Result<()> {
    let items = client.call(async |ax| ax.workers(WorkersRequest {}).await).await?.items_json;
    let workers: Vec<Worker> = items.iter().map(|json| serde_json::from_str(json)).collect::<Result<_, _>>()?;
    match form {
        Some(Listing::Json) => Structured::Json.print(&json!({"items": workers})),
        Some(Listing::Yaml) => Structured::Yaml.print(&json!({"items": workers})),
        Some(Listing::Name) => workers.iter().try_for_each(|worker| say!("worker/{}", text::line(&worker.name))),
        Some(Listing::Wide) | None => output::stdout(view::workers::table(&workers, form.is_some())),
    }
}

pub(super) fn print_structured(form: Structured, selection: &Selection, documents: &[Document]) -> Result<()> {
    let items = documents.iter().map(Document::value).collect::<Result<Vec<_>>>()?;
    match items.as_slice() {
        [item] if selection.is_single() => form.print(item),
        _ => form.print(&json!({"items": items})),
    }
}

fn table(kind: Kind, documents: &[Document], wide: bool) -> Result<String> {
    let (mut rows, mut next) = (vec![columns::headings(kind, wide)], Vec::new());
    for document in documents.iter().filter(|document| document.kind == kind) {
        rows.push(columns::cells(document, wide)?);
        next.push(columns::next_occurrence(document)?);
    }
    columns::add_next_occurrences(&mut rows, next);
    Ok(Table::default().render(&rows))
}
