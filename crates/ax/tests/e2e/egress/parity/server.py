"""A web server with the habits of real ones. It speaks TLS and plain HTTP on one port, which it prints."""

import base64
import gzip
import hashlib
import json
import os
import socket
import ssl
import subprocess
import urllib.parse
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

# They belong to one hop, or the gateway sets them for a credential.
NOT_ECHOED = {
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "upgrade",
    "http2-settings",
    "accept-encoding",
    "x-key",
}
ZIPPED = gzip.compress(b"unzipped\n", mtime=0)
OK = b"HTTP/1.1 200 OK\r\n"
RAW = {
    "until-close": b"HTTP/1.0 200 OK\r\n\r\nthe end is the close\n",
    "folded": OK + b"X-Long: one\r\n two\r\nContent-Length: 3\r\n\r\nok\n",
    "spaced": OK + b"X-Odd : one\r\nContent-Length: 3\r\n\r\nok\n",
    "bare-newlines": b"HTTP/1.1 200\nContent-Length: 3\n\nok\n",
    "many-headers": OK + b"".join(b"Set-Cookie: c%d=1\r\n" % n for n in range(150)) + b"Content-Length: 3\r\n\r\nok\n",
    "early-hints": b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK + b"Content-Length: 3\r\n\r\nok\n",
    "trailers": OK + b"Transfer-Encoding: chunked\r\nTrailer: X-Sum\r\n\r\n3;a=b\r\nok\n\r\n0\r\nX-Sum: 1\r\n\r\n",
    "always-gzip": OK + b"Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n%s" % (len(ZIPPED), ZIPPED),
    "own-status": b"HTTP/1.1 299 All Is Well\r\nX-Latin: caf\xe9\r\nContent-Length: 0\r\n\r\n",
    "not-modified": b"HTTP/1.1 304 Not Modified\r\nContent-Length: 100\r\n\r\n",
    "cut-short": OK + b"Content-Length: 100\r\n\r\nnot all",
}
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("server.pem", "server.key")


class Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    drops_next = False

    def setup(self):
        if self.request.recv(1, socket.MSG_PEEK) == b"\x16":
            self.request = tls.wrap_socket(self.request, server_side=True)
        super().setup()

    def finish(self):
        super().finish()
        # Like many servers, it sends no close_notify.
        self.request.close()

    def log_message(self, *_):
        pass

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self.do_GET
        raise AttributeError(name)

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        pieces = []
        while size := int(self.rfile.readline(), 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def answer(self, body, status=200, headers=()):
        self.send_response_only(status)
        for name, value in [("Content-Length", len(body)), *headers]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.drops_next:
            self.close_connection = True
            return
        path = urllib.parse.urlsplit(self.path).path
        _, _, kind, *rest = path.split("/", 3)
        if kind == "raw":
            self.wfile.write(RAW[rest[0]])
            self.close_connection = True
        elif kind == "files":
            super().do_GET()
        elif kind == "git":
            self.git(rest[0])
        elif kind == "npm":
            self.npm(urllib.parse.unquote(rest[0]))
        elif kind == "socket":
            self.websocket()
        elif kind == "redirect":
            self.body()
            self.answer(b"", 307, [("Location", "/t/echo")])
        elif kind == "login" and not self.headers["Authorization"]:
            self.answer(b"", 401, [("WWW-Authenticate", 'Basic realm="t"')])
        else:
            # A keep-alive timeout that ends just as the next request arrives.
            self.drops_next = kind == "then-drop"
            sent = sorted(f"{name}: {value}" for name, value in self.headers.items() if name.lower() not in NOT_ECHOED)
            lines = [f"{self.command} {self.path}", *sent, hashlib.sha256(self.body()).hexdigest(), ""]
            self.answer("\n".join(lines).encode("latin-1"))

    def git(self, path):
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": os.getcwd(),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "anybody",
            "PATH_INFO": f"/{path}",
            "QUERY_STRING": self.path.partition("?")[2],
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
            "HTTP_GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
        }
        output = subprocess.run(["git", "http-backend"], env=variables, input=self.body(), capture_output=True).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        self.answer(body, headers=[line.split(": ", 1) for line in head.decode().split("\r\n")])

    def npm(self, name):
        version = {
            "name": name,
            "version": "1.0.0",
            "dist": {"tarball": f"https://{self.headers['Host']}/t/files/p.tgz"},
        }
        package = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
        self.answer(json.dumps(package).encode(), headers=[("Content-Type", "application/json")])

    def websocket(self):
        proof = hashlib.sha1(f"{self.headers['Sec-WebSocket-Key']}258EAFA5-E914-47DA-95CA-C5AB0DC85B11".encode())
        self.wfile.write(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
        self.wfile.write(b"Sec-WebSocket-Accept: %s\r\n\r\n" % base64.b64encode(proof.digest()))
        length, mask = self.rfile.read(2)[1] & 0x7F, self.rfile.read(4)
        text = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.rfile.read(length)))
        self.wfile.write(bytes([0x81, length]) + text.upper())
        self.close_connection = True


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
