// Tasks, which run one command, and batches of them.

import { type Abortable, Scope } from "./abort.js";
import { RunFailed } from "./errors.js";
import { Ax } from "./gen/ax/v1/ax_pb.js";
import { asCompleted, listAll } from "./listing.js";
import { type CommandLine, checkCommand, checkOptions } from "./options.js";
import { bytesOf, type Event, type Printed, Status, TaskResult } from "./results.js";
import { FORK_OPTIONS, type ForkOptions, Run, refOf } from "./run.js";

/** A command in a sandbox. */
export class Task extends Run {
  /** Returns once the Task has ended or waits for somebody to act. If `signal` aborts, the Task goes on. */
  async wait({ signal }: Abortable = {}): Promise<TaskResult> {
    const printed: Printed = { stdout: [], stderr: [], truncated: false };
    const collect = (event: Event) => {
      // A fork with a command of its own has its source's output in its log, but not in its result.
      if (event.type === "forked" && event.afresh) Object.assign(printed, { stdout: [], stderr: [], truncated: false });
      if (event.type === "output") printed[event.stream === "stderr" ? "stderr" : "stdout"].push(bytesOf(event));
      if (event.type === "output_dropped" && event.bytes) printed.truncated = true;
    };
    return new TaskResult(printed, await this.settled(collect, signal));
  }

  /** Stops the command and keeps its files, until `resume`. */
  async suspend({ signal }: Abortable = {}): Promise<Status> {
    return new Status(await this.connection.call(Ax.method.suspend, this.ref, signal));
  }

  /** A new Task with this one's events and files up to `at`. With `command`, that runs in place of this one's. */
  async fork(options: ForkOptions & { command?: CommandLine } = {}): Promise<Task> {
    checkOptions(options, [...FORK_OPTIONS, "command"]);
    const command = options.command === undefined ? [] : words(options.command);
    return new Task(this.connection, await this.forkOnce({ ...options, command }));
  }
}

/** One input of a batch, and how its Task ended. */
export interface Case {
  /** Its place among the inputs, from 0. */
  index: number;
  task: Task;
  result: TaskResult;
}

/** One Task for each input, which the server runs under one budget. `wait` gives the outcome of the whole. */
export class Batch extends Task {
  /** Yields each case once it has ended or waits for somebody to act. It throws if the batch stops, as for its budget. */
  async *results({ signal }: Abortable = {}): AsyncGenerator<Case> {
    const { connection } = this;
    const selector = `batch=${this.name}`;
    const cases = (await listAll(connection, "task", { selector, signal })).map(
      (resource) => new Task(connection, refOf(resource)),
    );
    using scope = new Scope(signal);
    this.settled(() => {}, scope.signal).then(
      (status) => status.phase === "Suspended" && scope.abort(new RunFailed(`batch ${status}`)),
      (error) => scope.abort(error),
    );
    for await (const task of asCompleted(connection, cases, { selector, signal: scope.signal })) {
      yield { index: Number(task.name.slice(this.name.length + 1)), task, result: await task.wait({ signal }) };
    }
  }
}

/** @internal */
export function words(command: CommandLine): string[] {
  checkCommand(command);
  return typeof command === "string" ? ["sh", "-c", command] : [...command];
}
