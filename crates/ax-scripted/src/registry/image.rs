//! Builds test images, and writes them as an OCI layout or as `docker save` would.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{Compression, Layer, tool};

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

fn blob_path(bytes: &[u8]) -> String {
    format!("blobs/{}", digest(bytes).replace(':', "/"))
}

fn descriptor(media_type: &str, bytes: &[u8]) -> Value {
    json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()})
}

#[derive(Clone)]
pub struct TestImage {
    layers: Vec<Layer>,
    config: Value,
    docker_types: bool,
}

impl TestImage {
    /// The architecture of this host, as images spell it.
    pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

    /// Returns an image for this host with no layers.
    pub fn scratch() -> Self {
        let rootfs = json!({"type": "layers", "diff_ids": []});
        let config = json!({"os": "linux", "architecture": Self::ARCHITECTURE, "config": {}, "rootfs": rootfs});
        Self { layers: Vec::new(), config, docker_types: false }
    }

    /// Returns an image of a static busybox, with all its commands in `/bin`, `PATH=/bin` and the command `sh`.
    pub fn busybox() -> Self {
        let program = tool("busybox");
        let list = Command::new(&program).arg("--list").output().expect("run busybox");
        let base = Layer::new().folder("bin", 0o755).folder("tmp", 0o1777);
        let base = base.executable("bin/busybox", fs::read(program).expect("read busybox"));
        let layer = String::from_utf8_lossy(&list.stdout)
            .lines()
            .filter(|name| *name != "busybox")
            .fold(base, |layer, name| layer.symlink(&format!("bin/{name}"), "busybox"));
        Self::scratch().layer(layer).env(&["PATH=/bin"]).cmd(&["sh"])
    }

    pub fn layer(mut self, layer: Layer) -> Self {
        if let Some(diff_ids) = self.config["rootfs"]["diff_ids"].as_array_mut() {
            diff_ids.push(digest(&layer.tar()).into());
        }
        self.layers.push(layer);
        self
    }

    /// Replaces the whole environment.
    pub fn env(self, env: &[&str]) -> Self {
        self.edit_config(|config| config["config"]["Env"] = json!(env))
    }

    pub fn entrypoint(self, entrypoint: &[&str]) -> Self {
        self.edit_config(|config| config["config"]["Entrypoint"] = json!(entrypoint))
    }

    pub fn cmd(self, cmd: &[&str]) -> Self {
        self.edit_config(|config| config["config"]["Cmd"] = json!(cmd))
    }

    pub fn working_dir(self, dir: &str) -> Self {
        self.edit_config(|config| config["config"]["WorkingDir"] = json!(dir))
    }

    pub fn edit_config(mut self, edit: impl FnOnce(&mut Value)) -> Self {
        edit(&mut self.config);
        self
    }

    /// Uses Docker's media types in place of OCI's.
    pub fn docker_types(self) -> Self {
        Self { docker_types: true, ..self }
    }

    /// Returns the digest of the manifest.
    pub fn digest(&self) -> String {
        digest(self.manifest().to_string().as_bytes())
    }

    /// Returns the config, and then the layers.
    pub fn blobs(&self) -> Vec<Vec<u8>> {
        [self.config.to_string().into_bytes()].into_iter().chain(self.layers.iter().map(Layer::blob)).collect()
    }

    pub(super) fn manifest(&self) -> Value {
        let pick = |docker, oci| if self.docker_types { docker } else { oci };
        let layer_type = |layer: &Layer| match layer.compression {
            Compression::Gzip => {
                pick("application/vnd.docker.image.rootfs.diff.tar.gzip", "application/vnd.oci.image.layer.v1.tar+gzip")
            }
            Compression::Zstd => "application/vnd.oci.image.layer.v1.tar+zstd",
            Compression::Plain => "application/vnd.oci.image.layer.v1.tar",
        };
        let config_type =
            pick("application/vnd.docker.container.image.v1+json", "application/vnd.oci.image.config.v1+json");
        let own_type =
            pick("application/vnd.docker.distribution.manifest.v2+json", "application/vnd.oci.image.manifest.v1+json");
        json!({
            "schemaVersion": 2,
            "mediaType": own_type,
            "config": descriptor(config_type, self.config.to_string().as_bytes()),
            "layers": self.layers.iter().map(|layer| descriptor(layer_type(layer), &layer.blob())).collect::<Value>(),
        })
    }

    /// Returns this image's entry in an index.
    pub(super) fn index_entry(&self) -> Value {
        let manifest = self.manifest();
        let mut entry = descriptor(manifest["mediaType"].as_str().unwrap_or_default(), manifest.to_string().as_bytes());
        entry["platform"] = json!({"os": self.config["os"], "architecture": self.config["architecture"]});
        if let Some(variant) = self.config.get("variant") {
            entry["platform"]["variant"] = variant.clone();
        }
        entry
    }

    fn layout(&self, tag: &str, mut others: Vec<Value>) -> Vec<(String, Vec<u8>)> {
        let mut entry = self.index_entry();
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        others.retain(|other| other["annotations"] != entry["annotations"]);
        others.push(entry);
        let blobs = self.blobs().into_iter().chain([self.manifest().to_string().into_bytes()]);
        let mut files: Vec<_> = blobs.map(|blob| (blob_path(&blob), blob)).collect();
        files.push(("oci-layout".into(), json!({"imageLayoutVersion": "1.0.0"}).to_string().into()));
        files.push(("index.json".into(), json!({"schemaVersion": 2, "manifests": others}).to_string().into()));
        files
    }

    /// Adds the image to the OCI layout in `dir`, which may be new, and returns its reference.
    pub fn write_layout(&self, dir: &Path, tag: &str) -> String {
        let index = fs::read(dir.join("index.json")).ok().and_then(|text| serde_json::from_slice::<Value>(&text).ok());
        let others = index.and_then(|index| index["manifests"].as_array().cloned()).unwrap_or_default();
        fs::create_dir_all(dir.join("blobs/sha256")).expect("make the layout");
        for (name, content) in self.layout(tag, others) {
            fs::write(dir.join(name), content).expect("write the layout");
        }
        format!("oci:{}:{tag}", dir.display())
    }

    /// Writes what `docker save` has written since Docker 25, a tar that is also an OCI layout, and returns its
    /// reference.
    pub fn write_docker_archive(&self, file: &Path, tag: &str) -> String {
        let names: Vec<_> = self.blobs().iter().map(|blob| blob_path(blob)).collect();
        let files = self.layout(tag, Vec::new());
        save(files.into_iter().fold(Layer::new(), |tar, (name, content)| tar.file(&name, content)), &names, file, tag)
    }

    /// Writes what `docker save` wrote before Docker 25, and returns its reference.
    pub fn write_old_docker_archive(&self, file: &Path, tag: &str) -> String {
        let config = self.config.to_string();
        let mut names = vec![format!("{}.json", digest(config.as_bytes()).replace("sha256:", ""))];
        let mut tar = Layer::new().file(&names[0], config);
        for (index, layer) in self.layers.iter().enumerate() {
            let name = format!("{index}/layer.tar");
            tar = match self.layers[..index].iter().position(|earlier| earlier.tar() == layer.tar()) {
                Some(earlier) => tar.symlink(&name, &format!("../{earlier}/layer.tar")),
                None => tar.file(&name, layer.tar()),
            };
            names.push(name);
        }
        save(tar, &names, file, tag)
    }
}

fn save(tar: Layer, config_and_layers: &[String], file: &Path, tag: &str) -> String {
    let manifest = json!([{"Config": config_and_layers[0], "RepoTags": [tag], "Layers": config_and_layers[1..]}]);
    fs::write(file, tar.file("manifest.json", manifest.to_string()).tar()).expect("write the archive");
    format!("docker-archive:{}", file.display())
}
