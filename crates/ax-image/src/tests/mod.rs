//! Tests that go through `Images::pull`. They are inside the crate so that they can shorten its times and limits.

mod access;
mod built;
mod eviction;
mod fake_registry;
mod files;
mod hops;
mod layers;
mod mirrors;
mod properties;
mod registries;
mod retries;

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use ax_core::owner::IdMap;
use ax_scripted::registry::{Layer, TestImage};
use rustix::process::{getegid, geteuid};

use self::fake_registry::{FakeRegistry, reply, stored};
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

    async fn names(&self) -> Vec<String> {
        self.images.list("default", true).await.unwrap().into_iter().map(|image| image.name).collect()
    }

    fn disk(&self) -> u64 {
        ax_snapshot::disk_usage(&self.dir.join("images"))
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
    let mut images = Images::open(&dir.join("images")).unwrap();
    let settings = Arc::make_mut(&mut images.puller.settings);
    settings.docker_config = Some(dir.join("config.json"));
    settings.remember_tag = Duration::ZERO;
    settings.patience.first_pause = Duration::from_millis(1);
    images
}

fn by_owner(reference: &str) -> Pull<'_> {
    let ids = IdMap::single(geteuid().as_raw(), getegid().as_raw());
    Pull { reference, digest: None, scope: "default", owner: true, logins: &[], space: None, ids, is_legacy: false }
}

fn saying(text: &str) -> TestImage {
    TestImage::scratch().layer(Layer::new().file("says", text))
}

/// Runs a shell script in a real overlay of the image's layers, and returns its lines in order.
fn look(image: &Image, script: &str) -> Vec<String> {
    let dir = tempfile::tempdir().unwrap();
    // The options of one mount must fit into a page, so the layers get short names.
    for (index, layer) in image.layers.iter().enumerate() {
        std::os::unix::fs::symlink(layer, dir.path().join(index.to_string())).unwrap();
    }
    let lowers: String = (0..image.layers.len()).map(|index| format!("{index}:")).collect();
    let mount = format!("mkdir empty top; mount -t overlay overlay -o userxattr,lowerdir={lowers}empty top; cd top");
    let mut command = Command::new("unshare");
    let output = command.args(["-Urm", "sh", "-ec", &format!("{mount}; {script}")]).current_dir(&dir).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut lines: Vec<_> = String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect();
    lines.sort();
    lines
}

/// Lists each entry that a sandbox would see as `folder/`, `file=content` or `link->target`, in order.
fn listing(image: &Image) -> Vec<String> {
    let each =
        r"-type d -printf '%P/\n' -o -type l -printf '%P->%l\n' -o -type f -printf '%P=' -exec cat {} ';' -printf '\n'";
    look(image, &format!(r"find . -mindepth 1 '(' {each} -o -printf '%P:%y\n' ')'"))
}

/// Returns a host with a fake registry that gives `answer` the head of each request and the right response to it, and
/// the reference of the image there. Its tag is `1`.
async fn served(
    image: &TestImage,
    mut answer: impl FnMut(&str, Vec<u8>) -> Vec<u8> + Send + 'static,
) -> (Host, FakeRegistry, String) {
    let host = Host::new();
    image.write_layout(&host.dir, "1");
    let (dir, digest) = (host.dir.clone(), image.digest());
    let registry = FakeRegistry::start(Ipv4Addr::LOCALHOST, move |path, head| match path.ends_with("/manifests/1") {
        true if head.starts_with("HEAD") => {
            answer(head, reply(&format!("200 OK\r\nDocker-Content-Digest: {digest}"), b""))
        }
        true => answer(head, stored(&dir, &digest)),
        false => answer(head, stored(&dir, path)),
    });
    let registry = registry.await;
    let reference = format!("{}/app:1", registry.address);
    (host, registry, reference)
}

/// Returns bytes that do not compress.
fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        (&self.digest, &self.layers) == (&other.digest, &other.layers)
    }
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
