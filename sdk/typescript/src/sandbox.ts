// Sandboxes: runs that wait for commands, each of which is logged with its files.

import { randomUUID } from "node:crypto";
import type { MessageInitShape } from "@bufbuild/protobuf";
import type { Abortable } from "./abort.js";
import type { Connection } from "./connection.js";
import { type Content, pieces } from "./content.js";
import { Invalid } from "./errors.js";
import { type ExecOptions, exec, type StartOptions, start } from "./exec.js";
import { Ax, type Resource } from "./gen/ax/v1/ax_pb.js";
import { type Done, type EditFilesRequestSchema, Sandboxes } from "./gen/ax/v1/sandboxes_pb.js";
import { Losses } from "./losses.js";
import { type AsUser, type CommandLine, checkOptions, type Duration, span, wireSeq } from "./options.js";
import type { CommandResult } from "./outcome.js";
import { Process } from "./process.js";
import { Status } from "./results.js";
import { type ChangeOptions, FORK_OPTIONS, type ForkOptions, Run, refOf } from "./run.js";
import { Watcher } from "./watcher.js";

export interface SandboxForkOptions extends ForkOptions {
  /** The forks go on from this Sandbox's processes. It needs a runtime that can save memory, such as gVisor. */
  live?: boolean;
}

/** Forks that `await using` deletes together. */
export type Forks = Sandbox[] & AsyncDisposable;

/** A Sandbox. A change is never done twice, and returns once its files are durable, with the `seq` that has them. */
export class Sandbox extends Run {
  /** Is called once for each loss of running processes that a call learns of, with its seq. The default is a warning. */
  onProcessesLost = (seq: number): void => {
    process.emitWarning(`${this} lost its running processes before event ${seq}; its files are kept`, "ProcessesLost");
  };
  readonly #losses: Losses;

  /** @internal */
  constructor(connection: Connection, resource: Resource) {
    super(connection, refOf(resource));
    const lostAt = JSON.parse(resource.json).status.processesLostAt ?? 0;
    this.#losses = new Losses(lostAt, (seq) => this.onProcessesLost(seq));
  }

  /** The `seq` of the latest loss of running processes that this handle has learnt of, or zero. */
  get processesLostAt(): number {
    return this.#losses.latest;
  }

  /**
   * Runs a script, or a program with its arguments, to its end. A command that fails or times out throws only in
   * `check()`, and one that has no outcome throws a `CommandError`. If `signal` aborts, the command is killed.
   */
  exec(command: CommandLine, options: ExecOptions = {}): Promise<CommandResult> {
    return exec(this.#process(options.id), command, options);
  }

  /** Starts a command in the background. */
  start(command: CommandLine, options: StartOptions = {}): Promise<Process> {
    return start(this.#process(options.id), command, options);
  }

  /** The command with this id, whoever started it and whether or not it has ended. */
  async attach(id: string, { signal }: Abortable = {}): Promise<Process> {
    const process = this.#process(id);
    for await (const _started of process.updates(0n, signal)) break;
    return process;
  }

  /** The commands that are running, oldest first. */
  async processes({ signal }: Abortable = {}): Promise<Process[]> {
    const { commands } = await this.connection.call(Sandboxes.method.listCommands, this.ref, signal);
    return commands.map((command) => this.#process(command.id).describe(command));
  }

  /** Replaces a file's contents, all or nothing. It makes the file and its folders if they are missing. */
  override async write(
    path: string,
    content: Content,
    options: ChangeOptions & AsUser & { mode?: number } = {},
  ): Promise<number> {
    const { id = randomUUID(), mode, user } = options;
    const open = { run: this.ref, id, path: Buffer.from(path), mode, user };
    async function* requests() {
      yield { request: { case: "open", value: open } } as const;
      for await (const value of pieces(content)) yield { request: { case: "data", value } } as const;
      yield { request: { case: "end", value: true } } as const;
    }
    return this.#done(await this.connection.call(Sandboxes.method.writeFile, requests, options.signal));
  }

  /** Renames a file or a folder, and replaces what is at `to`. */
  move(path: string, to: string, options: ChangeOptions & AsUser = {}): Promise<number> {
    return this.#edit(path, { case: "moveTo", value: Buffer.from(to) }, options);
  }

  /** Removes a file, a link or an empty folder or, with `recursive`, any folder. */
  remove(path: string, options: ChangeOptions & AsUser & { recursive?: boolean } = {}): Promise<number> {
    return this.#edit(path, { case: "remove", value: { recursive: options.recursive } }, options);
  }

  /** Makes a folder and those above it, if they are missing. */
  mkdir(path: string, options: ChangeOptions & AsUser = {}): Promise<number> {
    return this.#edit(path, { case: "makeFolder", value: {} }, options);
  }

  /** Returns once changes at or below `path` are being watched. */
  watch(path = ".", options: Abortable & AsUser = {}): Promise<Watcher> {
    return new Watcher(this.connection, this.ref, path, options).ready();
  }

  /** Ends all processes, and puts back the files that there were after the event `to`. The log keeps what came between. */
  async rewind(to: number, { id = randomUUID(), signal }: ChangeOptions = {}): Promise<number> {
    if (!to) throw new Invalid(`${to} is not a seq; the first event is 1`);
    const request = { run: this.ref, id, to: wireSeq(to) };
    return this.#done(await this.connection.call(Sandboxes.method.rewind, request, signal));
  }

  /** `count` Sandboxes with the same files, of now or of `at`. With a `name` they are `NAME-1`, `NAME-2` and so on. */
  fork(options: SandboxForkOptions & { count: number }): Promise<Forks>;
  /** A new Sandbox with this one's events and files up to `at`, or up to now. */
  fork(options?: SandboxForkOptions): Promise<Sandbox>;
  async fork(options: SandboxForkOptions & { count?: number } = {}): Promise<Sandbox | Forks | undefined> {
    checkOptions(options, [...FORK_OPTIONS, "count", "live"]);
    const { count, name, key, live, signal } = options;
    const handles = (forks: Resource[]) => forks.map((fork) => new Sandbox(this.connection, fork));
    if (live && options.at) throw new Invalid("a live fork goes on from now; leave out at, or live");
    if (count === undefined) return handles(await this.forks(options, [options]))[0];
    if (!Number.isInteger(count) || count < 1) throw new Invalid(`count is ${count}; give a whole number from 1`);

    // All forks start from one event, even while commands are running.
    const now = () => this.connection.call(Ax.method.snapshot, { run: this.ref, memory: live }, signal);
    const at = options.at || Number((await now()).seq);
    const each = Array.from({ length: count }, (_, n) => ({
      name: name && `${name}-${n + 1}`,
      key: key && `${key}-${n + 1}`,
    }));
    const forks = handles(await this.forks({ ...options, at }, each));
    const value = async () => void (await Promise.all(forks.map((fork) => fork.delete())));
    return Object.defineProperty(forks, Symbol.asyncDispose, { value }) as Forks;
  }

  /** Makes the Sandbox end `ttl` from now. */
  async extend(ttl: Duration, { signal }: Abortable = {}): Promise<Status> {
    return new Status(await this.connection.call(Sandboxes.method.extend, { run: this.ref, ttl: span(ttl) }, signal));
  }

  /** Frees the Sandbox's memory and keeps its files. The next call wakes it. */
  async suspend({ signal }: Abortable = {}): Promise<Status> {
    return new Status(await this.connection.call(Ax.method.suspend, this.ref, signal));
  }

  /** The headers that lead a request to the server on to a port of this Sandbox, or to its first listener. */
  routerHeaders(port?: number | string): Record<string, string> {
    return { "ate-target-actor": `${this.ref.atespace}/${this}`, ...(port ? { "ax-target-port": String(port) } : {}) };
  }

  async #edit(
    path: string,
    edit: MessageInitShape<typeof EditFilesRequestSchema>["edit"],
    { id = randomUUID(), user, signal }: ChangeOptions & AsUser,
  ): Promise<number> {
    const request = { run: this.ref, id, path: Buffer.from(path), edit, user };
    return this.#done(await this.connection.call(Sandboxes.method.editFiles, request, signal));
  }

  #done({ seq, processesLostAt }: Done): number {
    this.#losses.note(processesLostAt);
    return Number(seq);
  }

  #process(id: string | undefined): Process {
    return new Process(this.connection, this.ref, this.#losses, id);
  }
}
