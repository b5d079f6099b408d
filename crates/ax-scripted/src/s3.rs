//! SeaweedFS as an S3-compatible server on loopback.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tempfile::TempDir;

use crate::relay::free_port;

const PARTS: [&str; 4] = ["s3", "master", "volume", "filer"];

pub struct S3Server {
    process: Child,
    /// The HTTP port and the gRPC port of each of SeaweedFS's services.
    ports: [(u16, u16); PARTS.len()],
    folder: TempDir,
}

impl S3Server {
    pub const BUCKET: &str = "snapshots";
    pub const ENV: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", "test-id"), ("AWS_SECRET_ACCESS_KEY", "test-secret")];

    /// Returns a server that concurrent tests share. Each test must use a prefix of its own.
    pub fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<S3Server>> = Mutex::new(Weak::new());
        crate::postgres::shared(&RUNNING, Self::start)
    }

    fn start() -> Self {
        let (folder, ports) = (tempfile::tempdir().expect("a folder"), PARTS.map(|_| (free_port(), free_port())));
        let credentials = serde_json::json!([{"accessKey": Self::ENV[0].1, "secretKey": Self::ENV[1].1}]);
        let users =
            serde_json::json!({"identities": [{"name": "test", "credentials": credentials, "actions": ["Admin"]}]});
        fs::write(folder.path().join("users"), users.to_string()).expect("a file");
        let mut command =
            Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.cache/conda-forge/seaweedfs/bin/weed"));
        let arguments = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none \
             -master.volumeSizeLimitMB=256 -volume.max=100 -volume.minFreeSpace=0 -filer.localSocket=filer.sock \
             -s3 -s3.config=users -s3.port.iceberg=0 -s3.localSocket=s3.sock";
        command.args(arguments.split(' ')).current_dir(&folder).env_clear();
        // A new server makes a second volume only after a wait, which writes may get caught in.
        command.env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1");
        for (part, (http, grpc)) in PARTS.iter().zip(ports) {
            command.args([format!("-{part}.port={http}"), format!("-{part}.port.grpc={grpc}")]);
        }
        command.stderr(File::create(folder.path().join("log")).expect("a file")).stdout(std::process::Stdio::null());
        let process = command.spawn().expect("SeaweedFS is missing; scripts/test installs it");
        let mut server = Self { process, ports, folder };
        // The server accepts a bucket before it has a volume, and the first writes can hang while it makes one, so a
        // write is tried too.
        let is_ready = |server: &Self| {
            server.request("", &["-XPUT"]);
            server
                .request("/first", &["-XPUT", "-dx", "--max-time", "1", "-Hx-amz-content-sha256: UNSIGNED-PAYLOAD"])
                .is_some()
        };
        while !is_ready(&server) {
            let log = fs::read_to_string(server.folder.path().join("log"));
            assert!(matches!(server.process.try_wait(), Ok(None)), "SeaweedFS has ended: {log:?}");
            std::thread::sleep(Duration::from_millis(100));
        }
        server
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.ports[0].0).into()
    }

    /// Returns the sizes of the objects whose keys start with `prefix`, which must be URL-encoded.
    pub fn sizes(&self, prefix: &str) -> Vec<u64> {
        let listing = self.request(&format!("?list-type=2&prefix={prefix}"), &[]).expect("a listing");
        listing.split("<Size>").skip(1).filter_map(|rest| rest.split_once('<')?.0.parse().ok()).collect()
    }

    fn request(&self, query: &str, options: &[&str]) -> Option<String> {
        let mut curl = Command::new("curl");
        curl.args(options).args(["-sf", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3", "-u"]);
        curl.arg(format!("{}:{}", Self::ENV[0].1, Self::ENV[1].1));
        let done = curl.arg(format!("http://{}/{}{query}", self.address(), Self::BUCKET)).output().expect("curl");
        done.status.success().then(|| String::from_utf8_lossy(&done.stdout).into())
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
        for (part, (_, grpc)) in PARTS.iter().zip(self.ports) {
            let _ = fs::remove_file(format!("/tmp/seaweedfs-{part}-grpc-{grpc}.sock"));
        }
    }
}
