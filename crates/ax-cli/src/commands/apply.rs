//! `ax apply`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ax_config::manifest::{self, Documents, Loaded, Source};
use ax_core::id::Atespace;
use ax_core::manifest::{Body, Manifest};
use ax_core::quantity::Span;
use ax_core::resource::Kind;
use ax_proto::v1::applied::Action;
use ax_proto::v1::{Applied, ApplyRequest, ListRequest, Ref};
use futures::{StreamExt, TryStreamExt, stream};

use crate::batch;
use crate::client::{CONCURRENT_CALLS, Client};
use crate::exit::{self, Code, usage};
use crate::output::{self, note, say};
use crate::text;
use crate::upload::{Consent, Upload, upload};

#[derive(clap::Args)]
#[command(after_help = "Every document is checked first, and then all are applied or none. Prints `created`, \
    `configured` or `unchanged` for each, and warnings on standard error. Applying a Task again \
    never runs it again: delete it first.")]
pub(super) struct Args {
    /// A YAML or JSON file, a folder of them, or - for standard input. It may be repeated
    #[arg(short, long, visible_alias = "filename", value_name = "FILE", required = true, value_hint = clap::ValueHint::AnyPath)]
    file: Vec<PathBuf>,
    /// Say what would change, and upload and store nothing
    #[arg(long)]
    dry_run: bool,
    /// Wait until the Tasks end, and exit as `ax wait` does
    #[arg(long, conflicts_with = "dry_run")]
    wait: bool,
    /// Give up waiting after this long, such as 90s or 1h30m
    #[arg(long, value_name = "DURATION", requires = "wait")]
    timeout: Option<Span>,
}

impl Args {
    pub(super) async fn execute(self, client: &Client, atespace: Option<&Atespace>) -> Result<Code> {
        let Documents { manifests: mut loaded, batches } = match manifest::load(sources(&self.file)?, atespace) {
            Ok(loaded) => loaded,
            Err(errors) => {
                note!("{}", text::prose(&errors.to_string()));
                return Ok(exit::FAILED);
            }
        };
        let check = |one| batch::manifest::check(one).with_context(|| one.location.to_string());
        let checked: Vec<_> = batches.iter().map(check).collect::<Result<_>>()?;
        let mut uploads = Vec::new();
        for Loaded { manifest, location, .. } in &mut loaded {
            uploads.extend(upload_local(client, manifest, self.dry_run).await.with_context(|| location.to_string())?);
            if !self.dry_run {
                uploads.extend(upload_copies(client, manifest).await.with_context(|| location.to_string())?);
            }
            if let Body::Model(model) = &manifest.body {
                client.add_model_key(model);
            }
        }
        let request = ApplyRequest {
            manifests_json: loaded.iter().map(|one| serde_json::to_string(&one.manifest)).collect::<Result<_, _>>()?,
            dry_run: self.dry_run,
            credentials: client.credentials(),
        };
        let mut applied =
            client.call(async |ax| ax.apply(request.clone()).await).await.context("nothing was applied")?.items;
        drop(uploads);

        let suffix = if self.dry_run { " (dry run)" } else { "" };
        let mut lines = String::new();
        for (Loaded { manifest, location, .. }, item) in loaded.iter().zip(&applied) {
            for warning in &item.warnings {
                note!("Warning: {}", text::line(&format!("{location}: {}: {warning}", manifest.name())));
            }
            lines += &format!("{}.ax.io/{} {}{suffix}\n", manifest.kind(), manifest.metadata.name, verb(item));
        }
        output::stdout(lines)?;
        // A batch comes last, so that it finds the Workspaces and the Model that it names.
        for (one, checked) in batches.iter().zip(checked) {
            let named = Ref::from(&one.name());
            let verb = if client.get(&named).await.is_ok() { "configured" } else { "created" };
            if !self.dry_run {
                batch::manifest::start(client, one, checked).await.with_context(|| one.location.to_string())?;
            }
            say!("batch.ax.io/{} {verb}{suffix}", named.name)?;
            applied.push(Applied { r#ref: Some(named), ..Applied::default() });
        }
        if self.wait { wait(client, applied, self.timeout).await } else { Ok(exit::DONE) }
    }
}

pub(super) fn sources(paths: &[PathBuf]) -> Result<Vec<Source>> {
    let is_stdin = |path: &Path| path == Path::new("-");
    if paths.iter().filter(|path| is_stdin(path)).count() > 1 {
        return Err(usage("standard input can be read only once; give `-f -` once"));
    }
    let mut sources = Vec::new();
    for path in paths {
        if is_stdin(path) {
            sources.push(Source::stream("stdin", std::io::stdin().lock()));
        } else {
            sources.extend(Source::at(path).with_context(|| format!("cannot read {}", path.display()))?);
        }
    }
    Ok(sources)
}

/// Uploads a Workspace's local folder and sets its snapshot. If the folder is gone, a manifest that `ax get` printed
/// keeps the snapshot that it names.
async fn upload_local(client: &Client, manifest: &mut Manifest, dry_run: bool) -> Result<Option<Upload>> {
    let Body::Workspace(workspace) = &mut manifest.body else { return Ok(None) };
    let Some(local) = workspace.local.as_mut().filter(|local| local.snapshot.is_none() || local.path.exists()) else {
        return Ok(None);
    };
    if dry_run {
        let import = ax_snapshot::Import::scan(&local.path, &client.private_paths());
        local.snapshot = Some(import.with_context(|| format!("cannot copy {}", local.path.display()))?.root());
        return Ok(None);
    }
    let upload = upload(client, manifest.metadata.atespace.to_string(), &local.path, false, Consent::ANY_SIZE).await?;
    local.snapshot = Some(upload.snapshot.parse()?);
    Ok(Some(upload))
}

async fn upload_copies(client: &Client, manifest: &mut Manifest) -> Result<Vec<Upload>> {
    let (Body::Task(task) | Body::Sandbox(task), mut uploads) = (&mut manifest.body, Vec::new()) else {
        return Ok(Vec::new());
    };
    for copy in task.profile.copies.iter_mut().filter(|copy| copy.text.is_none()) {
        let upload =
            upload(client, manifest.metadata.atespace.to_string(), &copy.path, true, Consent::ANY_SIZE).await?;
        copy.snapshot = Some(upload.snapshot.parse()?);
        uploads.push(upload);
    }
    Ok(uploads)
}

fn verb(item: &Applied) -> &'static str {
    match item.action() {
        Action::Created => "created",
        Action::Unchanged => "unchanged",
        Action::Configured | Action::Unspecified => "configured",
    }
}

async fn wait(client: &Client, applied: Vec<Applied>, timeout: Option<Span>) -> Result<Code> {
    let tasks: Vec<Ref> =
        applied.into_iter().filter_map(|item| item.r#ref).filter(|named| named.kind == Kind::Task.name()).collect();
    let Some(first) = tasks.first() else { return Ok(exit::DONE) };
    let atespace = if tasks.iter().all(|task| task.atespace == first.atespace) { &first.atespace } else { "*" };
    let list = ListRequest { atespace: atespace.into(), kind: first.kind.clone(), ..ListRequest::default() };
    let documents = stream::iter(&tasks).map(|task| client.get(task)).buffered(CONCURRENT_CALLS).try_collect().await?;
    super::wait::until_ended(client, documents, vec![list], timeout, None).await
}
