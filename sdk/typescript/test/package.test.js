import assert from "node:assert/strict";
import { cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { scriptedModel } from "./peers.js";
import { files, ROOT, run, test } from "./rig.js";

const SDK = join(ROOT, "sdk/typescript");

test("the packed package installs outside the checkout, and runs the manual's programs", async ({ after }) => {
  Object.assign(process.env, { npm_config_cache: join(process.cwd(), "../npm"), npm_config_update_notifier: "false" });
  // Other tests are using the build, so packing must not build again.
  const [{ filename }] = JSON.parse(await run("npm", "pack", SDK, "--ignore-scripts", "--json"));
  // The project already has the package's locked dependencies, so npm needs no registry.
  const lock = JSON.parse(readFileSync(join(SDK, "package-lock.json")));
  const needed = Object.entries(lock.packages).filter(([path, { dev }]) => path && !dev);
  for (const [path] of needed) cpSync(join(SDK, path), path, { recursive: true });
  // npm would fetch a package again if the link to its program were missing.
  cpSync(join(SDK, "node_modules/.bin/proto-loader-gen-types"), "node_modules/.bin/proto-loader-gen-types");
  const project = { type: "module", dependencies: lock.packages[""].dependencies };
  files({
    "package.json": JSON.stringify(project),
    "package-lock.json": JSON.stringify({
      lockfileVersion: 3,
      packages: Object.fromEntries([["", project], ...needed]),
    }),
    ".gitignore": "node_modules\n*.tgz",
  });
  await run("npm", "install", "--offline", "--no-audit", "--no-fund", `./${filename}`);

  const manual = readFileSync(join(ROOT, "docs/reference/typescript.md"), "utf8");
  const [first, ...rest] = Array.from(manual.matchAll(/^```[jt]s\n(.*?)^```/gms), (match) => match[1]);
  files({ "first.mjs": first });
  assert.equal(await run("node", "first.mjs"), "hello\nfrom a fork\nhello\n");

  const programs = Object.fromEntries(rest.map((program, index) => [`example${index}.ts`, program]));
  assert.ok(rest.length > 0);
  files(programs);
  const flags = "--strict --target es2022 --module nodenext --lib es2022,esnext.disposable --types node".split(" ");
  await run(join(SDK, "node_modules/.bin/tsc"), ...flags, ...Object.keys(programs)).catch((error) =>
    assert.fail(error.stdout),
  );
  await scriptedModel(after, () => "Three.");
  for (const name of Object.keys(programs)) assert.notEqual(await run("node", name.replace(/ts$/, "js")), "");
});
