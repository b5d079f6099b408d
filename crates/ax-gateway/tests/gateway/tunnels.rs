//! Tests of the connections that the gateway relays without reading.

use ax_core::egress::Verdict;
use hyper_util::client::proxy::matcher::Matcher;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::fixture::{Rig, has, output, until};

tests![
    clients_with_and_without_a_proxy_reach_what_is_allowed,
    a_denied_name_is_never_resolved_or_dialled,
    a_client_cannot_name_one_host_and_ask_for_another,
    a_wildcard_does_not_lead_to_loopback,
    a_server_may_speak_first_and_much_data_arrives_intact,
    an_edit_closes_only_what_it_no_longer_allows,
    nothing_is_dialled_that_the_run_did_not_log_or_admit,
    the_hosts_own_proxy_is_used,
    connections_past_the_limit_wait_for_their_turn,
];

const FETCH: &str = "node -e 'fetch(process.argv[1]).then(r => r.text(), e => e.message).then(console.log)'";

async fn clients_with_and_without_a_proxy_reach_what_is_allowed() {
    let rig = Rig::new(json!([{"host": "a.site.test"}, {"host": "host.ax.internal"}])).await;
    let python = "python3 -c 'import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())'";
    for client in ["curl -sS", "curl -sS --noproxy '*'", python, FETCH] {
        for url in ["https://$A/", "http://$A/", "http://host.ax.internal:$PORT/"] {
            assert_eq!(rig.sh(&format!("{client} {url}")).await, "hello", "{client} {url}");
        }
    }
    has(&rig.sh("curl -sv https://$A/").await, "issuer: CN=site authority");
    assert_eq!(rig.decided(Verdict::Allowed).len(), 13);
    assert_eq!(rig.nameserver.asked(), ["a.site.test"]);
}

async fn a_denied_name_is_never_resolved_or_dialled() {
    let rig = Rig::new(json!([{"host": "a.site.test"}])).await;
    has(&rig.sh("curl -sS https://$B/").await, "403");
    has(&rig.sh("curl -sS --noproxy '*' https://$B/").await, "access denied");
    assert_eq!(rig.sh(&format!("{FETCH} https://$B/")).await, "fetch failed");
    let advice = format!("add --allow b.site.test:{}", rig.site.port);
    has(&rig.sh("curl -sS http://$B/").await, &advice);
    has(&rig.sh("curl -sS --noproxy '*' http://$B/").await, &advice);
    has(&rig.python("socket.create_connection(os.environ['B'].split(':')).recv(1)").await, "ConnectionResetError");
    assert_eq!(rig.decided(Verdict::Denied).iter().filter(|denial| denial.reason.ends_with(&advice)).count(), 6);
    assert_eq!((rig.nameserver.asked().len(), rig.site.connections()), (0, 0));
}

async fn a_client_cannot_name_one_host_and_ask_for_another() {
    let rig = Rig::new(json!([{"host": "a.site.test"}])).await;
    has(&rig.sh("curl -sS --connect-to $B:$A https://$B/").await, "access denied");
    has(&rig.sh("curl -sS --noproxy '*' -H \"Host: $B\" http://$A/").await, "asked it for b.site.test");
    assert_eq!(rig.site.connections(), 0);
    let late = rig
        .spawn(&[
            "bash",
            "-c",
            "exec 3<>/dev/tcp/a.site.test/$PORT; until [ -e go ]; do sleep 0.01; done; \
        printf 'GET / HTTP/1.0\\r\\nHost: b.site.test\\r\\n\\r\\n' >&3; cat <&3",
        ])
        .await;
    until(|| (rig.site.connections() == 1).then_some(())).await;
    rig.sh("touch go").await;
    has(&output(late).await, "403");
    assert!(rig.site.lines().is_empty());
}

async fn a_wildcard_does_not_lead_to_loopback() {
    let rig = Rig::new(json!([{"host": "*.site.test"}])).await;
    has(&rig.sh("curl -sS http://$A/").await, "127.0.0.1 is a loopback address");
    assert_eq!(rig.sh(&format!("{FETCH} https://$A/")).await, "fetch failed");
    assert_eq!(rig.site.connections(), 0);
}

async fn a_server_may_speak_first_and_much_data_arrives_intact() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        let (mut stream, mut all) = (listener.accept().await.unwrap().0, Vec::new());
        stream.write_all(b"220 ready\n").await.unwrap();
        stream.read_to_end(&mut all).await.unwrap();
        stream.write_all(&all).await.unwrap();
    });
    let rig = Rig::new(json!([{"host": "mail.test", "port": port}])).await;
    let program = format!(
        "s = socket.create_connection(('mail.test', {port})); f = s.makefile('rb'); print(f.readline())\n\
         data = b'x' + os.urandom(20 << 20); s.sendall(data); s.shutdown(socket.SHUT_WR); print(f.read() == data)"
    );
    assert_eq!(rig.python(&program).await, "b'220 ready\\n'\nTrue");
}

async fn an_edit_closes_only_what_it_no_longer_allows() {
    let rig = Rig::new(json!([{"host": "a.site.test"}, {"host": "b.site.test"}])).await;
    let mut clients = Vec::new();
    for url in ["https://$A", "http://$A", "https://$B"] {
        let mut client = rig.spawn(&["sh", "-c", &format!("curl -sN {url}/endless || echo cut")]).await;
        client.stdout.read_exact(&mut [0; 6]).await.unwrap();
        clients.push(client);
    }
    rig.allow(json!([{"host": "b.site.test"}]));
    for client in clients.drain(..2) {
        assert_eq!(output(client).await, "cut");
    }
    assert_eq!((rig.decided(Verdict::Closed).len(), rig.gateway.activity().open_connections), (2, 1));
    rig.allow(json!([{"host": "b.site.test", "methods": ["GET"]}]));
    assert_eq!(output(clients.remove(0)).await, "cut");
}

async fn nothing_is_dialled_that_the_run_did_not_log_or_admit() {
    let rig = Rig::new(json!([{"host": "a.site.test"}])).await;
    rig.script().log_is_broken = true;
    has(&rig.sh("curl -sS http://$A/").await, "the log is broken");
    assert_eq!(rig.sh("curl -s https://$A/ || echo failed").await, "failed");
    rig.script().log_is_broken = false;
    rig.script().refuses_opaque = true;
    has(&rig.sh("curl -sS https://$A/").await, "access denied");
    assert_eq!(rig.site.connections(), 0);
}

async fn the_hosts_own_proxy_is_used() {
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://me:pw@{}", proxy.local_addr().unwrap());
    let rig = Rig::with(json!([{"host": "far.invalid"}, {"host": "a.site.test"}]), |settings| {
        settings.proxies = Matcher::builder().all(url).build();
    });
    let rig = rig.await;
    for (url, line) in [("https", "CONNECT far.invalid:443 "), ("http", "GET http://far.invalid/ ")] {
        let client = rig.spawn(&["curl", "-s", &format!("{url}://far.invalid/")]).await;
        let (mut stream, mut head) = (proxy.accept().await.unwrap().0, Vec::new());
        while !head.ends_with(b"\r\n\r\n") {
            head.push(stream.read_u8().await.unwrap());
        }
        let head = String::from_utf8(head).unwrap();
        assert!(head.starts_with(line) && head.contains("Basic bWU6cHc="), "{head}");
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await.unwrap();
        assert!(url == "http" || stream.read_u8().await.unwrap() == 0x16);
        drop(stream);
        output(client).await;
    }
    assert_eq!(rig.sh("curl -sS https://$A/").await, "hello");
}

async fn connections_past_the_limit_wait_for_their_turn() {
    let rig = Rig::new(json!([{"host": "a.site.test"}])).await;
    let hog = "import socket, signal; s = [socket.create_connection(('127.0.0.1', 15002)) for _ in range(300)]\n\
               print(flush=True); signal.pause()";
    let mut hog = rig.spawn(&["python3", "-c", hog]).await;
    hog.stdout.read_u8().await.unwrap();
    let waiting = rig.spawn(&["sh", "-c", "curl -sS https://$A/"]).await;
    until(|| (rig.gateway.activity().open_connections >= 256).then_some(())).await;
    rig.sh("true").await;
    assert_eq!(rig.gateway.activity().open_connections, 256);
    hog.handle.signal(9);
    assert_eq!(output(waiting).await, "hello");
}
