//! PostgreSQL as other people run it: with the certificates of its manual, behind a pooler, and with a standby.

use ax_scripted::{PgBouncer, PostgresServer};
use serde_json::json;

use crate::rig::{Rig, until};

/// The commands of the chapter "Secure TCP/IP Connections with SSL", for a server, a client and one who is neither.
const CERTIFICATES: &str = "
    request() { openssl req -new -nodes -text -out $1.csr -keyout $1.key -subj /CN=$2; chmod og-rwx $1.key; }
    authority='-extfile /etc/ssl/openssl.cnf -extensions v3_ca'
    sign() { openssl x509 -req -in $1.csr -text -days ${4:-365} -CA $2.crt -CAkey $2.key -CAcreateserial -out $1.crt $3; }
    request root root; openssl x509 -req -in root.csr -text -days 3650 $authority -signkey root.key -out root.crt
    request middle middle; sign middle root \"$authority\"
    request server localhost; sign server middle
    openssl x509 -in server.crt -noout -text | grep -q 'Version: 1'
    request client ax; sign client root
    cp server.csr forged.csr; sign forged client
    cp server.csr expired.csr; sign expired root '' -1
    openssl req -new -x509 -days 365 -nodes -text -out own.crt -key server.key -subj /CN=localhost
    openssl req -new -x509 -days 365 -out impostor.crt -key client.key -subj /CN=root
    cp server.key key";

fn on(dsn: &str) -> Rig {
    let mut rig = Rig::on_sqlite();
    rig.configure(&json!({"eventlog": {"postgres": {"dsn": dsn}}}).to_string());
    rig
}

#[test]
fn the_certificates_of_postgresqls_manual_are_verified_as_libpq_does() {
    let server = PostgresServer::start();
    let (dsn, folder) = (server.database(), server.authority().with_file_name(""));
    server.sh(CERTIFICATES);
    let show = |chain: &str| {
        server.sh(&format!("cat {chain} > crt; pg_ctl restart --mode=immediate --log=log"));
    };
    let mut rig = Rig::on_sqlite();
    let mut check = |host: &str, parameters: &str, refusal: &str| {
        let parameters = parameters.replace('@', &folder.display().to_string());
        let dsn = format!("{}?hostaddr=127.0.0.1&{parameters}", dsn.replace("127.0.0.1", host));
        rig.configure(&json!({"eventlog": {"postgres": {"dsn": dsn}}}).to_string());
        let done = rig.run(&["get"]);
        assert!((done.code == 0) == refusal.is_empty() && done.err.contains(refusal), "{dsn}: {done:?}");
        rig.ax(&["daemon", "stop"]);
    };
    let full = "sslmode=verify-full&sslrootcert=@root.crt";

    show("server.crt middle.crt");
    check("localhost", "sslmode=require&ssl_max_protocol_version=TLSv1.2", "");
    check("localhost", &format!("{full}&channel_binding=require&gssencmode=disable&client_encoding=utf8"), "");
    check("other.test", full, "as its certificate does");
    check("other.test", "sslmode=verify-ca&sslrootcert=@root.crt", "");
    check("localhost", "sslmode=verify-full&sslrootcert=@impostor.crt", "sslrootcert");
    check("localhost", "sslmode=verify-full", "sslrootcert");
    show("forged.crt client.crt");
    check("localhost", full, "invalid peer certificate");
    show("expired.crt");
    check("localhost", full, "Expired");

    server.sh("echo 'hostssl all all 127.0.0.1/32 cert' > data/pg_hba.conf
               echo \"ssl_ca_file = '../root.crt'\" >> data/postgresql.auto.conf");
    show("own.crt");
    check("localhost", "sslmode=verify-full&sslrootcert=@own.crt&sslcert=@client.crt&sslkey=@client.key", "");
    check("localhost", "sslmode=verify-full&sslrootcert=@own.crt", "client certificate");
}

#[test]
fn pgbouncer_works_with_sessions_and_is_refused_by_name_without() {
    let server = PostgresServer::shared();
    let dsn = server.database();
    let through = |pooler: &PgBouncer| on(&dsn.replace(&server.address().to_string(), &pooler.address.to_string()));
    for settings in ["transaction", "transaction\nserver_round_robin = 1\nmin_pool_size = 2", "statement"] {
        let pooler = PgBouncer::start(&server, &format!("pool_mode = {settings}"));
        let refusal = through(&pooler).refused(&["get"]);
        assert!(refusal.contains("PgBouncer") && refusal.contains("pool_mode = session"), "{settings}: {refusal}");
        let locks = "SELECT count(*) FROM pg_locks JOIN pg_database ON oid = database
                     WHERE locktype = 'advisory' AND datname = current_database()";
        assert_eq!(server.query(&dsn, locks), "0");
    }
    let pooler = PgBouncer::start(&server, "pool_mode = session");
    let rig = through(&pooler);
    assert_eq!(rig.ax(&["run", "--name", "t", "--", "echo", "pooled"]), "pooled");
    rig.crash();
    assert_eq!(rig.ax(&["logs", "t"]), "pooled");
}

#[test]
fn of_several_hosts_the_primary_is_used_and_a_server_follows_a_failover() {
    let primary = PostgresServer::start();
    let (dsn, standby) = (primary.database(), primary.standby());
    let with = |hosts: String| on(&dsn.replace(&primary.address().to_string(), &hosts));
    assert!(with(standby.address().to_string()).refused(&["get"]).contains("it is a standby"));

    let rig = with(format!("{},{}", standby.address(), primary.address()));
    rig.ax(&["run", "-d", "--debug", "--name", "t", "--", "sh", "-c", "echo up; until rm go; do sleep 0.1; done 2>&-"]);
    rig.until_printed("t", "up");
    let (pid, written) = (rig.server_pid(), primary.query(&dsn, "SELECT pg_current_wal_lsn()"));
    let on_standby = dsn.replace(&primary.address().to_string(), &standby.address().to_string());
    until(|| {
        (standby.query(&on_standby, &format!("SELECT pg_last_wal_replay_lsn() >= '{written}'")) == "t").then_some(())
    });
    primary.crash();
    standby.sh("pg_ctl promote");

    rig.ax(&["ssh", "t", "--", "touch", "go"]);
    rig.ax(&["wait", "t"]);
    assert_eq!((rig.server_pid(), rig.events("t", "started").len()), (pid, 1));
}
