//! The reference registry, `docker-registry`, on a free loopback port.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{TestImage, digest, tool};

pub const USER: &str = "tester";
pub const PASSWORD: &str = "sesame";
const PASSWORD_BCRYPT: &str = "$2b$04$abcdefghijklmnopqrstuuinwY/tkBVrn3xrxQI/TgnMHhkvl85RW";

/// A running registry, which ends when this is dropped.
pub struct Registry {
    process: Child,
    dir: TempDir,
    address: String,
}

impl Registry {
    pub fn start() -> Self {
        Self::launch(false)
    }

    /// Starts a registry that serves only [`USER`] with [`PASSWORD`].
    pub fn start_with_login() -> Self {
        Self::launch(true)
    }

    fn launch(login: bool) -> Self {
        let dir = tempfile::tempdir().expect("make a folder");
        let path = |name| dir.path().join(name);
        let mut config = json!({
            "version": "0.1",
            // At this level a request is logged before it is answered, so counts are never behind.
            "log": {"level": "debug"},
            "storage": {"filesystem": {"rootdirectory": path("data")}},
            "http": {"addr": "127.0.0.1:0", "relativeurls": true},
        });
        if login {
            fs::write(path("htpasswd"), format!("{USER}:{PASSWORD_BCRYPT}\n")).expect("write htpasswd");
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": path("htpasswd")}});
        }
        fs::write(path("config.yml"), config.to_string()).expect("write the config");
        let log = File::create(path("log")).expect("make the log");
        let mut command = Command::new(tool("docker-registry"));
        command.arg("serve").arg(path("config.yml")).env_clear();
        command.stdout(log.try_clone().expect("share the log")).stderr(log);
        let mut registry = Self { process: command.spawn().expect("start the registry"), dir, address: String::new() };
        loop {
            let log = registry.log();
            if let Some((address, _)) = log.split_once("listening on ").and_then(|(_, rest)| rest.split_once('"')) {
                registry.address = address.to_owned();
                return registry;
            }
            assert!(matches!(registry.process.try_wait(), Ok(None)), "the registry ended: {}", registry.log());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Returns the address as `127.0.0.1:PORT`.
    pub fn address(&self) -> &str {
        &self.address
    }

    /// Pushes an image as `NAME:TAG` and returns its whole reference.
    pub fn push(&self, name: &str, image: &TestImage) -> String {
        let (repository, _) = name.split_once(':').expect("NAME:TAG");
        for blob in image.blobs() {
            let answer = self.send("POST", &format!("/v2/{repository}/blobs/uploads/"), "text/plain", b"");
            let upload = answer.lines().find_map(|line| line.strip_prefix("Location: ")).expect("an upload's URL");
            self.send("PUT", &format!("{upload}&digest={}", digest(&blob)), "application/octet-stream", &blob);
        }
        self.put_manifest(name, &image.manifest())
    }

    /// Pushes an index of images, each for the platform in its config, and returns its whole reference.
    pub fn push_index(&self, name: &str, images: &[TestImage]) -> String {
        for (index, image) in images.iter().enumerate() {
            self.push(&format!("{name}-{index}"), image);
        }
        let manifests: Value = images.iter().map(TestImage::index_entry).collect();
        let media_type = "application/vnd.oci.image.index.v1+json";
        self.put_manifest(name, &json!({"schemaVersion": 2, "mediaType": media_type, "manifests": manifests}))
    }

    /// Returns how many downloads of a config or a layer have begun.
    pub fn blob_requests(&self) -> usize {
        self.log().matches("msg=GetBlob ").count()
    }

    /// Returns how many requests for a manifest have come, with GET or with HEAD.
    pub fn manifest_requests(&self) -> usize {
        self.log().matches("msg=GetImageManifest ").count()
    }

    /// Returns how many of those were with GET, which is what Docker Hub counts.
    pub fn manifest_downloads(&self) -> usize {
        let is_download = |line: &&str| line.contains("msg=GetImageManifest ") && line.contains("method=GET");
        self.log().lines().filter(is_download).count()
    }

    /// Returns the file in which the registry keeps a blob or a manifest, for tests that damage it.
    pub fn stored(&self, digest: &str) -> PathBuf {
        let hex = digest.trim_start_matches("sha256:");
        self.dir.path().join(format!("data/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    /// Returns the text of a Docker `config.json` that is logged in to this registry.
    pub fn docker_config(&self) -> String {
        json!({"auths": {self.address(): {"auth": basic_login()}}}).to_string()
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).expect("read the log")
    }

    fn put_manifest(&self, name: &str, manifest: &Value) -> String {
        let (path, media_type) = (name.replace(':', "/manifests/"), manifest["mediaType"].as_str().unwrap_or_default());
        self.send("PUT", &format!("/v2/{path}"), media_type, manifest.to_string().as_bytes());
        format!("{}/{name}", self.address)
    }

    fn send(&self, method: &str, path: &str, media_type: &str, body: &[u8]) -> String {
        let head = format!(
            "{method} {path} HTTP/1.0\r\nHost: {}\r\nAuthorization: Basic {}\r\nContent-Type: {media_type}\r\n\
             Content-Length: {}\r\n\r\n",
            self.address,
            basic_login(),
            body.len(),
        );
        let mut stream = TcpStream::connect(&self.address).expect("reach the registry");
        let mut answer = String::new();
        stream.write_all(&[head.as_bytes(), body].concat()).expect("send a request");
        stream.read_to_string(&mut answer).expect("read the answer");
        assert!(answer.starts_with("HTTP/1.0 20"), "{method} {path}: {answer}");
        answer
    }
}

fn basic_login() -> String {
    BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))
}

impl Drop for Registry {
    fn drop(&mut self) {
        // Both calls fail only if the process has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
