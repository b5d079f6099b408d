// Runs the `ax` binary, which does for the SDK all that depends on this machine's files.

import { type ChildProcessWithoutNullStreams, spawn } from "node:child_process";
import { resolve } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { abortable } from "./abort.js";
import { AxError, Unavailable } from "./errors.js";

/** One run of the binary. Disposing of it ends it. */
export class Cli {
  readonly #child: ChildProcessWithoutNullStreams;
  readonly #failure: Promise<AxError | undefined>;

  constructor(args: string[], cwd: string, env: NodeJS.ProcessEnv) {
    const binary = process.env.AX || "ax";
    const child = spawn(binary.includes("/") ? resolve(binary) : binary, args, { cwd, env });
    this.#child = child;
    // A command that exits without reading its input says why on standard error.
    child.stdin.on("error", () => {});
    const errors = text(child.stderr).catch(() => "");
    this.#failure = new Promise((settle) => {
      child.on("error", (error) => {
        settle(new Unavailable(`cannot run ${binary}: ${error.message}; put ax on PATH, or set AX to its path`));
      });
      child.on("close", async (code) => {
        const message = (await errors).trim().replace(/^error: /i, "") || "ax failed without a message";
        settle(code === 0 ? undefined : new AxError(message));
      });
    });
  }

  /** Gives the command `input`, and returns what it printed once it has succeeded. */
  async output(input: string, signal?: AbortSignal): Promise<string> {
    this.#child.stdin.end(input);
    const [printed, failure] = await abortable(Promise.all([text(this.#child.stdout), this.#failure]), signal);
    if (failure) throw failure;
    return printed;
  }

  /** Returns the first `count` lines of a command that then runs on. */
  lines(count: number, signal?: AbortSignal): Promise<string[]> {
    const lines: string[] = [];
    const printed = new Promise<string[]>((resolve, reject) => {
      createInterface(this.#child.stdout).on("line", (line) => lines.push(line) === count && resolve(lines));
      this.#failure.then((failure) => reject(failure ?? new AxError("ax ended early")));
    });
    return abortable(printed, signal);
  }

  /** Yields each line as it is printed, and then throws if the command has failed. */
  async *eachLine(signal?: AbortSignal): AsyncGenerator<string> {
    const lines = createInterface(this.#child.stdout)[Symbol.asyncIterator]();
    for (let next = await abortable(lines.next(), signal); !next.done; next = await abortable(lines.next(), signal)) {
      yield next.value;
    }
    const failure = await this.#failure;
    if (failure) throw failure;
  }

  [Symbol.dispose](): void {
    if (this.#child.pid) this.#child.kill("SIGKILL");
  }
}
