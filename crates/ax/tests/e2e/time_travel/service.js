// A service that keeps its state in a file: HTTP/1.1 on port 8080, HTTP/2 on 8081.
const fs = require("node:fs");
const streams = [];

function handle(request, response) {
  if (request.url.startsWith("/add/")) {
    fs.appendFileSync("added", `${request.url.slice(5)}\n`);
    response.end("added");
  } else if (request.url === "/events") {
    response.writeHead(200, { "content-type": "text/event-stream" });
    response.write("data: first\n\n");
    streams.push(response);
  } else if (request.url === "/finish") {
    for (const stream of streams.splice(0)) stream.end("data: last\n\n");
    response.end();
  } else if (request.url === "/test.Echo/Echo") {
    response.writeHead(200, { "content-type": "application/grpc" });
    response.addTrailers({ "grpc-status": "0", "x-te": request.headers.te });
    request.pipe(response);
  } else {
    response.end(`${request.httpVersion} ${request.headers.host ?? request.authority} ${request.url}`);
  }
}

// Sends each short frame back, unmasked.
function echoFrames(request, socket) {
  const key = `${request.headers["sec-websocket-key"]}258EAFA5-E914-47DA-95CA-C5AB0DC85B11`;
  const accept = require("node:crypto").createHash("sha1").update(key).digest("base64");
  socket.write(
    `HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: ${accept}\r\n\r\n`,
  );
  socket.on("data", (frame) => {
    const payload = frame.subarray(6).map((byte, index) => byte ^ frame[2 + (index % 4)]);
    socket.write(Buffer.concat([Buffer.from([frame[0], payload.length]), payload]));
    if ((frame[0] & 15) === 8) socket.end();
  });
}

require("node:http").createServer(handle).on("upgrade", echoFrames).listen(8080, "127.0.0.1");
if (process.env.HTTP2) require("node:http2").createServer(handle).listen(8081, "127.0.0.1");
