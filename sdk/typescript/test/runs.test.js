import assert from "node:assert/strict";
import { bytesOf, NotFound, RunFailed } from "../dist/index.js";
import { scriptedModel } from "./peers.js";
import { all, files, test } from "./rig.js";

test("a Task runs on a copy of a folder, and can be read, compared and forked", async ({ client }) => {
  files({ "project/note": "one\n" });
  const options = { dir: "project", key: "once" };
  const task = await client.start("cat note; echo two > note; echo bad >&2; exit 2", options);
  const result = await task.wait();
  assert.deepEqual([result.stdout, result.stderr, result.exitCode], ["one\n", "bad\n", 2]);
  assert.throws(() => result.check(), { name: "RunFailed", message: /exit code 2\nbad/ });
  assert.equal((await client.start("true", options)).name, task.name);
  assert.equal(await client.task(task.name).readText("note"), "two\n");
  assert.match(String(await task.diff()), /^-one\n\+two$/m);
  const output = (await all(task.events())).filter(({ stream }) => stream === "stdout");
  assert.equal(output.map(bytesOf).join(""), "one\n");
  assert.equal((await (await task.fork({ command: ["cat", "note"] })).wait()).check().stdout, "two\n");
});

test("runs are yielded as they end, and an aborted wait leaves its Task running", async ({ client }) => {
  files({ "project/note": "" });
  const dir = await client.upload("project");
  const slow = await client.start("until [ -e go ]; do sleep 0.02; done", { dir });
  const quick = await client.start(["ls", "note"], { dir });
  dir[Symbol.dispose]();
  await assert.rejects(slow.wait({ signal: AbortSignal.timeout(1) }), { name: "TimeoutError" });
  const order = [];
  for await (const task of client.asCompleted([slow, quick])) {
    order.push([task.name, (await task.status()).ok]);
    if (task === quick) await slow.write("go", "");
  }
  assert.deepEqual(order, [
    [quick.name, true],
    [slow.name, true],
  ]);
  await assert.rejects(all(client.asCompleted([client.task("absent")])), NotFound);
});

test("a batch yields each case, and running it again repeats only those that failed", async ({ client }) => {
  const outcomes = async (command) => {
    const batch = await client.batch(command, ["a", "b", "c"], { name: "eval", parallel: 2 });
    const cases = (await all(batch.results())).sort((one, other) => one.index - other.index);
    return [(await batch.wait()).ok, ...cases.map(({ index, result }) => `${index} ${result.ok} ${result.stdout}`)];
  };
  const first = await outcomes("printf $AX_INPUT; test $AX_INPUT != b");
  assert.deepEqual(first, [false, "0 true a", "1 false b", "2 true c"]);
  assert.deepEqual(await outcomes("printf mended"), [true, "0 true a", "1 true mended", "2 true c"]);

  const stopped = await client.batch("sleep 600", ["a", "b"], { parallel: 1 });
  await stopped.suspend();
  await assert.rejects(all(stopped.results()), RunFailed);
});

test("a batch of records is graded, and graded again", async ({ client }) => {
  files({ "tests/a/want": "a\n", "tests/b/want": "no\n" });
  const batch = await client.batch("echo $NAME > out", [{ name: "a" }, { name: "b" }], {
    id: "name",
    env: { NAME: "{{name}}" },
    verify: "cmp out /tests/want",
    verifyCopy: ["tests/{{name}}:/tests"],
  });
  const cases = (await all(batch.results())).map(({ index, score }) => `${index} ${score}`);
  assert.deepEqual(cases.sort(), ["0 1", "1 0"]);
  const { items, summary } = await batch.scores();
  assert.deepEqual([items.map(({ id }) => id), summary.mean, summary.passAt], [["a", "b"], 0.5, { 1: 0.5 }]);
  await batch.verify("true");
  assert.ok((await batch.wait()).ok);
  assert.equal((await client.getBatch(batch.name).scores()).summary.mean, 1);
});

test("a conversation asks for approval, streams its turn, and forks", async ({ client, after }) => {
  await scriptedModel(after, (messages) => {
    const last = messages.at(-1);
    return last.role === "tool" ? `saw ${last.content}` : { command: "cat note" };
  });
  files({ "project/note": "the note" });
  const chat = client.conversation({ dir: "project" });
  const asking = await chat.ask("Read it");
  assert.match(asking.approval.question, /cat note/);
  assert.throws(() => asking.check(), RunFailed);
  await chat.approve(asking.approval);
  assert.match((await chat.wait()).check().text, /saw .*the note/s);
  const [{ steps }] = await chat.trajectories();
  assert.equal(steps[2].observation.results[0].content, "the note");

  const fork = await chat.fork();
  await fork.write("note", "another");
  const seq = await fork.send({ type: "text", text: "Again" }, { approveAll: true });
  const events = (await all(fork.stream())).filter(({ type }) => type !== "delta");
  assert.deepEqual([events[0].seq, events[0].type, events.at(-1).type], [seq, "turn_started", "turn_ended"]);
  assert.match((await fork.wait()).text, /another/);

  await chat.ask("Once more");
  await chat.deny(undefined, { comment: "not today" });
  assert.match((await chat.wait()).text, /not today/);
  assert.equal((await client.conversations()).length, 2);
});

test("a scheduled Task says when it is next due, and has no end to wait for", async ({ client }) => {
  const status = await (await client.start("true", { schedule: "30 3 29 2 *", timeZone: "Asia/Tokyo" })).status();
  assert.deepEqual([status.reason, status.settled], ["Scheduled", false]);
  assert.match(status.nextOccurrence.toISOString(), /-02-28T18:30:00/);
  await assert.rejects(client.start("true", { schedule: "nightly" }), { message: /not a cron expression/ });
  await assert.rejects(client.run("true", { schedule: "@daily" }), { message: /unknown option "schedule"/ });
});
