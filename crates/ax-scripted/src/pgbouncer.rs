//! Debian's PgBouncer, on loopback, in front of a test's PostgreSQL.

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::process::{Child, Stdio};
use std::time::Duration;

use crate::{PostgresServer, free_port};

pub struct PgBouncer {
    process: Child,
    pub address: SocketAddr,
}

impl PgBouncer {
    /// `settings` are more lines for the section `[pgbouncer]`.
    pub fn start(postgres: &PostgresServer, settings: &str) -> Self {
        let (port, target) = (free_port(), postgres.address().port());
        let script = format!(
            "echo \"\\\"ax\\\" \\\"$PGPASSWORD\\\"\" > users
             printf '[databases]\n* = host=127.0.0.1 port={target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {port}\nunix_socket_dir =\nauth_type = scram-sha-256\nauth_file = users\n{settings}\n' > {port}.ini
             exec pgbouncer {port}.ini"
        );
        let process = postgres.shell(&script).stderr(Stdio::null()).spawn().expect("sh");
        let mut pooler = Self { process, address: (Ipv4Addr::LOCALHOST, port).into() };
        while TcpStream::connect(pooler.address).is_err() {
            assert!(
                matches!(pooler.process.try_wait(), Ok(None)),
                "PgBouncer does not start; scripts/test installs it"
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        pooler
    }
}

impl Drop for PgBouncer {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
