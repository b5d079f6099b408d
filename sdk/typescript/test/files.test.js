import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { chmodSync, createReadStream, readFileSync, readlinkSync, symlinkSync } from "node:fs";
import { Interrupted, Invalid, NotFound } from "../dist/index.js";
import { relay } from "./peers.js";
import { all, files, test } from "./rig.js";

test("files are written, listed, moved and removed, and read as they were", async ({ client }) => {
  const box = await client.sandbox();
  const first = await box.write("~/a/note", "one", { mode: 0o600 });
  await box.write("~/a/note", "two");
  await box.mkdir("~/a/empty/deep");
  await box.move("~/a/note", "/tmp/note");
  assert.deepEqual([await box.readText("/tmp/note"), await box.readText("~/a/note", { at: first })], ["two", "one"]);
  const { kind, size, mode } = await box.stat("/tmp/note");
  assert.deepEqual([kind, size, mode], ["file", 3, 0o600]);
  assert.deepEqual(
    (await box.list("~/a")).map(({ name, kind }) => [name, kind]),
    [["empty", "folder"]],
  );
  await assert.rejects(box.remove("~/a"), /not empty/i);
  await box.remove("~/a", { recursive: true });
  await assert.rejects(box.stat("~/a"), NotFound);

  const large = randomBytes(17 << 20);
  files({ large });
  await box.write("large", () => createReadStream("large"));
  assert.ok(Buffer.concat(await all(box.readStream("large"))).equals(large));
});

test("a write or an upload that breaks off changes nothing", async ({ newClient, after }) => {
  const link = await relay(after);
  const box = await newClient({ server: link.address }).sandbox();
  await box.write("note", "whole");
  function* failing() {
    yield "part";
    throw new Error("the source failed");
  }
  await assert.rejects(box.write("note", failing), /the source failed/);
  await assert.rejects(box.write("note", failing()), Invalid);

  files(Object.fromEntries(Array.from({ length: 100 }, (_, n) => [`many/${n}`, Buffer.alloc(10_000)])));
  const midway = new AbortController();
  let sent = 0;
  link.onRequest = (data) => {
    sent += data.length;
    if (sent > 100_000) midway.abort();
  };
  await assert.rejects(box.upload("many", "many", midway), { name: "AbortError" });
  await box.mkdir("/tmp/later");
  assert.equal((await box.exec("ls; cat note")).stdout, "note\nwhole");
});

test("whole folders go in and out, also from a past seq", async ({ client }) => {
  files({ "in/bin/run": "#!/bin/sh\necho ran", "in/empty": "" });
  chmodSync("in/bin/run", 0o755);
  symlinkSync("bin/run", "in/link");
  const box = await client.sandbox();
  const sent = await box.upload("in", "~/project");
  await box.upload("in/empty", "/tmp");
  assert.equal((await box.exec("~/project/link; ls /tmp/empty; rm -r ~/project/bin")).stdout, "ran\n/tmp/empty\n");
  await box.download("~/project", "out", { at: sent });
  await box.download("/tmp/empty", "deep/file");
  assert.deepEqual([readlinkSync("out/link"), readFileSync("out/link", "utf8")], ["bin/run", "#!/bin/sh\necho ran"]);
  assert.equal(readFileSync("deep/file").length, 0);
  await assert.rejects(box.upload("absent", "."), Invalid);
  await assert.rejects(box.download("absent", "out"), NotFound);
});

test("a watcher sees what changes from its start, and closing it ends the loop", async ({ client }) => {
  const box = await client.sandbox();
  const watcher = await box.watch(".");
  await box.exec("touch new");
  const seen = [];
  for await (const change of watcher) {
    seen.push(change);
    watcher.close();
  }
  assert.deepEqual(seen[0], { kind: "created", path: "new" });
  await assert.rejects(box.watch("absent"), NotFound);
});

test("forks and rewinds have the files of their seq, and a named snapshot outlives its run", async ({ client }) => {
  const box = await client.sandbox();
  const { seq } = await box.exec("echo one | tee a ~/a /tmp/a");
  await box.exec("echo two | tee a ~/a /tmp/a");
  const state = async (sandbox) => (await sandbox.exec("echo $(cat a ~/a /tmp/a) $V")).stdout;

  const forks = await box.fork({ count: 2, name: "try", labels: { round: "1" } });
  await forks[0].write("a", "own\n");
  assert.deepEqual(await Promise.all(forks.map(state)), ["own two two\n", "two two two\n"]);
  assert.deepEqual((await client.sandboxes({ selector: "round=1" })).map(({ name }) => name).sort(), [
    "try-1",
    "try-2",
  ]);
  await forks[0].delete();
  await assert.rejects(box.fork({ count: 3, name: "try" }), { name: "AlreadyExists" });
  await forks[Symbol.asyncDispose]();
  await (await client.getSandbox(box.name))[Symbol.asyncDispose]();
  assert.equal((await client.sandboxes()).length, 1);
  files({ a: "copy\n" });
  assert.equal(await state(await box.fork({ at: seq, env: { V: "v" }, copy: ["a:a"] })), "one copy one v\n");

  const sleeper = await box.start(["sleep", "600"]);
  await box.rewind(seq);
  await assert.rejects(sleeper.wait(), Interrupted);
  assert.equal((await box.suspend()).phase, "Suspended");
  assert.equal(await state(box), "one one one\n");

  await box.save("base");
  await box[Symbol.asyncDispose]();
  await assert.rejects(box.status(), NotFound);
  assert.equal(await state(await client.sandbox({ snapshot: "base" })), "one one one\n");
  assert.equal((await client.run("cat a", { snapshot: "base" })).stdout, "one\n");
  assert.deepEqual(await client.snapshots(), ["base"]);
  await client.deleteSnapshot("base");
  assert.deepEqual(await client.snapshots(), []);
});
