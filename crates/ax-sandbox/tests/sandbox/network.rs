//! The server's sockets in a sandbox's network.

use ax_sandbox::Error;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{Host, command, python, read_until};

tests![the_server_accepts_connections_from_inside, the_server_connects_to_a_port_inside];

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
