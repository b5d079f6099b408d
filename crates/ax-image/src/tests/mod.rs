//! Tests that go through `Images::pull`. They are inside the crate so that they can shorten its times and limits.

mod access;
mod fake_registry;
mod files;
mod hops;
mod layers;
mod registries;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use ax_scripted::registry::{Layer, TestImage};
use rustix::process::{getegid, geteuid};

use crate::settings::Settings;
use crate::{Error, Image, Images, Pull};

struct Host {
    dir: PathBuf,
    images: Images,
}

impl Host {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap().keep();
        Self { images: open(&dir), dir }
    }

    /// Reopens the cache, and so forgets everything that is not on disk.
    fn restart(&mut self) {
        self.images = open(&self.dir);
    }

    fn settings(&mut self) -> &mut Settings {
        Arc::make_mut(&mut self.images.puller.settings)
    }

    async fn ask(&self, request: Pull<'_>) -> Result<Image, Error> {
        self.images.pull(request, drop).await
    }

    async fn pull(&self, reference: &str) -> Image {
        self.ask(by_owner(reference)).await.unwrap()
    }

    async fn refusal(&self, request: Pull<'_>) -> String {
        self.ask(request).await.unwrap_err().to_string()
    }

    fn layout(&self, layers: impl IntoIterator<Item = Layer>) -> String {
        layers.into_iter().fold(TestImage::scratch(), TestImage::layer).write_layout(&self.dir.join("layout"), "1")
    }

    fn unfinished(&self) -> usize {
        fs::read_dir(self.images.puller.cache.work()).unwrap().count()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        ax_snapshot::remove_tree(&self.dir).unwrap();
    }
}

fn open(dir: &Path) -> Images {
    let mut images = Images::open(&dir.join("images"), (geteuid().as_raw(), getegid().as_raw())).unwrap();
    let settings = Arc::make_mut(&mut images.puller.settings);
    settings.docker_config = Some(dir.join("config.json"));
    settings.remember_tag = Duration::ZERO;
    images
}

fn by_owner(reference: &str) -> Pull<'_> {
    Pull { reference, digest: None, scope: "default", owner: true }
}

fn saying(text: &str) -> TestImage {
    TestImage::scratch().layer(Layer::new().file("says", text))
}

/// Lists each entry below `root` as `folder/`, `file=content` or `link->target`, in order.
fn listing(root: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for entry in fs::read_dir(root).unwrap().map(Result::unwrap) {
        let (name, kind) = (entry.file_name().into_string().unwrap(), entry.file_type().unwrap());
        if kind.is_dir() {
            lines.push(format!("{name}/"));
            lines.extend(listing(&entry.path()).iter().map(|line| format!("{name}/{line}")));
        } else if kind.is_symlink() {
            lines.push(format!("{name}->{}", fs::read_link(entry.path()).unwrap().display()));
        } else {
            lines.push(format!("{name}={}", fs::read_to_string(entry.path()).unwrap()));
        }
    }
    lines.sort();
    lines
}

#[track_caller]
fn assert_says(message: &str, part: &str) {
    assert!(message.contains(part), "{message:?} lacks {part:?}");
}

/// Runs one test again in a process of its own, to change what a thread cannot, such as its user.
fn rerun(test: &str, prepare: impl FnOnce(&mut Command) -> &mut Command) {
    let output = prepare(Command::new("/proc/self/exe").args(["--exact", test])).output().unwrap();
    assert_says(&String::from_utf8_lossy(&output.stdout), "ok. 1 passed");
}
