// Gives each test a folder and a server of its own, from the binary in AX.

import { execFile } from "node:child_process";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join, resolve } from "node:path";
import { test as nodeTest } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { Client } from "../dist/index.js";

export const ROOT = fileURLToPath(new URL("../../..", import.meta.url));
export const BINARY = resolve(process.env.AX ?? join(process.env.CARGO_TARGET_DIR ?? join(ROOT, "target"), "debug/ax"));
const OWN_VARIABLES = /^(AX_|OPENAI_|ANTHROPIC_|GEMINI_|GOOGLE_)/;

/** Like Node's `test`, but `body` runs in an empty folder, and gets a client and `after`. */
export function test(name, body) {
  nodeTest(name, { timeout: 120_000 }, async (t) => {
    const folder = mkdtempSync(join(tmpdir(), "ax-ts-"));
    for (const name of Object.keys(process.env)) if (OWN_VARIABLES.test(name)) delete process.env[name];
    Object.assign(process.env, { AX: BINARY, AX_HOME: join(folder, "home") });
    mkdirSync(join(folder, "work"));
    process.chdir(join(folder, "work"));
    const cleanups = [];
    const newClient = (options) => {
      const client = new Client(options);
      cleanups.push(() => client.close());
      return client;
    };
    t.after(async () => {
      for (const cleanup of cleanups.reverse()) await cleanup();
      await ax("daemon", "stop");
      process.chdir(tmpdir());
      rmSync(folder, { recursive: true, force: true });
    });
    await body({ client: newClient(), newClient, after: (cleanup) => cleanups.push(cleanup) });
  });
}

/** Runs a program, and returns what it printed. */
export async function run(program, ...args) {
  return (await promisify(execFile)(program, args)).stdout;
}

export function ax(...args) {
  return run(BINARY, ...args);
}

/** Kills the test's own server with SIGKILL, and returns once it is gone. */
export async function killServer() {
  const { pid } = JSON.parse(await ax("daemon", "status", "-o", "json"));
  process.kill(pid, "SIGKILL");
  await until(() => {
    try {
      return /^State:\s+Z/m.test(readFileSync(`/proc/${pid}/status`, "utf8"));
    } catch {
      return true;
    }
  });
}

/** Returns the first value of `condition` that is true. */
export async function until(condition) {
  for (const deadline = Date.now() + 60_000; Date.now() < deadline; await sleep(20)) {
    const value = await condition();
    if (value) return value;
  }
  throw new Error(`still false after a minute: ${condition}`);
}

/** Writes files, given by their paths, and the folders above them. */
export function files(contents) {
  for (const [path, content] of Object.entries(contents)) {
    mkdirSync(dirname(path), { recursive: true });
    writeFileSync(path, content);
  }
}

export async function all(iterable) {
  const items = [];
  for await (const item of iterable) items.push(item);
  return items;
}

/** Returns once a command has printed `text`. */
export async function printed(process, text) {
  let output = "";
  for await (const { data } of process) {
    output += data;
    if (output.includes(text)) return;
  }
  throw new Error(`the command ended without printing ${text}: ${output}`);
}
