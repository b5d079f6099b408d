// Batches: attempts at many cases, and their scores.

import { createWriteStream } from "node:fs";
import { mkdtemp, rename, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { pipeline } from "node:stream/promises";
import { create } from "@bufbuild/protobuf";
import type { Abortable } from "./abort.js";
import { AxError, Invalid, RunFailed } from "./errors.js";
import { Ax, RefSchema } from "./gen/ax/v1/ax_pb.js";
import { absoluteCopy, consentFlags } from "./launch.js";
import { type CommandLine, checkOptions, type Duration, span, type TaskOptions } from "./options.js";
import type { Event, Json, TaskResult } from "./results.js";
import type { Server } from "./server.js";
import { Task, words } from "./task.js";

/** A file as `--each` takes it, or lines of text, or records. */
export type Cases = string | Iterable<string> | Iterable<Json> | AsyncIterable<string> | AsyncIterable<Json>;

/** The flags of `ax verify`, under the same names. */
export interface VerifyOptions extends Abortable {
  /** Files and folders that only the verifier gets, each as `SRC:DEST`. */
  verifyCopy?: readonly string[];
  verifyTimeout?: Duration;
  /** How many attempts run at once. The default is 8. */
  parallel?: number;
}

/** The flags of `ax run --each`, under the same names. In a text, `{{field}}` is a case's field. */
export interface BatchOptions extends TaskOptions, VerifyOptions {
  id?: string;
  show?: readonly string[];
  attempts?: number;
  /** A shell command that grades each attempt. */
  verify?: string;
  repo?: string;
  commit?: string;
}

const VERIFY_OPTIONS = ["verifyCopy", "verifyTimeout", "parallel", "signal"];
/** The options that only the binary can act on. */
export const RECORD_OPTIONS = ["id", "show", "verify", "verifyCopy", "verifyTimeout", "repo", "commit"] as const;

/** One attempt of a batch, and how its Task ended. */
export interface Case {
  /** Its case's place among the inputs, from 0. */
  index: number;
  /** From 1. */
  attempt: number;
  score: number | undefined;
  task: Task;
  result: TaskResult;
}

interface Spending {
  promptTokens: number;
  completionTokens: number;
  modelCalls: number;
  costUSD?: number | null;
}

/** A row of `ax results`. */
export interface Attempt extends Spending {
  index: number;
  attempt: number;
  id: string | null;
  task: string | null;
  verifier: string | null;
  phase: string;
  reason: string | null;
  message: string;
  exitCode: number | null;
  score: number | null;
  error: string | null;
  seconds: number | null;
}

/** The totals of `ax results`. */
export interface Totals extends Spending {
  cases: number;
  attempts: number;
  completed: number;
  failed: number;
  unfinished: number;
  scored: number;
  errors: number;
  mean: number | null;
  standardError: number | null;
  passAt: Record<number, number>;
  failures: Record<string, number>;
  seconds: number;
}

/** Attempts at many cases, which the server runs and grades under one budget. `wait` gives the outcome of the whole. */
export class Batch extends Task {
  /** Yields each attempt once it has its result. It throws if the batch stops, as for its budget. */
  async *results({ signal }: Abortable = {}): AsyncGenerator<Case> {
    let after = 0;
    for await (const event of this.events({ signal })) if (event.type === "batch_planned") after = event.seq;
    for await (const update of this.stream({ after, signal })) {
      const event = update as Event;
      if (event.type !== "attempt_ended") continue;
      const { index, attempt, score, task: name } = event as unknown as Omit<Case, "task"> & { task: string };
      const task = new Task(this.connection, create(RefSchema, { atespace: this.ref.atespace, kind: "task", name }));
      yield { index, attempt, score, task, result: await task.wait({ signal }) };
    }
    const status = await this.status({ signal });
    if (status.phase === "Suspended") throw new RunFailed(`batch ${status}`);
  }

  /** What `ax results` has at this moment. */
  async scores({ signal }: Abortable = {}): Promise<{ items: Attempt[]; summary: Totals }> {
    const items: Attempt[] = [];
    const request = () => ({ run: this.ref, skip: BigInt(items.length) });
    for await (const reply of this.connection.stream(Ax.method.results, request, signal)) {
      items.push(...(reply?.itemsJson ?? []).map((row) => JSON.parse(row)));
      if (reply?.summaryJson) return { items, summary: JSON.parse(reply.summaryJson) };
    }
    throw new AxError(`the results of ${this.name} were cut short`);
  }

  /** Starts to grade a batch that has ended again, as `ax verify -d` does. It runs no agent. */
  async verify(command: string, options: VerifyOptions = {}): Promise<void> {
    checkOptions(options, VERIFY_OPTIONS);
    await this.connection.server.run(["verify", "-d", ...verifyFlags(command, options), `task/${this.name}`], options);
  }
}

/** Has the binary read the cases, fill in their fields and send their files. Returns the batch's name. */
export async function submit(
  server: Server,
  command: CommandLine,
  cases: Cases,
  options: BatchOptions,
): Promise<string> {
  const folder = await mkdtemp(join(tmpdir(), "ax-"));
  try {
    const file = typeof cases === "string" ? resolve(cases) : await written(cases, join(folder, "cases"));
    const args = ["run", "-d", `--each=${file}`, ...batchFlags(options), "--", ...words(command)];
    return (await server.run(args, { signal: options.signal })).trim();
  } finally {
    await rm(folder, { recursive: true });
  }
}

async function written(cases: Exclude<Cases, string>, path: string): Promise<string> {
  const kinds = new Set<boolean>();
  async function* lines() {
    for await (const one of cases) {
      kinds.add(typeof one === "string");
      if (kinds.size > 1 || (typeof one === "string" && /^\s*$|[\r\n]/.test(one))) {
        throw new Invalid("give records, or else texts of one line that is not blank");
      }
      yield `${typeof one === "string" ? one : JSON.stringify(one)}\n`;
    }
  }
  await pipeline(lines, createWriteStream(path));
  const named = path + (kinds.has(false) ? ".jsonl" : ".txt");
  await rename(path, named);
  return named;
}

function flags(values: Record<string, unknown>): string[] {
  const given = Object.entries(values).flatMap(([flag, value]) => [value].flat().map((one) => [flag, one]));
  return given.filter(([, value]) => value !== undefined).map(([flag, value]) => `--${flag}=${value}`);
}

function verifyFlags(verify: string | undefined, { verifyCopy, verifyTimeout, parallel }: VerifyOptions): string[] {
  const timeout = verifyTimeout === undefined ? undefined : span(verifyTimeout);
  return flags({ verify, "verify-copy": verifyCopy?.map(absoluteCopy), "verify-timeout": timeout, parallel });
}

function batchFlags(options: BatchOptions): string[] {
  const { name, id, show, attempts, commit, snapshot, image, user, runtime, gateway, model, recovery } = options;
  const { cpu, memory, pids, disk, allow, workspace, dir, repo, timeout, spec } = options;
  if (typeof dir === "object") throw new Invalid("the dir of a batch with records or a verifier is a path");
  const pairs = (given: object = {}) =>
    Object.entries(given).flatMap(([key, value]) => (value === undefined ? [] : [`${key}=${value}`]));
  return [
    ...flags({ name, id, show, attempts, commit, snapshot, image, user, runtime, gateway, model, recovery }),
    ...flags({ cpu, memory, pids, disk, allow, workspace, "keep-history": options.keepHistory }),
    ...flags({
      dir: dir && absoluteCopy(dir),
      repo: repo && (/^([^/]*:|\{\{)/.test(repo) ? repo : absoluteCopy(repo)),
      mount: options.mounts?.map(absoluteCopy),
      copy: options.copy?.map(absoluteCopy),
      timeout: typeof timeout === "number" ? span(timeout) : timeout,
      env: pairs(options.env),
      budget: pairs(options.budget),
      label: pairs(options.labels),
      "spec-json": spec && JSON.stringify(spec),
    }),
    ...verifyFlags(options.verify, options),
    ...consentFlags(options),
    ...(options.debug ? ["--debug"] : []),
  ];
}
