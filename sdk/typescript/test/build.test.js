import assert from "node:assert/strict";
import { copyFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { BuildFailed } from "../dist/index.js";
import { ROOT, test } from "./rig.js";

test("a build reports its lines, and gives an image or the failed step", async ({ client }) => {
  copyFileSync(join(ROOT, ".cache/registry/busybox"), "sh");
  writeFileSync("Dockerfile", "FROM scratch\nCOPY sh /bin/\nARG CODE\nRUN echo said $CODE > /said; exit $CODE\n");
  const lines = [];
  const image = await client.build(".", { tag: "made", buildArgs: { CODE: "0" }, onProgress: (it) => lines.push(it) });
  assert.equal(lines[0], "[1/4] FROM scratch");
  assert.equal((await client.run('read line < /said; echo "$line"', { image: image.name })).stdout, "said 0\n");

  const failed = await client.build(".", { tag: "made", buildArgs: { CODE: "3" } }).catch((error) => error);
  assert.ok(failed instanceof BuildFailed);
  assert.equal(failed.line, 4);
  assert.equal((await client.task(failed.task).wait()).exitCode, 3);
  await assert.rejects(client.build(".", { tag: "made", dockerfile: "none" }), /cannot read/);
});
