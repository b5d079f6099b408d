//! Clients and protocols beyond HTTPS, and the host's own proxy.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::mpsc;
use std::{fs, thread};

use super::web::Web;

/// Serves each connection on a thread of its own, and returns the port.
fn listen(serve: impl Fn(TcpStream) + Clone + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(stream));
        }
    });
    port
}

#[test]
fn ssh_and_a_raw_socket_reach_an_allowed_port_where_the_server_speaks_first() {
    let (web, (heard, hearing)) = (Web::new(), mpsc::channel());
    let port = listen(move |mut stream| {
        stream.write_all(b"SSH-2.0-Scripted\r\n").unwrap();
        heard.send(BufReader::new(&stream).lines().next().unwrap().unwrap()).unwrap();
    });
    let script = format!(
        "ssh -v -p {port} a.site.test 2>&1 | grep -o 'version Scripted'
         exec 3<>/dev/tcp/a.site.test/{port}; head -1 <&3; echo raw >&3; cat <&3
         head -1 </dev/tcp/b.site.test/{port}"
    );
    let done = web.rig.run(&["run", "--allow", &format!("a.site.test:{port}"), "--", "bash", "-c", &script]);
    assert_eq!(done.out, "version Scripted\nSSH-2.0-Scripted", "{}", done.err);
    assert!(done.err.contains(&format!("add --allow b.site.test:{port}")), "{}", done.err);
    let heard: Vec<_> = hearing.try_iter().collect();
    assert!(matches!(&heard[..], [ssh, raw] if ssh.starts_with("SSH-2.0-OpenSSH") && raw == "raw"), "{heard:?}");
}

#[test]
fn npm_installs_from_an_allowed_server() {
    let Web { rig, site, a, .. } = &Web::new();
    rig.write("package/package.json", r#"{"name": "demo", "version": "1.0.0"}"#);
    assert!(
        Command::new("tar").args(["czf", "demo.tgz", "package"]).current_dir(rig.work()).status().unwrap().success()
    );
    site.put("demo.tgz", fs::read(rig.work().join("demo.tgz")).unwrap());
    let script = format!(
        "npm install --silent --no-audit --no-update-notifier --registry https://{a} https://{a}/files/demo.tgz && ls node_modules"
    );
    assert_eq!(rig.ax(&["run", "--allow", a, "--", "sh", "-c", &script]), "demo");
}

#[test]
fn the_hosts_proxy_is_used_for_all_but_what_it_exempts() {
    let (mut web, (asked, asking)) = (Web::new(), mpsc::channel());
    let site = web.site.port;
    let port = listen(move |mut client| {
        let head: Vec<_> =
            BufReader::new(&client).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        asked.send(head[0].clone()).unwrap();
        let mut server = TcpStream::connect(("127.0.0.1", site)).unwrap();
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut from, &mut to));
        let _ = io::copy(&mut server, &mut client);
    });
    web.rig.env.extend([("HTTPS_PROXY", format!("http://127.0.0.1:{port}")), ("NO_PROXY", "exempt.invalid".into())]);
    // Only the proxy finds a way to a name below `.invalid`. The site's own names lead to the host's loopback.
    let a = &web.a;
    let script =
        format!("for host in far.invalid exempt.invalid {a}; do curl -fks https://$host/ || printf failed; echo; done");
    let out = web.rig.ax(&["run", "--allow", "*.invalid", "--allow", a, "--", "sh", "-c", &script]);
    assert_eq!(out, "hello\nfailed\nhello");
    assert_eq!(asking.try_iter().collect::<Vec<_>>(), ["CONNECT far.invalid:443 HTTP/1.1"]);
}
