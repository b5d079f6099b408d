//! The server's sockets in a sandbox's network.

use std::net::{SocketAddr, TcpListener, UdpSocket};

use ax_sandbox::{Error, Spec};
use rustix::net::sockopt::{ip_original_dst, ipv6_original_dst};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{Host, command, python, read_until};

tests![
    the_server_accepts_connections_from_inside,
    the_server_connects_to_a_port_inside,
    all_tcp_and_dns_arrives_at_the_egress_sockets
];

async fn the_server_accepts_connections_from_inside() {
    let host = Host::new();
    let (sandbox, neighbour) = (host.sandbox().await, host.sandbox().await);
    for port in [0, 80] {
        let listener = sandbox.listen(port).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let client = format!("import socket; print(socket.create_connection(('localhost', {port})).recv(9).decode())");
        let serve = async { listener.accept().await.unwrap().0.write_all(b"hello").await.unwrap() };
        assert_eq!(tokio::join!(python(&sandbox, &client), serve).0, "hello");
        assert!(sandbox.listen(port).await.unwrap_err().to_string().contains("in use"));
        assert!(matches!(neighbour.connect(port).await, Err(Error::NotListening { .. })));
    }
}

async fn the_server_connects_to_a_port_inside() {
    let host = Host::new();
    let sandbox = host.sandbox().await;
    for (family, address, port) in [("AF_INET", "127.0.0.1", 80), ("AF_INET6", "::1", 81)] {
        let server = format!(
            "import socket as s; l = s.create_server(('{address}', {port}), family=s.{family}); print('up', flush=True)
l.accept()[0].send(b'hello')"
        );
        let mut process = sandbox.spawn(command(&["python3", "-c", &server])).await.unwrap();
        read_until(&mut process.stdout, "up").await;
        let mut text = String::new();
        sandbox.connect(port).await.unwrap().read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "hello");
    }
}

/// The addresses are for documentation, and the sandbox's network has no way out.
async fn all_tcp_and_dns_arrives_at_the_egress_sockets() {
    let host = Host::new();
    assert!(host.sandbox().await.take_egress().is_none());
    let files = vec![("/etc/ax/note".into(), "hello".into())];
    let mut sandbox = host.start(Spec { network: true, files, ..host.spec() }).await;
    let egress = sandbox.take_egress().unwrap();
    let program = "import socket as s
for address in '192.0.2.1', '2001:db8::1': s.create_connection((address, 22))
s.socket(type=s.SOCK_DGRAM).sendto(b'query', ('192.0.2.2', 53))
own = s.create_server(('', 22)); s.create_connection(('localhost', 22)); own.accept()
print(open('/etc/ax/note').read())";
    assert_eq!(python(&sandbox, program).await, "hello");
    let checking = tokio::task::spawn_blocking(move || {
        let mut accepted = egress.redirected.into_iter().map(|socket| TcpListener::from(socket).accept().unwrap().0);
        assert_eq!(ip_original_dst(accepted.next().unwrap()).unwrap().to_string(), "192.0.2.1:22");
        let v6 = SocketAddr::from(ipv6_original_dst(accepted.next().unwrap()).unwrap());
        assert_eq!(v6.to_string(), "[2001:db8::1]:22");
        assert_eq!(UdpSocket::from(egress.dns).recv(&mut [0; 9]).unwrap(), 5);
    });
    checking.await.unwrap();
}
