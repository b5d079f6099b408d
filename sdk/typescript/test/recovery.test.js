import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { Interrupted, Unavailable } from "../dist/index.js";
import { hasData, relay } from "./peers.js";
import { all, ax, killServer, printed, test, until } from "./rig.js";

test("after kill -9 the next call has the files, and says that the processes are gone", async ({ client }) => {
  const box = await client.sandbox();
  const losses = [];
  box.onProcessesLost = (seq) => losses.push(seq);
  const daemon = await box.start("echo up; sleep 600");
  await printed(daemon, "up");
  assert.equal((await box.exec("echo kept > note")).processesLost, false);
  await killServer();

  const next = await box.exec("cat note");
  assert.deepEqual([next.stdout, next.processesLost], ["kept\n", true]);
  assert.equal((await box.exec("true")).processesLost, false);
  const logged = (await all(box.events())).filter(({ type }) => type === "processes_lost").map(({ seq }) => seq);
  assert.deepEqual([losses, [box.processesLostAt]], [logged, logged]);
  await assert.rejects(daemon.wait(), (error) => error instanceof Interrupted && error.result.stdout === "up\n");
});

test("calls under way outlast kill -9, and the command that it cut off does not run again", async ({ client }) => {
  const box = await client.sandbox();
  box.onProcessesLost = () => {};
  const events = all(box.events({ follow: true }));
  const watcher = await box.watch();
  let isUp = false;
  const onOutput = () => {
    isUp = true;
  };
  const cutOff = box.exec("echo up; sleep 600", { onOutput }).catch((error) => error);
  await until(() => isUp);
  await killServer();

  const error = await cutOff;
  assert.ok(error instanceof Interrupted);
  assert.deepEqual([error.result.stdout, error.result.processesLost], ["up\n", true]);
  assert.equal((await box.exec("true")).processesLost, true);
  for await (const change of watcher) if (change.kind === "missed") break;
  await box.cancel();
  const log = await events;
  assert.deepEqual(
    log.map(({ seq }) => seq),
    Array.from(log, (_, index) => index + 1),
  );
  assert.equal(log.filter(({ script }) => script?.startsWith("echo up")).length, 1);
});

test("a call whose answer is lost is sent again, and is done once", async ({ newClient, after }) => {
  const link = await relay(after);
  const client = newClient({ server: link.address });
  await client.sandboxes();
  const lost = async (call, cutAt = hasData) => {
    const cuts = link.cuts;
    link.cutAt = cutAt;
    const answer = await call();
    assert.equal(link.cuts, cuts + 1);
    return answer;
  };
  const box = await lost(() => client.sandbox());
  await lost(() => box.exec("echo ran >> count"));
  const written = await lost(() => box.write("a", "text"));
  await lost(() => box.move("a", "b"));
  await lost(() => box.remove("b"));
  await lost(() => box.rewind(written));
  await lost(() => box.upload(process.cwd(), "in"));
  await lost(() => box.fork());
  await lost(() => box.save("kept"));
  const cat = await lost(() => box.start("cat count -", { openStdin: true }));
  await lost(() => cat.send("fed\n"));
  await cat.closeStdin();
  assert.equal((await cat.wait()).stdout, "ran\nfed\n");
  const log = await all(box.events());
  assert.deepEqual(
    ["files_edited", "rewound"].map((type) => log.filter((event) => event.type === type).length),
    [4, 1],
  );
  assert.equal((await client.sandboxes()).length, 2);

  const inTheMiddle = (left) => (data) => {
    left -= data.length;
    return left < 0;
  };
  const counted = await lost(() => box.exec(["seq", "300000"]), inTheMiddle(1_500_000));
  assert.ok(counted.stdout === Array.from({ length: 300_000 }, (_, n) => `${n + 1}\n`).join(""));
  const large = randomBytes(4 << 20);
  await box.write("large", large);
  assert.ok(Buffer.concat(await lost(() => all(box.readStream("large")), inTheMiddle(3 << 20))).equals(large));
  assert.ok((await lost(() => box.read("large"), inTheMiddle(3 << 20))).equals(large));
});

test("a server that was stopped on purpose is not started again by a stream, but by the next call", async ({
  client,
}) => {
  const box = await client.sandbox();
  const events = box.events({ follow: true });
  await events.next();
  await ax("daemon", "stop");
  await assert.rejects(all(events), Unavailable);
  assert.ok((await box.exec("true")).ok);

  const following = all(box.events({ follow: true }));
  client.close();
  await assert.rejects(following, /the client is closed/);
});
