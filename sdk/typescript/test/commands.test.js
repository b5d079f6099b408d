import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { Conflict, Invalid, NotFound, NotStarted, RunFailed } from "../dist/index.js";
import { all, files, printed, test, until } from "./rig.js";

test("a command takes a folder, variables, input, a session and a terminal, and gives bytes", async ({ client }) => {
  const box = await client.sandbox({ env: { A: "a" } });
  const chunks = [];
  const options = { cwd: "/tmp", env: { B: "b" }, stdin: "in", onOutput: (chunk) => chunks.push(chunk) };
  const result = await box.exec("echo $PWD $A $B $(cat); printf '\\377' >&2; exit 3", options);
  assert.deepEqual([result.stdout, [...result.stderrBytes], result.exitCode], ["/tmp a b in\n", [255], 3]);
  assert.deepEqual(new Set(chunks.map((chunk) => chunk.stream)), new Set(["stdout", "stderr"]));
  assert.throws(() => result.check(), RunFailed);
  assert.equal((await all(box.events({ after: result.seq - 1 })))[0].type, "command_finished");
  assert.equal((await box.exec(["echo", "$A"])).check().stdout, "$A\n");

  await box.exec("cd /tmp; KEPT=yes", { session: "s" });
  assert.equal((await box.exec("echo $PWD $KEPT", { session: "s" })).stdout, "/tmp yes\n");
  assert.equal((await box.exec("stty size", { terminal: { rows: 30, cols: 100 } })).stdout, "30 100\r\n");

  const stdin = randomBytes(3_500_000);
  assert.equal(
    (await box.exec(["sha1sum"], { stdin })).stdout,
    `${createHash("sha1").update(stdin).digest("hex")}  -\n`,
  );
  assert.ok((await box.exec(["true"], { stdin })).ok);
});

test("another client lists, follows, feeds and signals a command in the background", async ({ client, newClient }) => {
  const box = await client.sandbox();
  const script = "trap 'echo bye; exit 7' TERM; while read line; do echo got $line; done; sleep 600 & wait";
  const started = await box.start(script, { openStdin: true });
  const same = await newClient().getSandbox(box.name);
  assert.deepEqual(
    (await same.processes()).map(({ id, command }) => [id, command]),
    [[started.id, script]],
  );
  const attached = await same.attach(started.id);
  await Promise.all([attached.send("1\n"), attached.send("2\n"), attached.closeStdin()]);
  await printed(started, "got 2");
  await attached.kill("SIGTERM");
  const result = await started.wait();
  assert.deepEqual([result.stdout, result.exitCode], ["got 1\ngot 2\nbye\n", 7]);

  const shell = await box.start("read line; stty size", { terminal: true });
  await shell.resize({ rows: 5, cols: 50 });
  await shell.send("\n");
  assert.match((await shell.wait()).stdout, /5 50/);
});

test("a timeout, an abort and disposal each end their own command and no other", async ({ client }) => {
  const box = await client.sandbox();
  const bystander = await box.start(["sleep", "600"]);
  const late = await box.exec("sleep 600", { timeout: "100ms" });
  assert.deepEqual([late.timedOut, late.ok], [true, false]);

  const [running, starting, reason] = [new AbortController(), new AbortController(), new Error("enough")];
  const onOutput = () => running.abort(reason);
  await assert.rejects(box.exec("echo up; sleep 600", { signal: running.signal, onOutput }), reason);
  const early = box.exec("sleep 600", { signal: starting.signal });
  starting.abort(reason);
  await assert.rejects(early, reason);

  await assert.rejects(bystander.wait({ signal: AbortSignal.timeout(1) }), { name: "TimeoutError" });
  await (await box.attach(bystander.id))[Symbol.asyncDispose]();
  assert.deepEqual(
    (await box.processes()).map(({ id }) => id),
    [bystander.id],
  );
  await bystander[Symbol.asyncDispose]();
  assert.equal((await bystander.wait()).exitCode, 137);
});

test("the sandbox flags reach a Sandbox", async ({ client }) => {
  files({ "project/a": "dir ", "project/.gitignore": "b", "project/b": "", rc: "copy ", "tools/t": "mount " });
  const manifest = (kind, name, spec) => ({ apiVersion: "ax.io/v1alpha1", kind, metadata: { name }, spec });
  await client.apply([
    manifest("Workspace", "w", { files: [{ path: "n", content: "bound" }] }),
    manifest("Gateway", "g", {}),
  ]);
  const box = await client.sandbox({
    ...{ dir: "project", copy: ["rc:.rc"], mounts: ["tools"], workspace: ["w:/w"], runtime: "native", gateway: "g" },
    ...{ pids: 200, disk: "1Gi", timeout: "1h", budget: { tokens: 5 }, labels: { team: "x" }, ttl: 600_000 },
    spec: { sandbox: { filesOnly: true } },
  });
  const script = `cat /workspace/a ~/.rc ${process.cwd()}/tools/t /w/n; test ! -e /workspace/b`;
  assert.equal((await box.exec(script)).check().stdout, "dir copy mount bound");
  const [{ document }] = await client.sandboxes({ selector: "team=x" });
  const { resources, budget, gateway, sandbox } = document.spec;
  assert.deepEqual(
    [resources.limits, budget],
    [
      { pids: "200", disk: "1Gi" },
      { tokens: 5, timeout: "1h" },
    ],
  );
  assert.deepEqual([gateway, sandbox], [{ name: "g" }, { runtime: "native", filesOnly: true }]);
});

test("a step that a rule has thinned says so", async ({ client }) => {
  const box = await client.sandbox({ keepHistory: 1 });
  const first = await box.exec("echo first > file");
  await box.exec("echo last > file");
  const isThinned = (error) => error instanceof Conflict && error.message.includes("history was thinned");
  await until(() => box.read("file", { at: first.seq }).then(() => false, isThinned));
  await assert.rejects(box.rewind(first.seq), isThinned);
  assert.equal((await box.exec("cat file")).stdout, "last\n");
});

test("bad input gets a clear error, and the Sandbox works on until its ttl", async ({ client }) => {
  await assert.rejects(client.sandbox({ memroy: "1Gi" }), { name: "Invalid", message: /unknown option "memroy"/ });
  await assert.rejects(client.sandbox({ dir: "absent" }), /absent is not a folder/);
  await assert.rejects(client.sandbox({ copy: ["absent"] }), /absent/);
  await assert.rejects(client.sandbox({ image: "a", spec: { image: "b" } }), /image is set both/);
  await assert.rejects(client.getSandbox("absent"), NotFound);
  const box = await client.sandbox({ ttl: "10m" });
  await assert.rejects(box.exec(["absent"]), (error) => error instanceof NotStarted && error.result.exitCode === 127);
  await assert.rejects(box.start(["absent"]), NotStarted);
  await assert.rejects(box.exec("true", { cwd: "/absent" }), /\/absent/);
  await assert.rejects(box.exec(""), Invalid);
  await assert.rejects(box.exec("true", { timeout: "soon" }), Invalid);
  await assert.rejects(box.attach("absent"), NotFound);
  await assert.rejects(box.read("a", 1), /options as an object/);
  for (const seq of [9999, -1, 0]) await assert.rejects(box.rewind(seq), Invalid);
  await assert.rejects(box.fork({ at: 9999, count: 2 }), Invalid);
  await assert.rejects(box.fork({ live: true, count: 2 }), { name: "Conflict", message: /gvisor/i });
  assert.ok((await box.exec("true")).ok);

  assert.ok((await box.extend("2h")).expiresAt > Date.now() + 3_600_000);
  await box.extend(1);
  await until(async () => (await box.status()).ok);
  await assert.rejects(box.exec("true"), Conflict);
});

test("a Sandbox, a command and a file call each take a user", async ({ client }) => {
  const box = await client.sandbox({ user: "ada" });
  assert.equal((await box.exec("whoami")).stdout, "ada\n");
  await box.write("~/note", "root's", { user: "root" });
  assert.equal((await box.exec("whoami; cat ~/note", { user: "root" })).stdout, "root\nroot's");
  assert.equal(await box.readText("~/note", { user: "root" }), "root's");
  await assert.rejects(box.mkdir("new", { user: "absent" }), /no user "absent"/);
});
