// The client: Sandboxes, Tasks, batches and conversations on one server.

import { createHash, randomUUID } from "node:crypto";
import { resolve } from "node:path";
import { create } from "@bufbuild/protobuf";
import type { Abortable } from "./abort.js";
import { Batch, type BatchOptions, type Cases, RECORD_OPTIONS, submit } from "./batch.js";
import { type BuildOptions, type BuiltImage, build } from "./build.js";
import { Connection } from "./connection.js";
import { Conversation } from "./conversation.js";
import { NotFound } from "./errors.js";
import { Ax, type Ref, RefSchema } from "./gen/ax/v1/ax_pb.js";
import { Sandboxes } from "./gen/ax/v1/sandboxes_pb.js";
import { Launch, upload } from "./launch.js";
import { asCompleted, type ListOptions, listAll } from "./listing.js";
import {
  type CommandLine,
  type Consent,
  checkOptions,
  JOB_OPTIONS,
  type JobOptions,
  SANDBOX_FLAGS,
  type SandboxFlags,
  type SandboxOptions,
  span,
  type StartTaskOptions,
  type TaskOptions,
  type Upload,
} from "./options.js";
import { type Json, Status, type TaskResult } from "./results.js";
import { type Run, refOf } from "./run.js";
import { Sandbox } from "./sandbox.js";
import { type ClientOptions, Server } from "./server.js";
import { Task, words } from "./task.js";

const TASK_OPTIONS = [...JOB_OPTIONS, "recovery", "debug"];

/** Talks to `server` or `AX_SERVER`. With neither, it uses the local server, and starts it if none runs. */
export class Client implements Disposable, AsyncDisposable {
  readonly #connection: Connection;

  constructor(options: ClientOptions = {}) {
    checkOptions(options, ["server", "config", "atespace", "token", "caFile", "certFile", "keyFile"]);
    this.#connection = new Connection(new Server(options));
  }

  /** Closes the connection, and rejects the calls that are under way. Runs go on. An idle client keeps no program alive. */
  close(): void {
    this.#connection.close();
  }

  [Symbol.dispose](): void {
    this.close();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.close();
  }

  /** Creates a Sandbox, and returns once it can run commands. */
  async sandbox(options: SandboxOptions = {}): Promise<Sandbox> {
    checkOptions(options, [...JOB_OPTIONS, "ttl"]);
    using launch = new Launch(this.#connection.server, options);
    const request = await this.#job(launch, options, {
      ttl: options.ttl === undefined ? undefined : span(options.ttl),
    });
    return new Sandbox(this.#connection, await this.#connection.call(Sandboxes.method.create, request, options.signal));
  }

  /** The Sandbox of that name, which any client may have created. */
  async getSandbox(name: string, { signal }: Abortable = {}): Promise<Sandbox> {
    const resource = await this.#connection.call(Ax.method.get, this.#ref("sandbox", name), signal);
    return borrowed(new Sandbox(this.#connection, resource));
  }

  /** Creates a Task. A string is a script for `sh -c`. */
  async start(command: CommandLine, options: StartTaskOptions = {}): Promise<Task> {
    checkOptions(options, [...TASK_OPTIONS, "schedule", "timeZone", "notify"]);
    using launch = new Launch(this.#connection.server, options);
    const request = await this.#job(launch, options, taskSpec(command, options));
    return new Task(
      this.#connection,
      refOf(await this.#connection.call(Ax.method.createTask, request, options.signal)),
    );
  }

  /** `start`, then `wait`. It takes no `schedule`, because a scheduled Task has no end to wait for. */
  async run(command: CommandLine, options: TaskOptions = {}): Promise<TaskResult> {
    checkOptions(options, TASK_OPTIONS);
    return (await this.start(command, options)).wait(options);
  }

  /** Starts a batch, as `ax run --each` does. Under the same `name` again, it does what has no result yet. */
  async batch(command: CommandLine, cases: Cases, options: BatchOptions = {}): Promise<Batch> {
    checkOptions(options, [...TASK_OPTIONS, ...RECORD_OPTIONS, "parallel", "attempts"]);
    const connection = this.#connection;
    const areTexts = Array.isArray(cases) && cases.every((one) => typeof one === "string");
    if (!areTexts || RECORD_OPTIONS.some((key) => options[key] !== undefined)) {
      // A second call with the same key must find the same batch.
      const keyed = options.key && `run-${createHash("sha256").update(options.key).digest("hex").slice(0, 10)}`;
      const name = await submit(connection.server, command, cases, { ...options, name: options.name || keyed });
      return new Batch(
        connection,
        refOf(await connection.call(Ax.method.get, this.#ref("task", name), options.signal)),
      );
    }
    using launch = new Launch(connection.server, options);
    const task = await this.#job(launch, options, taskSpec(command, options));
    const request = { task, inputs: cases, parallel: options.parallel ?? 8, attempts: options.attempts };
    return new Batch(connection, refOf(await connection.call(Ax.method.startBatch, request, options.signal)));
  }

  /** A handle of a batch, which any client may have started. Making it asks the server nothing. */
  getBatch(name: string): Batch {
    return borrowed(new Batch(this.#connection, this.#ref("task", name)));
  }

  /** A handle of a Task. Making it asks the server nothing. */
  task(name: string): Task {
    return borrowed(new Task(this.#connection, this.#ref("task", name)));
  }

  /** The conversation `name`, or a new one. Only one that does not exist yet takes sandbox flags. */
  conversation(options: string | (SandboxFlags & { name?: string }) = {}): Conversation {
    const { name, ...flags } = typeof options === "string" ? { name: options } : options;
    checkOptions(flags, SANDBOX_FLAGS);
    const conversation = new Conversation(this.#connection, this.#ref("conversation", name || randomUUID()), flags);
    return name ? borrowed(conversation) : conversation;
  }

  /** Yields each run once it has ended or waits for somebody to act. A `selector` that matches them all saves work. */
  asCompleted<R extends Run>(runs: Iterable<R>, options: ListOptions = {}): AsyncGenerator<R> {
    return asCompleted(this.#connection, runs, options);
  }

  sandboxes(options: ListOptions = {}): Promise<Status[]> {
    return this.#statuses("sandbox", options);
  }

  tasks(options: ListOptions = {}): Promise<Status[]> {
    return this.#statuses("task", options);
  }

  conversations(options: ListOptions = {}): Promise<Status[]> {
    return this.#statuses("conversation", options);
  }

  /** The names of the snapshots that `save` has kept. */
  async snapshots(options: ListOptions = {}): Promise<string[]> {
    return (await listAll(this.#connection, "snapshot", options)).map((resource) => refOf(resource).name);
  }

  /** Removes a named snapshot, if it exists. */
  async deleteSnapshot(name: string, { signal }: Abortable = {}): Promise<void> {
    await this.#connection.call(Ax.method.delete, this.#ref("snapshot", name), signal).catch((error) => {
      if (!(error instanceof NotFound)) throw error;
    });
  }

  /** Applies manifests, given as objects, files or folders: all or none. Returns what `ax apply` says of each. */
  async apply(
    manifests: readonly (Json | string)[],
    options: Abortable & { dryRun?: boolean } = {},
  ): Promise<string[]> {
    const paths = manifests.filter((manifest) => typeof manifest === "string").map((path) => resolve(path));
    const documents = manifests.filter((manifest) => typeof manifest !== "string");
    const input = documents.map((document) => JSON.stringify(document)).join("\n---\n");
    const files = [...paths, ...(input ? ["-"] : [])].flatMap((path) => ["-f", path]);
    const args = ["apply", ...files, ...(options.dryRun ? ["--dry-run"] : [])];
    return (await this.#connection.server.run(args, { input, signal: options.signal })).split("\n").filter(Boolean);
  }

  /** Builds the folder's Dockerfile as `ax build` does, or throws `BuildFailed`. */
  build(context: string, options: BuildOptions): Promise<BuiltImage> {
    return build(this.#connection.server, context, options);
  }

  /** Sends a folder once, to be the `dir` of several runs. Dispose of the result once they exist. */
  upload(folder: string, options: Consent & Abortable = {}): Promise<Upload> {
    return upload(this.#connection.server, folder, options);
  }

  #ref(kind: string, name: string): Ref {
    return create(RefSchema, { atespace: this.#connection.server.atespace, kind, name });
  }

  async #statuses(kind: string, options: ListOptions): Promise<Status[]> {
    return (await listAll(this.#connection, kind, options)).map((resource) => new Status(resource));
  }

  /** The request that creates a Sandbox, a Task or a batch. */
  async #job(launch: Launch, { name, key, model, signal }: JobOptions, own: Json) {
    return {
      ...(await launch.request({ ...own, model: { name: model } })),
      atespace: this.#connection.server.atespace,
      name,
      idempotencyKey: key || randomUUID(),
      credentials: await this.#connection.credentials(model, signal),
    };
  }
}

/** Keeps `await using` from deleting a run that the handle did not create. */
function borrowed<R extends Run>(run: R): R {
  run.owned = false;
  return run;
}

function taskSpec(command: CommandLine, { recovery, debug, schedule, timeZone, notify }: StartTaskOptions): Json {
  return { command: words(command), recovery, debug, schedule: { cron: schedule, timeZone }, notify: { url: notify } };
}
