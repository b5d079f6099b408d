//! The columns in which each kind is listed.

use anyhow::Result;
use ax_core::Timestamp;
use ax_core::budget::Spend;
use ax_core::manifest::{Body, HostRule, Listener};
use ax_core::resource::Kind;
use ax_core::selector::Labels;
use ax_core::summary::{RunDocument, Status};

use super::table;
use crate::client::Document;
use crate::text;

const NONE: &str = "<none>";
const LONGEST_CELL: usize = 60;

/// Returns the headings that are particular to a kind: those before AGE, and those that `-o wide` adds.
fn own_headings(kind: Kind) -> (&'static [&'static str], &'static [&'static str]) {
    match kind {
        Kind::Task => (&["PHASE", "EXIT", "REASON", "TOKENS", "COST"], &["DURATION", "ATTEMPTS", "IMAGE", "COMMAND"]),
        Kind::Sandbox => (&["PHASE", "REASON", "EXPIRES", "TOKENS", "COST"], &["SEQ", "IMAGE", "FORKED-FROM"]),
        Kind::Conversation => (&["PHASE", "AGENT", "REASON", "TOKENS", "COST"], &["SEQ", "MODEL", "PARENT"]),
        Kind::Workspace => (&["GIT-REPOS", "MCP-SERVERS", "FILES"], &["LOCAL", "IMAGE"]),
        Kind::Gateway => (&["LISTENERS", "EGRESS-HOSTS"], &[]),
        Kind::Model => (&["PROVIDER", "MODEL"], &["BASE-URL"]),
        Kind::Secret => (&["KEYS"], &[]),
        Kind::Snapshot => (&["SOURCE", "SEQ", "SIZE"], &["IMAGE"]),
        Kind::Image => (&["ORIGIN", "SIZE", "UNSHARED", "LAST-USED"], &["DIGEST"]),
    }
}

/// Returns the cells under [`own_headings`].
fn own_cells(document: &Document) -> Result<(Vec<String>, Vec<String>)> {
    Ok(match document.kind {
        Kind::Task => {
            let RunDocument { spec, status, .. } = document.run()?;
            let [tokens, cost] = spent(&status);
            let duration =
                status.started_at.map(|start| span(start, status.finished_at.unwrap_or_else(Timestamp::now)));
            let command = text::excerpt(&text::command(&spec.command), LONGEST_CELL);
            (
                vec![status.phase.to_string(), cell(status.exit_code), cell(status.reason), tokens, cost],
                vec![cell(duration), status.attempts.to_string(), spec.profile.image, command],
            )
        }
        Kind::Sandbox => {
            let RunDocument { spec, status, .. } = document.run()?;
            let [tokens, cost] = spent(&status);
            let left = status.expires_at.filter(|_| !status.phase.is_ended()).map(|end| span(Timestamp::now(), end));
            let source = status.forked_from.map(|source| source.name);
            (
                vec![status.phase.to_string(), cell(status.reason), cell(left), tokens, cost],
                vec![document.last_seq.to_string(), spec.profile.image, cell(source)],
            )
        }
        Kind::Conversation => {
            let status = document.run()?.status;
            let [tokens, cost] = spent(&status);
            (
                vec![status.phase.to_string(), status.agent, cell(status.reason), tokens, cost],
                vec![document.last_seq.to_string(), cell(status.model), status.parent],
            )
        }
        _ => resource_cells(document.manifest()?.body),
    })
}

fn resource_cells(body: Body) -> (Vec<String>, Vec<String>) {
    let joined = |items: Vec<String>| text::excerpt(&items.join(","), LONGEST_CELL);
    match body {
        Body::Workspace(spec) => (
            [spec.git.len(), spec.mcp.servers.len(), spec.files.len()].map(|count| count.to_string()).into(),
            vec![cell(spec.local.as_ref().map(|local| local.path.display())), spec.image],
        ),
        Body::Gateway(spec) => {
            let hosts = spec.egress.allowlist.hosts.iter().map(host).collect();
            (vec![joined(spec.listeners.iter().map(listener).collect()), joined(hosts)], Vec::new())
        }
        Body::Model(spec) => {
            let model = if spec.model.is_empty() { spec.provider.default_model().into() } else { spec.model };
            (vec![spec.provider.to_string(), model], vec![spec.base_url])
        }
        Body::Snapshot(spec) => (vec![spec.source, spec.seq.to_string(), size(spec.bytes)], vec![spec.image]),
        Body::Image(spec) => {
            let origin = if spec.snapshot.is_some() { "built" } else { "pulled" };
            let used = spec.last_used.map(|used| span(used, Timestamp::now()));
            (vec![origin.into(), size(spec.bytes), cell(spec.unshared_bytes.map(size)), cell(used)], vec![spec.digest])
        }
        Body::Secret(data) => (vec![joined(data.keys.into_iter().collect())], Vec::new()),
        Body::Task(_) | Body::Sandbox(_) => Default::default(),
    }
}

/// Returns a size in the largest unit of which there are ten, rounded up.
pub(crate) fn size(bytes: u64) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")].into_iter().find(|(shift, _)| bytes >> shift >= 10);
    let (shift, unit) = unit.unwrap_or((0, "B"));
    format!("{} {unit}", bytes.div_ceil(1 << shift))
}

pub(crate) fn host(rule: &HostRule) -> String {
    match rule.port {
        0 => rule.host.clone(),
        port if rule.host.contains(':') => format!("[{}]:{port}", rule.host),
        port => format!("{}:{port}", rule.host),
    }
}

pub(crate) fn listener(listener: &Listener) -> String {
    format!("{}/{}", listener.port, listener.protocol).trim_end_matches('/').into()
}

/// Returns the cells for tokens and cost, which include the run's children.
fn spent(status: &Status) -> [String; 2] {
    [status.spend().tokens().to_string(), dollars(status.spend())]
}

pub(crate) fn headings(kind: Kind, wide: bool) -> Vec<String> {
    let (usual, more) = own_headings(kind);
    let mut headings = [&["NAME", "ATESPACE"], usual, &["AGE"]].concat();
    if wide {
        headings.extend(more.iter().chain(&["LABELS"]));
    }
    table::row(&headings)
}

/// Returns long sample values of the first columns, to size a table that is printed before all its rows are known.
pub(crate) fn widest(kind: Kind) -> Vec<&'static str> {
    match kind {
        Kind::Task => vec!["run-0123456789", "", "Terminating", NONE, "DeadlineExceeded"],
        Kind::Sandbox => vec!["box-0123456789", "", "Terminating", "DeadlineExceeded"],
        Kind::Conversation => vec!["", "", "Terminating", "__planner", "CredentialMissing"],
        _ => Vec::new(),
    }
}

pub(crate) fn cells(document: &Document, wide: bool) -> Result<Vec<String>> {
    let (metadata, (usual, more)) = (&document.metadata, own_cells(document)?);
    let mut cells = vec![metadata.name.clone(), metadata.atespace.to_string()];
    cells.extend(usual);
    cells.push(metadata.creation_timestamp.map_or("<unknown>".into(), |created| span(created, Timestamp::now())));
    if wide {
        cells.extend(more.into_iter().chain([labels(&metadata.tags.labels)]));
    }
    Ok(cells.into_iter().map(|cell| if cell.is_empty() { NONE.into() } else { cell }).collect())
}

/// Returns the time until a Task's next occurrence, if it has one.
pub(crate) fn next_occurrence(document: &Document) -> Result<Option<String>> {
    let schedule = if document.kind == Kind::Task { document.run()?.status.schedule } else { None };
    Ok(schedule.and_then(|schedule| schedule.next_at).map(|next| span(Timestamp::now(), next)))
}

/// Adds the column NEXT before AGE, if any of the rows below the headings has a value for it.
pub(crate) fn add_next_occurrences(rows: &mut [Vec<String>], next: Vec<Option<String>>) {
    let column = rows[0].iter().position(|heading| heading == "AGE").filter(|_| next.iter().any(Option::is_some));
    let Some(column) = column else { return };
    for (row, cell) in rows.iter_mut().zip([Some("NEXT".into())].into_iter().chain(next)) {
        row.insert(column, cell.unwrap_or_else(|| NONE.into()));
    }
}

pub(crate) fn cell(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Formats a cost. A plus sign marks one that leaves out calls with no price.
pub(crate) fn dollars(spend: Spend) -> String {
    let more = if spend.cost_is_partial { "+" } else { "" };
    cell(spend.cost_usd.map(|cost| if cost < 1.0 { format!("${cost:.4}{more}") } else { format!("${cost:.2}{more}") }))
}

pub(crate) fn labels(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

/// Formats the time between two timestamps in the largest unit that fits, rounded down.
fn span(from: Timestamp, to: Timestamp) -> String {
    match to.duration_since(from).as_secs().max(0) {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m", seconds / 60),
        seconds @ ..86400 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86400),
    }
}
