// The options that describe a sandbox, and their checks.

import type { Abortable } from "./abort.js";
import { Invalid } from "./errors.js";

/** A script for a shell, or a program and its arguments. */
export type CommandLine = string | readonly string[];
/** Milliseconds, or a text such as `"90s"` or `"1h30m"`. */
export type Duration = number | string;
export type Budget = { tokens?: number; modelCalls?: number; costUSD?: number; timeout?: string };

/** A folder that the server has, from `client.upload`. The server keeps it until this is disposed. */
export interface Upload extends Disposable {
  readonly snapshot: string;
  /** The key of the folder that it was sent from. */
  readonly folder: string;
}

export interface AsUser {
  /** Acts as this user of the sandbox, `NAME|UID[:GROUP|GID]`, in place of its own. */
  user?: string;
}

export interface Consent {
  /** Copies your home folder, or a very large one, which is otherwise refused. */
  confirmCopy?: boolean;
  /** Sends files that were kept out until the ignore rules changed. */
  sendWithheld?: boolean;
}

/** The sandbox flags of the CLI, under the same names. */
export interface SandboxFlags extends Consent {
  image?: string;
  /** Who runs commands, as `NAME|UID[:GROUP|GID]`. By default the image's `User`. */
  user?: string;
  runtime?: string;
  /** A folder to copy in as /workspace. */
  dir?: string | Upload;
  /** A named snapshot to start from. */
  snapshot?: string;
  /** Workspaces to bind, each as `NAME[:PATH]`. */
  workspace?: readonly string[];
  /** Host paths to show read-only. */
  mounts?: readonly string[];
  /** Files and folders to copy into the home folder, each as `SRC[:DEST]`. */
  copy?: readonly string[];
  env?: Record<string, string>;
  allow?: readonly string[];
  gateway?: string;
  cpu?: number | string;
  memory?: number | string;
  pids?: number | string;
  disk?: number | string;
  /** Which past steps keep their files: `10`, `"7d"`, `"last=10,daily=30"` or `"all"`. */
  keepHistory?: number | string;
  timeout?: Duration;
  budget?: Budget;
  labels?: Record<string, string>;
  /** Any other keys of a manifest's `spec`. */
  spec?: Record<string, unknown>;
}

export interface JobOptions extends SandboxFlags, Abortable {
  /** The server chooses one by default. */
  name?: string;
  /** With the key of an earlier call, the call returns the run that that one made. */
  key?: string;
  /** A model to reach through the gateway: `PROVIDER/NAME`, or the name of a Model. */
  model?: string;
}

export interface SandboxOptions extends JobOptions {
  /** The Sandbox ends after this time. Without it, it lives until it is deleted. */
  ttl?: Duration;
}

export interface TaskOptions extends JobOptions {
  recovery?: "restart" | "replay" | "manual";
  /** Allows `ax ssh`. */
  debug?: boolean;
}

export interface StartTaskOptions extends TaskOptions {
  /** A cron expression, such as `"0 3 * * *"`. The command runs at those times, until the Task is cancelled. */
  schedule?: string;
  /** The IANA name of the schedule's time zone. UTC by default. */
  timeZone?: string;
  /** A webhook that is told when the Task needs a person, and when it or an occurrence ends. */
  notify?: string;
}

const LISTS = ["workspace", "mounts", "copy", "allow"];
const BATCH_LISTS = ["show", "verifyCopy"];
const OBJECTS = ["env", "budget", "labels", "spec"];
const SINGLE = ["image", "user", "runtime", "dir", "snapshot", "gateway", "cpu", "memory", "pids", "disk", "timeout"];
export const SANDBOX_FLAGS = [...SINGLE, ...LISTS, ...OBJECTS, "keepHistory", "confirmCopy", "sendWithheld"];
export const JOB_OPTIONS = [...SANDBOX_FLAGS, "name", "key", "model", "signal"];

/** Refuses what the compiler would, for callers in JavaScript. A misspelt limit must not be dropped in silence. */
export function checkOptions(options: object, known: readonly string[]): void {
  if (typeof options !== "object") throw new Invalid(`give the options as an object, with any of ${known.join(", ")}`);
  for (const [key, value] of Object.entries(options)) {
    if (!known.includes(key)) throw new Invalid(`unknown option "${key}"; there are ${known.join(", ")}`);
    if (value === undefined) continue;
    const takesList = LISTS.includes(key) || BATCH_LISTS.includes(key);
    if (takesList && !Array.isArray(value)) throw new Invalid(`${key} takes an array`);
    if (OBJECTS.includes(key) && (typeof value !== "object" || Array.isArray(value))) {
      throw new Invalid(`${key} takes an object`);
    }
  }
}

const UNITS: Record<string, number> = { ms: 1, s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };
const PART = /(\d+(?:\.\d+)?)(ms|[smhd])/g;

export function milliseconds(duration: Duration): number {
  const isText = typeof duration === "string" && duration.replace(PART, "") === "";
  const parts = isText ? [...duration.matchAll(PART)] : [];
  const total = isText ? parts.reduce((sum, [, n, unit = ""]) => sum + Number(n) * (UNITS[unit] ?? 0), 0) : duration;
  if (typeof total !== "number" || !(total > 0 && total < 1e15)) {
    throw new Invalid(`${duration} is not a duration: give milliseconds above zero, or a text such as "90s"`);
  }
  return Math.ceil(total);
}

/** A duration as the server reads it. */
export function span(duration: Duration): string {
  const total = milliseconds(duration);
  return typeof duration === "string" ? duration : `${total}ms`;
}

/** A `seq` on the wire, where zero means now or the start. */
export function wireSeq(seq = 0): bigint {
  if (!Number.isSafeInteger(seq) || seq < 0) throw new Invalid(`${seq} is not a seq: give a whole number`);
  return BigInt(seq);
}

export function checkCommand(command: CommandLine): void {
  if (!command?.length) throw new Invalid("the command is empty");
}
