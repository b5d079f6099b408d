// Turns a sandbox's options into the `spec` and the uploaded files that a new run is made from.

import { stat } from "node:fs/promises";
import { homedir } from "node:os";
import { resolve } from "node:path";
import type { Abortable } from "./abort.js";
import { AxError, Invalid } from "./errors.js";
import { type Consent, type SandboxFlags, span, type Upload } from "./options.js";
import type { Json } from "./results.js";
import type { Server } from "./server.js";

/** Holds uploads, which the server may collect once this is disposed unless a run names them by then. */
export class Launch implements Disposable {
  readonly #server: Server;
  readonly #options: SandboxFlags & Abortable;
  readonly #held: Disposable[] = [];

  constructor(server: Server, options: SandboxFlags & Abortable) {
    this.#server = server;
    this.#options = options;
  }

  /** The fields that the requests for all kinds of run share. `own` has the keys of the spec that only this kind has. */
  async request(own: Json = {}) {
    const options = this.#options;
    const made = { ...specOf(options), ...(await this.#mounts()), copies: await this.copies(), ...own };
    const spec = merged(pruned(made), options.spec ?? {}, "");
    const dir = typeof options.dir === "string" ? await this.#upload(options.dir) : options.dir;
    return { specJson: JSON.stringify(spec), labels: options.labels, snapshot: dir?.snapshot, folder: dir?.folder };
  }

  /** Uploads what `copy` names, and returns it as `spec.copies`. */
  async copies(): Promise<Json[]> {
    const { copy = [], signal } = this.#options;
    if (!copy.length) return [];
    const flags = [...copy.map((one) => `--copy=${absoluteCopy(one)}`), ...consentFlags(this.#options)];
    const cli = await this.#server.spawn(["upload", ...flags]);
    this.#held.push(cli);
    const [copies = ""] = await cli.lines(1, signal).catch(inOwnWords);
    return JSON.parse(copies);
  }

  [Symbol.dispose](): void {
    for (const held of this.#held) held[Symbol.dispose]();
  }

  async #upload(folder: string): Promise<Upload> {
    const sent = await upload(this.#server, folder, this.#options);
    this.#held.push(sent);
    return sent;
  }

  /** The mounts, and the folders that `--mount` puts before the sandbox's PATH. One that is not on this machine adds none. */
  async #mounts(): Promise<Json> {
    const { mounts = [], env = {}, spec = {}, signal } = this.#options;
    const paths = mounts.map((path) => resolve(path));
    const found = await Promise.all(
      paths.map((path) =>
        stat(path).then(
          () => [`--mount=${path}`],
          () => [],
        ),
      ),
    );
    const flags = "PATH" in env || "searchPath" in spec ? [] : found.flat();
    const profile = flags.length ? JSON.parse(await this.#server.run(["profile", ...flags], { signal })) : {};
    return { mounts: paths.map((path) => ({ path })), searchPath: profile.searchPath };
  }
}

/** Sends a folder as `--dir` does. */
export async function upload(server: Server, folder: string, options: Consent & Abortable): Promise<Upload> {
  if (!(await stat(folder).catch(() => undefined))?.isDirectory()) throw new Invalid(`dir: ${folder} is not a folder`);
  const cli = await server.spawn(["upload", resolve(folder), ...consentFlags(options)]);
  const release = () => cli[Symbol.dispose]();
  const [snapshot = "", key = "", withheld] = await cli.lines(3, options.signal).catch((error) => {
    release();
    return inOwnWords(error);
  });
  if (withheld)
    process.emitWarning(`still left out, though the ignore rules changed: ${withheld}; sendWithheld sends them`);
  return { snapshot, folder: key, [Symbol.dispose]: release };
}

export function consentFlags({ confirmCopy, sendWithheld }: Consent): string[] {
  return [...(confirmCopy ? ["--confirm-copy"] : []), ...(sendWithheld ? ["--send-withheld"] : [])];
}

/** The binary runs in the folder where the client was made, which may not be the current one. */
export function absoluteCopy(copy: string): string {
  if (copy.startsWith("~/")) return `${homedir()}${copy.slice(1)}`;
  return copy.startsWith("/") ? copy : `${process.cwd()}/${copy}`;
}

function inOwnWords(error: unknown): never {
  if (error instanceof AxError) error.message = error.message.replace("add --confirm-copy", "set confirmCopy");
  throw error;
}

function specOf(options: SandboxFlags): Json {
  const { cpu, memory, pids, disk, timeout } = options;
  const limits = Object.entries({ cpu, memory, pids, disk }).map(([key, value]) => [key, value?.toString()]);
  const local = /^((?:oci|oci-archive|docker-archive):)([^/].*)$/.exec(options.image ?? "");
  return {
    image: local ? `${local[1]}${process.cwd()}/${local[2]?.replace(/^\.\//, "")}` : options.image,
    user: options.user,
    snapshot: options.snapshot,
    keepHistory: options.keepHistory?.toString(),
    sandbox: { runtime: options.runtime },
    workspaces: options.workspace?.map((binding) => {
      const [name, path] = binding.split(/:(.*)/);
      return { name, path };
    }),
    env: Object.entries(options.env ?? {}).map(([name, value]) => ({ name, value })),
    allow: options.allow,
    gateway: { name: options.gateway },
    resources: { limits: Object.fromEntries(limits) },
    budget: { ...options.budget, ...(timeout !== undefined && { timeout: span(timeout) }) },
  };
}

function isObject(value: unknown): value is Json {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Leaves out the keys that no option has set. */
function pruned(spec: Json): Json {
  const entries = Object.entries(spec).map(([key, value]) => [key, isObject(value) ? pruned(value) : value]);
  const isSet = (value: unknown) =>
    typeof value === "object" ? Object.keys(value ?? {}).length > 0 : value !== undefined;
  return Object.fromEntries(entries.filter(([, value]) => isSet(value)));
}

function merged(spec: Json, rest: Json, above: string): Json {
  const all = { ...spec };
  for (const [key, value] of Object.entries(rest)) {
    if (!(key in spec)) all[key] = value;
    else if (isObject(spec[key]) && isObject(value)) all[key] = merged(spec[key], value, `${above}${key}.`);
    else throw new Invalid(`${above}${key} is set both by an option and in spec; drop one of them`);
  }
  return all;
}
