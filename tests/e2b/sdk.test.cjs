// E2B's SDK for JavaScript. test_methods.py runs this under `ax e2b`, with the SDK in NODE_PATH.

const assert = require("node:assert/strict");
const http = require("node:http");
const { test } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");
// biome-ignore lint/correctness/noUnresolvedImports: it is found through NODE_PATH.
const e2b = require("e2b");

const { Sandbox } = e2b;
assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/);

async function create(t, options) {
  const box = await Sandbox.create(options);
  t.after(() => box.kill());
  return box;
}

async function until(condition) {
  while (!(await condition())) await sleep(20);
}

test("commands run, fail, time out, are fed and are killed", async (t) => {
  const box = await create(t, { envs: { A: "a" } });
  assert.equal((await box.commands.run("echo $(whoami) $A $B", { envs: { B: "é" } })).stdout, "user a é\n");
  await assert.rejects(box.commands.run("echo bad >&2; exit 3"), (error) => error.exitCode === 3 && error.stderr === "bad\n");
  await assert.rejects(box.commands.run("sleep 600", { timeoutMs: 300 }), e2b.TimeoutError);
  let handle = await box.commands.run("cat", { background: true, stdin: true });
  await handle.disconnect();
  handle = await box.commands.connect(handle.pid);
  await box.commands.sendStdin(handle.pid, "one ");
  await handle.sendStdin("two");
  await handle.closeStdin();
  assert.equal((await handle.wait()).stdout, "one two");
  handle = await box.commands.run("cat; sleep 600", { background: true, stdin: true });
  await box.commands.closeStdin(handle.pid);
  assert.ok((await box.commands.list()).some(({ pid }) => pid === handle.pid));
  assert.deepEqual([await handle.kill(), await box.commands.kill(handle.pid)], [true, false]);
});

test("a terminal takes input and a new size", async (t) => {
  const [box, shown] = [await create(t), []];
  const { pid } = await box.pty.create({ rows: 24, cols: 80, onData: () => {} });
  await box.pty.connect(pid, { onData: (data) => shown.push(data) });
  await box.pty.resize(pid, { rows: 30, cols: 100 });
  await box.pty.sendInput(pid, Buffer.from("stty size\n"));
  await until(() => Buffer.concat(shown).includes("30 100"));
  assert.ok(await box.pty.kill(pid));
});

test("files are written, read, listed, moved, watched and removed", async (t) => {
  const [box, seen] = [await create(t), []];
  assert.ok(await box.files.makeDir("top"));
  const watch = await box.files.watchDir("top", ({ name, type }) => seen.push(`${type} ${name}`));
  assert.equal((await box.files.write("top/a", "é", { gzip: true })).path, "/home/user/top/a");
  await box.files.writeFiles([
    { path: "top/empty", data: "" },
    { path: 'top/é "b"', data: new Blob(["blob"]) },
  ]);
  assert.deepEqual([await box.files.read("top/a"), await box.files.read("top/empty")], ["é", ""]);
  assert.equal(await new Response(await box.files.read('top/é "b"', { format: "stream" })).text(), "blob");
  assert.equal((await box.files.rename("top/a", "top/c")).name, "c");
  assert.deepEqual((await box.files.list("top")).map(({ name }) => name), ["c", "empty", 'é "b"']);
  const { size, owner, type } = await box.files.getInfo("top/c");
  assert.deepEqual([size, owner, type], [2, "user", "file"]);
  await box.files.remove("top/c");
  assert.equal(await box.files.exists("top/c"), false);
  await assert.rejects(box.files.read("top/c"), e2b.FileNotFoundError);
  await until(() => seen.includes("write a") && seen.includes("remove c"));
  await watch.stop();

  const body = new FormData();
  body.append("file", new Blob(["signed"]));
  assert.ok((await fetch(await box.uploadUrl("up"), { method: "POST", body })).ok);
  assert.equal(await (await fetch(await box.downloadUrl("up", { useSignatureExpiration: 60 }))).text(), "signed");
});

test("a sandbox is listed, paused with its server, copied and killed", async (t) => {
  const metadata = { "a b": `${Math.random()} &=%` };
  const box = await create(t, { metadata, allowInternetAccess: false });
  await box.files.write("index.html", "served");
  const { snapshotId } = await box.createSnapshot();
  assert.deepEqual((await box.listSnapshots().nextItems()).map((one) => one.snapshotId), [snapshotId]);
  for (const copy of [await Sandbox.create(snapshotId), ...(await box.fork())]) {
    assert.equal(await copy.files.read("index.html"), "served");
    await copy.kill();
  }
  assert.ok(await Sandbox.deleteSnapshot(snapshotId));

  await box.commands.run("python3 -m http.server 8000 --bind 127.0.0.1", { background: true });
  assert.deepEqual([await box.pause(), await box.betaPause(), await box.isRunning()], [true, false, false]);
  const listed = await Sandbox.list({ query: { metadata, state: ["running", "paused"] } }).nextItems();
  assert.deepEqual(listed.map(({ sandboxId, state }) => [sandboxId, state]), [[box.sandboxId, "paused"]]);
  await Sandbox.connect(box.sandboxId);
  const options = { headers: { host: box.getHost(8000) } };
  const status = () => new Promise((done) => http.get(process.env.E2B_API_URL, options, (got) => done(got.resume().statusCode)));
  await until(async () => (await status()) === 200);

  await box.setTimeout(1_000_000);
  await box.updateNetwork({ allowOut: ["example.test"], denyOut: [e2b.ALL_TRAFFIC] });
  const { endAt, network } = await box.getInfo();
  assert.ok(endAt - Date.now() > 900_000);
  assert.deepEqual(network.allowOut, ["example.test"]);
  assert.ok((await box.getMetrics()).at(-1).memUsed > 0);
  assert.deepEqual([await box.kill(), await box.isRunning()], [true, false]);
  await assert.rejects(Sandbox.getFullInfo(box.sandboxId), e2b.SandboxNotFoundError);
  await assert.rejects(Sandbox.create("unknown"), /ax build -t unknown/);
});

test("git's calls work", async (t) => {
  const { git, files } = await create(t);
  const [work, copy] = ["/home/user/work", "/home/user/copy"];
  await git.configureUser("Ann", "ann@example.test");
  await git.init("/tmp/origin.git", { bare: true, initialBranch: "main" });
  await git.init(work, { initialBranch: "main" });
  await git.remoteAdd(work, "origin", "/tmp/origin.git");
  await git.setConfig("pull.ff", "only");
  assert.deepEqual([await git.remoteGet(work, "origin"), await git.getConfig("pull.ff")], ["/tmp/origin.git", "only"]);
  await git.commit(work, "first", { allowEmpty: true });
  await git.push(work, { remote: "origin", branch: "main" });
  await git.clone("/tmp/origin.git", { path: copy });
  await git.createBranch(work, "side");
  await git.checkoutBranch(work, "main");
  await git.deleteBranch(work, "side");
  assert.deepEqual((await git.branches(work)).branches, ["main"]);
  await files.write(`${work}/f`, "one");
  await git.add(work);
  await git.commit(work, "second");
  await files.write(`${work}/f`, "dropped");
  await git.reset(work, { paths: ["f"] });
  await git.restore(work, { paths: ["f"] });
  assert.ok((await git.status(work)).isClean);
  await git.push(work);
  await git.pull(copy);
  assert.equal(await files.read(`${copy}/f`), "one");
  await git.dangerouslyAuthenticate({ username: "ann", password: "password", host: "git.example.test" });
  assert.match(await files.read(".git-credentials"), /git\.example\.test/);
});
