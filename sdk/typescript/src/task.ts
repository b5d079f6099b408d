// Tasks, which run one command.

import type { Abortable } from "./abort.js";
import { Ax } from "./gen/ax/v1/ax_pb.js";
import { type CommandLine, checkCommand, checkOptions } from "./options.js";
import { bytesOf, type Event, type Printed, Status, TaskResult } from "./results.js";
import { FORK_OPTIONS, type ForkOptions, Run } from "./run.js";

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

/** @internal */
export function words(command: CommandLine): string[] {
  checkCommand(command);
  return typeof command === "string" ? ["sh", "-c", command] : [...command];
}
