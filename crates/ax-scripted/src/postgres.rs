//! Debian's PostgreSQL, on loopback and with TLS, in a folder of its own.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::relay::free_port;

/// PostgreSQL does not run as root.
const NOBODY: u32 = 65_534;
const PASSWORD: &str = "open-sesame";

pub struct PostgresServer {
    folder: TempDir,
    programs: PathBuf,
    user: Option<u32>,
    port: u16,
    databases: AtomicU32,
}

impl PostgresServer {
    /// Returns a server that concurrent tests share. They must not stop it.
    pub fn shared() -> Arc<Self> {
        static RUNNING: Mutex<Weak<PostgresServer>> = Mutex::new(Weak::new());
        shared(&RUNNING, Self::start)
    }

    pub fn start() -> Self {
        Self::start_on(|server| {
            let flags = "--no-sync --username=ax --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --no-locale";
            server.run("initdb", flags);
        })
    }

    /// Starts a server that streams this one's changes, until `pg_ctl promote`.
    pub fn standby(&self) -> Self {
        Self::start_on(|standby| {
            let source = format!("host=127.0.0.1 port={} user=ax password={PASSWORD}", self.port);
            standby.sh(&format!(
                "pg_basebackup --dbname='{source}' --pgdata=data --checkpoint=fast --no-sync
                 touch data/standby.signal; echo \"primary_conninfo = '{source}'\" >> data/postgresql.conf"
            ));
        })
    }

    fn start_on(make_data: impl FnOnce(&Self)) -> Self {
        let versions = fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL is missing; scripts/test installs it");
        let programs = versions.flatten().map(|version| version.path().join("bin")).max().expect("a version");
        let folder = tempfile::tempdir().expect("a folder");
        let user = (folder.path().metadata().expect("a folder").uid() == 0).then_some(NOBODY);
        let (authority, key) = (authority(), KeyPair::generate().expect("a key"));
        let certificate = CertificateParams::new(["localhost".into()]).and_then(|own| own.signed_by(&key, &authority));
        let certificate = certificate.expect("a certificate").pem();
        for (name, text) in
            [("ca", authority.pem()), ("crt", certificate), ("key", key.serialize_pem()), ("password", PASSWORD.into())]
        {
            let path = folder.path().join(name);
            fs::write(&path, text)
                .and_then(|()| fs::set_permissions(&path, PermissionsExt::from_mode(0o600)))
                .expect("a file");
            chown(&path, user, user).and_then(|()| chown(&folder, user, user)).expect("a file of ours");
        }
        let server = Self { folder, programs, user, port: free_port(), databases: AtomicU32::default() };
        make_data(&server);
        let settings = format!(
            "port = {}\nlisten_addresses = '127.0.0.1'\nunix_socket_directories = ''\nmax_connections = 200\n\
             ssl = on\nssl_cert_file = '../crt'\nssl_key_file = '../key'\n",
            server.port
        );
        fs::write(server.folder.path().join("data/postgresql.auto.conf"), settings).expect("a file");
        server.resume();
        server
    }

    /// Stops the server without a checkpoint, so that it has to recover.
    pub fn crash(&self) {
        self.run("pg_ctl", "stop --mode=immediate");
    }

    pub fn resume(&self) {
        self.run("pg_ctl", "start --log=log");
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.port).into()
    }

    /// Creates an empty database, and returns its DSN.
    pub fn database(&self) -> String {
        let name = format!("d{}", self.databases.fetch_add(1, Ordering::Relaxed));
        self.run("createdb", &format!("--host=127.0.0.1 --port={} --username=ax {name}", self.port));
        format!("postgres://ax:{PASSWORD}@{}/{name}", self.address())
    }

    /// Runs statements in the database of `dsn`, and returns the rows of the last, a line each.
    pub fn query(&self, dsn: &str, sql: &str) -> String {
        let mut psql = self.command("psql", "--no-psqlrc --quiet --tuples-only --no-align");
        let done = psql.args(["--command", sql, dsn]).output().expect("psql");
        assert!(done.status.success(), "{sql}: {}", String::from_utf8_lossy(&done.stderr));
        String::from_utf8_lossy(&done.stdout).trim_end().into()
    }

    /// Returns the PEM file of the authority that signed the server's certificate, which is for `localhost`.
    pub fn authority(&self) -> PathBuf {
        self.folder.path().join("ca")
    }

    /// Returns the PEM of an authority that has signed nothing.
    pub fn other_authority() -> String {
        authority().pem()
    }

    /// Runs a script in the server's folder, as its user. That folder has the server's `crt` and `key`, and its `data`.
    pub fn sh(&self, script: &str) {
        let done = self.shell(script).output().expect("sh");
        assert!(done.status.success(), "{script}: {}", String::from_utf8_lossy(&done.stderr));
    }

    pub(crate) fn shell(&self, script: &str) -> Command {
        let mut command = self.command("/bin/sh", "-ec");
        command.arg(script).env("PATH", format!("{}:/usr/bin:/usr/sbin", self.programs.display()));
        command
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(self.programs.join(program));
        command.args(arguments.split(' ')).current_dir(&self.folder).env_clear();
        command.env("PGDATA", "data").env("PGPASSWORD", PASSWORD);
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    fn run(&self, program: &str, arguments: &str) {
        let done = self.command(program, arguments).output().expect("a program of PostgreSQL's");
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        assert!(done.status.success(), "{program}: {}\n{log}", String::from_utf8_lossy(&done.stderr));
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        let _ = self.command("pg_ctl", "stop --mode=immediate").output();
    }
}

fn authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "a test's authority");
    CertifiedIssuer::self_signed(params, KeyPair::generate().expect("a key")).expect("an authority")
}

/// Returns the server in `running`, and starts one if no test holds it.
pub(crate) fn shared<T>(running: &Mutex<Weak<T>>, start: impl FnOnce() -> T) -> Arc<T> {
    let mut running = running.lock().unwrap_or_else(PoisonError::into_inner);
    let server = running.upgrade().unwrap_or_else(|| Arc::new(start()));
    *running = Arc::downgrade(&server);
    server
}
