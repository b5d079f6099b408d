import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createServer } from "node:http";
import { connect } from "node:net";
import { join } from "node:path";
import { Client, Denied, Invalid, Unavailable } from "../dist/index.js";
import { route } from "../dist/proxy.js";
import { BINARY, files, test, until } from "./rig.js";

const TOKEN = "a-token-of-the-tests";

/** Starts `ax serve` on a free port of loopback, and returns the port. */
async function serve(after, config) {
  files({ "serve.yaml": JSON.stringify(config) });
  const server = spawn(BINARY, ["serve", "--config=serve.yaml", "--addr=127.0.0.1:0"], {
    stdio: ["ignore", "ignore", "pipe"],
  });
  const exited = once(server, "exit");
  after(() => server.kill() && exited);
  let log = "";
  server.stderr.on("data", (data) => {
    log += data;
  });
  return until(() => {
    assert.equal(server.exitCode, null, log);
    return /127\.0\.0\.1:(\d+)/.exec(log)?.[1];
  });
}

function certificate(name) {
  const key = `-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout ${name}.key -out ${name}.pem -subj /CN=${name}`;
  const extensions = "-addext subjectAltName=DNS:localhost,DNS:ax.site.test -addext basicConstraints=CA:FALSE";
  execFileSync("openssl", `req -x509 ${key} ${extensions}`.split(" "), { stdio: "pipe" });
}

test("a remote server is reached over TLS, with a token or a certificate", async ({ newClient, after }) => {
  certificate("server");
  certificate("ann");
  files({ token: TOKEN, "project/note": "sent" });
  const port = await serve(after, {
    server: { tls: { cert_file: "server.pem", key_file: "server.key" } },
    auth: {
      tokens: [{ name: "ci", file: "token" }],
      client_ca_file: "ann.pem",
      roles: [{ role: "user", atespaces: ["web"], subjects: ["token:ci", "cert:ann"] }],
    },
  });
  const remote = { server: `https://localhost:${port}`, caFile: "server.pem", atespace: "web" };
  const box = await newClient({ ...remote, token: async () => `${TOKEN}\n` }).sandbox({ dir: "project" });
  const same = await newClient({ ...remote, certFile: "ann.pem", keyFile: "ann.key" }).getSandbox(box.name);
  assert.equal((await same.exec("cat note")).stdout, "sent");

  await assert.rejects(newClient({ ...remote, token: "another-token-altogether" }).sandboxes(), Denied);
  await assert.rejects(newClient({ ...remote, token: TOKEN, atespace: "other" }).sandboxes(), Denied);
  await assert.rejects(newClient({ ...remote, token: TOKEN, caFile: "ann.pem" }).sandboxes(), Unavailable);
});

test("a server with TLS is reached through HTTPS_PROXY, unless NO_PROXY lists it", async ({ newClient, after }) => {
  certificate("server");
  const port = await serve(after, { server: { tls: { cert_file: "server.pem", key_file: "server.key" } } });
  const asked = [];
  const proxy = createServer().on("connect", (request, client) => {
    asked.push(`${request.url} ${request.headers["proxy-authorization"]}`);
    const server = connect(port, "127.0.0.1").on("error", () => {});
    client.on("error", () => {}).write("HTTP/1.1 200 OK\r\n\r\n");
    client.pipe(server).pipe(client);
  });
  await once(proxy.listen(0, "127.0.0.1"), "listening");
  after(() => proxy.close());
  after(() => Object.assign(process.env, { HTTPS_PROXY: "", NO_PROXY: "" }));
  Object.assign(process.env, { HTTPS_PROXY: `http://ann:p%40ss@127.0.0.1:${proxy.address().port}`, NO_PROXY: "other" });
  for (const host of ["ax.site.test", "localhost"]) {
    assert.deepEqual(await newClient({ server: `https://${host}:${port}`, caFile: "server.pem" }).tasks(), []);
  }
  assert.deepEqual(asked, [`ax.site.test:${port} Basic ${btoa("ann:p@ss")}`]);

  const isDirect = (address, exempt) => {
    process.env.NO_PROXY = exempt;
    return route(address)[0] === `dns:${address}`;
  };
  for (const exempt of ["*", "a.test, site.test", "*.site.test", "ax.site.test:443"]) {
    assert(isDirect("ax.site.test:443", exempt), exempt);
  }
  assert(isDirect("10.1.2.3:1", "10.0.0.0/8") && !isDirect("ax.site.test:443", "ite.test,ax.site.test:80,10.0.0.0/8"));
  process.env.HTTPS_PROXY = "socks5://127.0.0.1:1";
  assert.throws(() => route("ax.site.test:443"), Invalid);
});

test("the router leads to a port of a Sandbox", async ({ newClient, after }) => {
  const port = await serve(after, {});
  const box = await newClient({ server: `:${port}` }).sandbox();
  await box.write("page", "served");
  await box.start("python3 -m http.server --bind 127.0.0.1 8000");
  const get = async () => (await fetch(`http://127.0.0.1:${port}/page`, { headers: box.routerHeaders(8000) })).text();
  await until(async () => (await get()) === "served");
});

test("settings that would leak a token or do nothing are refused before any connection", async ({ newClient }) => {
  assert.throws(
    () => new Client({ server: "ax.invalid:8494", token: TOKEN }),
    /not sent to ax.invalid:8494 without TLS/,
  );
  for (const options of [
    { token: TOKEN },
    { server: ":1", caFile: "a" },
    { server: "a b" },
    { server: ":1", config: "a" },
  ]) {
    assert.throws(() => new Client(options), Invalid);
  }
  await assert.rejects(newClient({ server: "unix:absent" }).sandboxes(), /is `ax serve` running there/);
  process.env.AX = "./absent";
  await assert.rejects(newClient().sandboxes(), { name: "Unavailable", message: /put ax on PATH/ });
});

test("a local server is reached though its socket's path is too long for an address", async ({ client }) => {
  process.env.AX_HOME = join(process.env.AX_HOME, "long".repeat(30));
  assert.deepEqual(await client.tasks(), []);
});
