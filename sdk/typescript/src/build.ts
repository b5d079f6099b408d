// Builds an image with `ax build`, which reads the Dockerfile and sends its context.

import { resolve } from "node:path";
import type { Abortable } from "./abort.js";
import { AxError } from "./errors.js";
import { checkOptions, type Duration, span } from "./options.js";
import type { Server } from "./server.js";

const KEPT_LINES = 200;
const PLAIN = ["tag", "target", "gateway", "runtime", "cpu", "memory", "disk"] as const;
const OTHERS = ["dockerfile", "buildArgs", "allow", "noCache", "timeout", "confirmCopy", "onProgress", "signal"];

/** The flags of `ax build`. The limits hold for each step. */
export interface BuildOptions extends Abortable {
  tag: string;
  /** The Dockerfile's path. The default is `Dockerfile` in the context. */
  dockerfile?: string;
  buildArgs?: Record<string, string>;
  target?: string;
  allow?: readonly string[];
  gateway?: string;
  noCache?: boolean;
  runtime?: string;
  cpu?: string | number;
  memory?: string | number;
  disk?: string | number;
  timeout?: Duration;
  confirmCopy?: boolean;
  /** Gets each line of progress. */
  onProgress?: (line: string) => void;
}

/** An image that the server has. Give its `name` as `image`. */
export interface BuiltImage {
  name: string;
  digest: string;
}

/** The Dockerfile is wrong, or one of its steps failed. */
export class BuildFailed extends AxError {
  /** The line at fault, or 0. */
  line = 0;
  /** The name of the Task of a step that failed, or empty. */
  task = "";
  /** The last lines of the build's progress. */
  log = "";
}

/** @internal */
export async function build(server: Server, context: string, options: BuildOptions): Promise<BuiltImage> {
  checkOptions(options, [...PLAIN, ...OTHERS]);
  const flags = [
    ...PLAIN.filter((name) => options[name]).map((name) => `--${name}=${options[name]}`),
    ...Object.entries(options.buildArgs ?? {}).map(([name, value]) => `--build-arg=${name}=${value}`),
    ...(options.allow ?? []).map((host) => `--allow=${host}`),
    ...(options.dockerfile ? [`--file=${resolve(options.dockerfile)}`] : []),
    ...(options.timeout ? [`--timeout=${span(options.timeout)}`] : []),
    ...(options.noCache ? ["--no-cache"] : []),
    ...(options.confirmCopy ? ["--confirm-copy"] : []),
  ];
  using cli = await server.spawn(["build", "--output=json", ...flags, resolve(context)]);
  const log: string[] = [];
  for await (const printed of cli.eachLine(options.signal)) {
    const { type, name, digest, message, line, task, text } = JSON.parse(printed);
    if (type === "built") return { name, digest };
    if (type === "failed") throw Object.assign(new BuildFailed(message), { line, task, log: log.join("\n") });
    if (log.push(text) > KEPT_LINES) log.shift();
    options.onProgress?.(text);
  }
  throw new AxError("ax ended early");
}
