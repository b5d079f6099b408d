//! `ax results`.

mod compare;

use anyhow::Result;
use ax_core::batch::Row;
use ax_proto::v1::Ref;

use crate::client::Client;
use crate::exit::{self, Code};
use crate::output::{self, say};
use crate::reference::Reference;
use crate::view::columns::cell;
use crate::view::results::Report;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The batch's name
    batch: String,
    /// A second batch, to show which cases it has gained and lost against the first
    other: Option<String>,
    /// Print for a program or a spreadsheet [default: a table and totals]
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Json,
    Csv,
}

const COLUMNS: &str = "index,attempt,id,task,phase,reason,exitCode,score,error,seconds,promptTokens,completionTokens,\
                       modelCalls,costUSD,message";

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        let find = async |name: &str| anyhow::Ok(Reference::parse(name)?.get_run(client).await?.pinned());
        let batch = find(&self.batch).await?;
        match (&self.other, self.output) {
            (Some(other), output) => compare::print(client, &batch, &find(other).await?, output).await?,
            (None, Some(Format::Json)) => print_json(client, &batch).await?,
            (None, Some(Format::Csv)) => {
                let mut header = Some(COLUMNS);
                let print = |row| {
                    header.take().into_iter().try_for_each(|header| say!("{header}"))?;
                    print_csv(cells(row))
                };
                client.results(&batch, print).await?;
            }
            (None, None) => {
                let mut report = Report::new(true);
                let totals = client.results(&batch, |row| report.add(row)).await?;
                report.finish(&totals)?;
            }
        }
        Ok(exit::DONE)
    }
}

/// Prints each row as it comes, so that a million need no memory.
async fn print_json(client: &Client, batch: &Ref) -> Result<()> {
    let mut before = "{\"items\": [\n";
    let print =
        |row| output::stdout(format!("{}  {}", std::mem::replace(&mut before, ",\n"), serde_json::to_string(&row)?));
    let totals = client.results(batch, print).await?;
    say!("\n], \"summary\": {}}}", serde_json::to_string_pretty(&totals)?)
}

fn cells(row: Row) -> Vec<String> {
    vec![
        row.index.to_string(),
        row.attempt.to_string(),
        as_text(cell(row.id)),
        cell(row.task),
        row.phase.to_string(),
        cell(row.reason),
        cell(row.exit_code),
        cell(row.score),
        as_text(cell(row.error)),
        cell(row.seconds),
        row.prompt_tokens.to_string(),
        row.completion_tokens.to_string(),
        row.model_calls.to_string(),
        cell(row.cost_usd),
        as_text(row.message),
    ]
}

/// Keeps a spreadsheet from running a user's or an agent's text as a formula, and a terminal from obeying it.
fn as_text(text: String) -> String {
    let text = crate::text::line(&text);
    if text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

fn print_csv(cells: Vec<String>) -> Result<()> {
    // Where a spreadsheet splits at semicolons, only quotes keep what follows one from being a cell of its own.
    let quote =
        |cell: String| if cell.contains([',', ';', '"']) { format!("\"{}\"", cell.replace('"', "\"\"")) } else { cell };
    say!("{}", Vec::from_iter(cells.into_iter().map(quote)).join(","))
}
