// The handle of one command of a Sandbox: its output, its result, its input and its signals.

import { createHash, randomUUID } from "node:crypto";
import type { MessageInitShape } from "@bufbuild/protobuf";
import type { Abortable } from "./abort.js";
import type { Connection } from "./connection.js";
import { type Data, PIECE_BYTES, toBytes } from "./content.js";
import { AxError, Conflict, Invalid, NotFound } from "./errors.js";
import type { Ref } from "./gen/ax/v1/ax_pb.js";
import {
  type Command,
  type CommandUpdate,
  type ControlRequestSchema,
  type ExecRequestSchema,
  Sandboxes,
} from "./gen/ax/v1/sandboxes_pb.js";
import type { Losses } from "./losses.js";
import { type CommandLine, wireSeq } from "./options.js";
import { type CommandResult, outcomeOf } from "./outcome.js";
import type { Printed } from "./results.js";

/** The sandbox's numbers, which are Linux's whatever the client runs on. */
const SIGNALS = {
  SIGHUP: 1,
  SIGINT: 2,
  SIGQUIT: 3,
  SIGKILL: 9,
  SIGUSR1: 10,
  SIGUSR2: 12,
  SIGTERM: 15,
  SIGCONT: 18,
  SIGSTOP: 19,
};

/** @internal */
export type ExecFields = Omit<MessageInitShape<typeof ExecRequestSchema>, "$typeName" | "$unknown">;

export interface Terminal {
  rows: number;
  cols: number;
}

/** A piece of a command's output, which may end in the middle of a line or of a character. */
export interface Chunk {
  stream: "stdout" | "stderr";
  data: Buffer;
  seq: number;
}

/** A command that runs or has ended. It runs on if the client goes away. `await using` kills one that `start` returned. */
export class Process implements AsyncIterable<Chunk>, AsyncDisposable {
  readonly id: string;
  /** Its script, or its program and arguments. */
  command: CommandLine = "";
  /** @internal Whether this handle started it. */
  owned = false;
  readonly #connection: Connection;
  readonly #run: Ref;
  readonly #losses: Losses;
  /** The latest input, which the next one waits for so that they arrive in order. */
  #fed: Promise<unknown> = Promise.resolve();

  /** @internal */
  constructor(connection: Connection, run: Ref, losses: Losses, id: string = randomUUID()) {
    this.id = id;
    this.#connection = connection;
    this.#run = run;
    this.#losses = losses;
  }

  /** Yields its output, from the start or after the `seq` of a chunk, until it has ended. It throws as `wait` does. */
  async *output({ after, signal }: Abortable & { after?: number } = {}): AsyncGenerator<Chunk> {
    for await (const update of this.updates(wireSeq(after), signal)) {
      const chunk = chunkOf(update);
      if (chunk) yield chunk;
      else this.#throwIfFailed(update);
    }
  }

  [Symbol.asyncIterator](): AsyncGenerator<Chunk> {
    return this.output();
  }

  /** Returns its result, with all of its output, or throws a `CommandError`. If `signal` aborts, the command goes on. */
  wait({ signal }: Abortable = {}): Promise<CommandResult> {
    return this.result(this.updates(0n, signal));
  }

  /** Feeds a command that has `openStdin` or a terminal. `close` ends the input after `data`. */
  async send(data: Data, { close = false, signal }: Abortable & { close?: boolean } = {}): Promise<void> {
    await this.feed(toBytes(data), close, randomUUID(), signal);
  }

  /** Ends its input. On a terminal this is Ctrl-D. */
  closeStdin({ signal }: Abortable = {}): Promise<void> {
    return this.send("", { close: true, signal });
  }

  /** Signals its process group, unless it has ended. SIGKILL reaches all that it started. */
  async kill(name: keyof typeof SIGNALS | number = "SIGKILL", { signal }: Abortable = {}): Promise<void> {
    const value = typeof name === "number" ? name : SIGNALS[name];
    if (!value) throw new Invalid(`unknown signal ${name}; give Linux's number, or one of ${Object.keys(SIGNALS)}`);
    await this.#control({ case: "signal", value }, randomUUID(), signal).catch(unlessEnded);
  }

  resize(size: Terminal, { signal }: Abortable = {}): Promise<void> {
    return this.#control({ case: "resize", value: size }, randomUUID(), signal);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.owned) await this.kill();
  }

  /** @internal */
  describe(command: Command): this {
    this.command = command.script || command.argv;
    this.#losses.note(command.processesLostAt);
    return this;
  }

  /** @internal Yields each update after `after` once. With `exec` it starts the command, and otherwise it joins it. */
  async *updates(after: bigint, signal?: AbortSignal, exec?: ExecFields): AsyncGenerator<CommandUpdate> {
    const request = { ...exec, run: this.#run, id: this.id, after };
    const replies = exec
      ? this.#connection.stream(Sandboxes.method.exec, () => request, signal)
      : this.#connection.stream(Sandboxes.method.join, () => request, signal);
    for await (const reply of replies) {
      if (!reply) continue;
      const { update } = reply;
      request.after = reply.seq;
      if (update.case === "started") this.describe(update.value);
      if (update.case === "result") this.#losses.note(update.value.processesLostAt);
      yield reply;
      if (update.case === "result") return;
    }
  }

  /** @internal Collects the output and the result, and shows each update to `visit`. */
  async result(updates: AsyncIterable<CommandUpdate>, visit?: (update: CommandUpdate) => void): Promise<CommandResult> {
    const printed: Printed = { stdout: [], stderr: [], truncated: false };
    for await (const reply of updates) {
      visit?.(reply);
      const { update, seq } = reply;
      if (update.case === "stdout" || update.case === "stderr") printed[update.case].push(update.value);
      if (update.case === "dropped") printed.truncated = true;
      if (update.case === "result") {
        const result = outcomeOf(this.#run, update.value, seq, printed, this.#losses.isUnreported);
        this.#losses.markReported();
        return result;
      }
    }
    throw new AxError(`sandbox/${this.#run.name}: the server ended the stream before the command's result`);
  }

  /** Throws the `CommandError` that a result stands for, if any. */
  #throwIfFailed({ update, seq }: CommandUpdate): void {
    if (update.case !== "result") return;
    outcomeOf(this.#run, update.value, seq, { stdout: [], stderr: [], truncated: false }, this.#losses.isUnreported);
  }

  /** @internal The id of each piece follows from `id`, so a command that is started again by its id is not fed twice. */
  feed(bytes: Uint8Array, close: boolean, id: string, signal?: AbortSignal): Promise<void> {
    const fed = this.#fed.then(async () => {
      for (let start = 0; start < Math.max(bytes.length, 1); start += PIECE_BYTES) {
        const end = start + PIECE_BYTES;
        const value = { data: bytes.subarray(start, end), close: close && end >= bytes.length };
        await this.#control(
          { case: "input", value },
          createHash("sha1").update(`${id} ${start}`).digest("hex"),
          signal,
        );
      }
    });
    this.#fed = fed.catch(() => {});
    return fed;
  }

  async #control(
    action: MessageInitShape<typeof ControlRequestSchema>["action"],
    id: string,
    signal: AbortSignal | undefined,
  ): Promise<void> {
    await this.#connection.call(Sandboxes.method.control, { run: this.#run, command: this.id, id, action }, signal);
  }
}

/** @internal */
export function chunkOf({ seq, update }: CommandUpdate): Chunk | undefined {
  if (update.case !== "stdout" && update.case !== "stderr") return undefined;
  return { stream: update.case, data: Buffer.from(update.value), seq: Number(seq) };
}

/** @internal Passes over the refusal to feed or signal a command that has ended. */
export function unlessEnded(error: unknown): void {
  if (!(error instanceof Conflict || error instanceof NotFound)) throw error;
}
