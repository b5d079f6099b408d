// The templates of E2B's SDK for JavaScript. slow_templates.py builds their bases, and runs this under `ax e2b`.

const assert = require("node:assert/strict");
const { test } = require("node:test");
const { setTimeout: sleep } = require("node:timers/promises");
// biome-ignore lint/correctness/noUnresolvedImports: it is found through NODE_PATH.
const { Sandbox, Template, waitForFile } = require("e2b");

assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/);

async function printed(template, script) {
  const box = await Sandbox.create(template);
  const { stdout } = await box.commands.run(script).finally(() => box.kill());
  return stdout.trim().split(/\s+/).join(" ");
}

test("a template is built, tagged and started", async () => {
  const template = Template({ fileContextPath: __dirname })
    .fromImage("debian:stable")
    .setEnvs({ A: "a" })
    .setWorkdir("/app")
    .makeDir("made")
    .copy("blocking.py", "one")
    .copyItems([{ src: "blocking.py", dest: "two" }])
    .rename("one", "made/one")
    .makeSymlink("made/one", "link")
    .remove("two")
    .skipCache()
    .pipInstall("p")
    .npmInstall("n")
    .bunInstall("b")
    .aptInstall("t")
    .gitClone("g")
    .setUser("root")
    .runCmd("id -un > who")
    .setStartCmd("touch /tmp/up; exec sleep 1000", waitForFile("/tmp/up"));
  assert.equal(JSON.parse(await Template.toJSON(template)).fromImage, "debian:stable");
  assert.match(Template.toDockerfile(template), /^FROM debian:stable/);
  const built = await Template.build(template, "of-js");
  assert.ok((await Template.exists("of-js")) && !(await Template.aliasExists("of-nobody")));
  await Template.assignTags("of-js", ["a", "b"]);
  await Template.removeTags("of-js", "b");
  const tags = (await Template.getTags("of-js")).map(({ tag, buildId }) => [tag, buildId]);
  assert.deepEqual(Object.fromEntries(tags), { default: built.buildId, a: built.buildId });
  const script = "echo $A; ls /tmp/up; cat who; ls -L; tail -n 6 /var/calls | cut -d' ' -f1";
  assert.equal(await printed("of-js:a", script), "a /tmp/up root link made who pip npm bun apt-get apt-get git");

  const failing = Template().fromTemplate("of-js").runCmd("exit 3").setReadyCmd("true");
  const build = await Template.buildInBackground(failing, "of-js");
  while ((await Template.getBuildStatus(build)).status === "building") await sleep(20);
  assert.equal((await Template.getBuildStatus(build)).reason.step, "1");
});

test("each base that the SDK knows by name is built on", async () => {
  const templates = [
    Template().fromAlpineImage("t"),
    Template().fromArchImage("t"),
    Template().fromBaseImage(),
    Template().fromBunImage("t"),
    Template().fromDebianImage(),
    Template().fromDockerfile("FROM debian:stable"),
    Template().fromFedoraImage("t"),
    Template().fromNodeImage("t"),
    Template().fromPythonImage("t"),
    Template().fromUbuntuImage("t"),
  ];
  await Promise.all(templates.map((template, index) => Template.build(template, `bases-of-js:${index}`)));
  assert.equal((await Template.getTags("bases-of-js")).length, templates.length);
});
