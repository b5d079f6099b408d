//! `ax cp`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use ax_core::spec::HOME;
use ax_proto::v1::write_files_request::{Request, Target};
use ax_proto::v1::{ReadFilesRequest, WriteFilesRequest};
use ax_snapshot::{Extractor, Item};

use crate::changes::withheld::{self, RuleFiles};
use crate::client::{CONCURRENT_CALLS, Client, Document, random_id, send_all};
use crate::each::{Each, for_each};
use crate::exit::{self, Code, usage};
use crate::reference::Reference;

#[derive(clap::Args)]
#[command(
    after_help = "A PATH is absolute, relative to where the command starts, or below ~. As with `cp -R`, a copy \
    goes into a destination folder that exists, and SOURCE/. copies what a folder holds. Write a \
    local path with a colon as ./PATH. Links are copied as links, but in an image /bin/ and /bin/. \
    name the folder that such a link leads to.\n\n\
    You can copy into a conversation, a Sandbox or a running Task. The copy starts once all of it has reached \
    the server. It has the rights of the run's user, so a folder such as /etc may need --user root.\n\n\
    `ax cp -l batch=x result.json out` writes out/TASK/result.json for each Task that matches. A Task that \
    lacks the path is reported, the others are copied, and the exit code is 1."
)]
pub(super) struct Args {
    /// REF:PATH, or a local path; with -l, a path in each Task
    source: OsString,
    /// A local path, or REF:PATH
    destination: OsString,
    /// Copy the files as they were after this event
    #[arg(long, value_name = "SEQ", value_parser = clap::value_parser!(u64).range(1..))]
    at: Option<u64>,
    /// Who writes and owns a copy into a run [default: the run's user]
    #[arg(long, value_name = "NAME|UID[:GID]", value_parser = crate::profile::user)]
    user: Option<String>,
    #[command(flatten)]
    each: Each,
}

#[derive(Debug, PartialEq)]
enum Place {
    Local(PathBuf),
    InRun(Reference, PathBuf),
}

impl Place {
    fn parse(word: &OsStr) -> Result<Self> {
        let bytes = word.as_bytes();
        match bytes.iter().position(|&byte| byte == b':') {
            Some(colon) if !matches!(bytes[0], b'/' | b'.') => {
                let run = Reference::parse(&String::from_utf8_lossy(&bytes[..colon]))?;
                let path = if colon + 1 == bytes.len() { b"." } else { &bytes[colon + 1..] };
                Ok(Self::InRun(run, OsStr::from_bytes(path).into()))
            }
            _ if word == "-" => {
                Err(usage("cp has no standard input or output; to print a file, use `ax ssh REF --at SEQ -- cat FILE`"))
            }
            _ => Ok(Self::Local(word.into())),
        }
    }
}

impl Args {
    pub(super) async fn execute(self, client: &Client) -> Result<Code> {
        if self.user.is_some() && !matches!(Place::parse(&self.destination)?, Place::InRun(..)) {
            return Err(usage("--user is for a copy into a run; a copy out of one reads any user's files"));
        }
        if self.each.is_set() {
            if self.at.is_some() {
                return Err(usage("--at is for one run, since each has a log of its own"));
            }
            let source = self.source.as_bytes();
            let path = Path::new(OsStr::from_bytes(source.strip_prefix(b":").unwrap_or(source)));
            return collect(client, &self.each.tasks(client).await?, path, self.destination.as_ref()).await;
        }
        match (Place::parse(&self.source)?, Place::parse(&self.destination)?) {
            (Place::InRun(run, path), Place::Local(destination)) => {
                let run = Some(run.get_run(client).await?.pinned());
                let request =
                    ReadFilesRequest { run, path: bytes(&path), at: self.at.unwrap_or_default(), listing: false };
                copy_out(client, request, name_of_copy(&path), &destination).await?;
            }
            (Place::Local(_), Place::InRun(..)) if self.at.is_some() => {
                return Err(usage("--at is for copying out: the past cannot be written, but `ax fork` can branch it"));
            }
            (Place::Local(source), Place::InRun(run, path)) => {
                source.symlink_metadata().with_context(|| format!("cannot read {}", source.display()))?;
                let run = Some(run.get_run(client).await?.pinned());
                let (path, name) = (bytes(&path), bytes(name_in_folder(&source)));
                copy_in(
                    client,
                    Target { run, path, name, id: random_id(), user: self.user.unwrap_or_default() },
                    source,
                )
                .await?;
            }
            _ => {
                return Err(usage(
                    "one side has to be REF:PATH, such as task/NAME:out.txt, and the other a local path",
                ));
            }
        }
        Ok(exit::DONE)
    }
}

/// Copies `path` of each Task into a folder that has the Task's name.
async fn collect(client: &Client, tasks: &[Document], path: &Path, destination: &Path) -> Result<Code> {
    std::fs::create_dir_all(destination).with_context(|| format!("cannot make {}", destination.display()))?;
    let copy = async |task: &Document| {
        let folder = destination.join(&task.metadata.name);
        std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let request = ReadFilesRequest { run: Some(task.pinned()), path: bytes(path), ..Default::default() };
        // Only an empty folder can be removed, so an earlier copy stays.
        copy_out(client, request, name_of_copy(path), &folder).await.inspect_err(|_| drop(std::fs::remove_dir(&folder)))
    };
    Ok(for_each(tasks, CONCURRENT_CALLS, copy).await)
}

fn bytes(path: impl AsRef<OsStr>) -> Vec<u8> {
    path.as_ref().as_bytes().into()
}

/// Returns the name that a copy of `source` gets in a folder. As with cp, `.` merges it into that folder.
fn name_in_folder(source: &Path) -> &OsStr {
    source.file_name().filter(|_| !source.as_os_str().as_bytes().ends_with(b"/.")).unwrap_or(OsStr::new("."))
}

/// Like [`name_in_folder`], for a path in a run. A local folder named `~` would be a trap for whoever removes it.
fn name_of_copy(source: &Path) -> &OsStr {
    let name = name_in_folder(source);
    if source == Path::new("~") && name == "~" { name_in_folder(Path::new(HOME)) } else { name }
}

async fn copy_out(client: &Client, request: ReadFilesRequest, name: &OsStr, destination: &Path) -> Result<()> {
    let mut items = client.call(async |ax| ax.read_files(request.clone()).await).await?;
    let first = Item::try_from(items.message().await?.context("the server sent no files")?)?;
    let (folder, name) = match (destination.parent(), destination.file_name()) {
        (Some(parent), Some(own_name)) if !destination.is_dir() => {
            if bytes(destination).ends_with(b"/") && !matches!(first, Item::Folder { .. }) {
                bail!("there is no folder {}", destination.display());
            }
            (if parent.as_os_str().is_empty() { Path::new(".") } else { parent }, own_name)
        }
        _ => (destination, name),
    };
    let cannot = || format!("cannot write in {}", folder.display());
    let (real, rule_files) = (folder.canonicalize().with_context(cannot)?, RuleFiles::load()?);
    let (top, source) = (real.join(name), Path::new(OsStr::from_bytes(&request.path)));
    let mut has_rules = rule_files.contains(source);
    // The user's own ignore rules stay in force when an agent's are copied over them.
    let mut guarded = |item: Item| {
        if let Item::File { path, .. } | Item::Link { path, .. } = &item
            && let path = top.join(path).components().collect::<PathBuf>()
            && rule_files.contains(&path)
        {
            has_rules = true;
            withheld::guard(&real, &path)?;
        }
        anyhow::Ok(item)
    };
    let folder = File::open(folder).with_context(cannot)?;
    let mut extractor = Extractor::new(folder.into(), name, None);
    extractor.push(guarded(first)?)?;
    while let Some(item) = items.message().await? {
        extractor.push(guarded(item.try_into()?)?)?;
    }
    // The user may move the copies on to any other folder.
    if has_rules {
        withheld::guard_all()?;
    }
    Ok(extractor.finish()?)
}

async fn copy_in(client: &Client, target: Target, source: PathBuf) -> Result<()> {
    let mut stub = client.stub().await?;
    let produce = move |send: &mut dyn FnMut(WriteFilesRequest) -> io::Result<()>| {
        send(WriteFilesRequest { request: Some(Request::Target(target)) })?;
        Ok(ax_snapshot::read_items(&source, |item| {
            send(WriteFilesRequest { request: Some(Request::Item(item.into())) })
        })?)
    };
    send_all(produce, async |requests| stub.write_files(requests).await).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_colon_names_a_run_unless_the_path_is_plainly_local() {
        let parse = |word: &str| Place::parse(word.as_ref()).unwrap();
        assert_eq!(parse("conversation/c:a:b"), Place::InRun(Reference::conversation("c"), "a:b".into()));
        assert_eq!(parse("conversation/c:"), Place::InRun(Reference::conversation("c"), ".".into()));
        for word in ["./a:b", "/a:b", "a/b"] {
            assert_eq!(parse(word), Place::Local(word.into()));
        }
    }

    #[test]
    fn a_final_dot_copies_what_a_folder_holds() {
        for (source, name) in [("a/b", "b"), ("a/b/", "b"), ("a/b/.", "."), (".", "."), ("/", ".")] {
            assert_eq!(name_in_folder(source.as_ref()), name, "{source}");
        }
    }
}
