// How a command of a Sandbox ended.

import { AxError, RunFailed } from "./errors.js";
import type { Ref } from "./gen/ax/v1/ax_pb.js";
import { CommandResult_End as End, type CommandResult as Ended } from "./gen/ax/v1/sandboxes_pb.js";
import { Output, type Printed } from "./results.js";

export class CommandResult extends Output {
  /** After a signal, it is 128 plus the signal's number. It is undefined if the command was interrupted. */
  readonly exitCode: number | undefined;
  readonly timedOut: boolean;
  /** The event that logs its end. A fork or a rewind at this `seq` has the files that it left. */
  readonly seq: number;
  /** Whether the Sandbox has lost running processes since the last result that this handle returned. */
  readonly processesLost: boolean;

  /** @internal */
  constructor(ended: Ended, seq: bigint, printed: Printed, processesLost: boolean) {
    super(printed);
    this.exitCode = ended.end === End.INTERRUPTED ? undefined : ended.exitCode;
    this.timedOut = ended.end === End.TIMED_OUT;
    this.seq = Number(seq);
    this.processesLost = processesLost;
  }

  get ok(): boolean {
    return this.exitCode === 0 && !this.timedOut;
  }

  protected failure(stderr: string): RunFailed {
    return new RunFailed(`the command ${this.timedOut ? "timed out" : `exited with code ${this.exitCode}`}${stderr}`);
  }
}

/** A command has no outcome to rely on. `result` has its `seq`, and what it printed. */
export class CommandError extends AxError {
  readonly result: CommandResult;

  constructor(message: string, result: CommandResult) {
    super(message);
    this.result = result;
  }
}

/** The command could not be started, as when its program or its working folder does not exist. */
export class NotStarted extends CommandError {}
/** The Sandbox crashed, was stopped or was rewound while the command ran. It may have done part of its work. */
export class Interrupted extends CommandError {}
/** The command has ended, but the files that it left could not be saved. */
export class Unsaved extends CommandError {}

/** @internal Returns the result, or throws if its exit code does not tell what became of the command. */
export function outcomeOf(run: Ref, ended: Ended, seq: bigint, printed: Printed, isLost: boolean): CommandResult {
  const [result, box] = [new CommandResult(ended, seq, printed, isLost), `sandbox/${run.name}`];
  if (ended.end === End.NOT_STARTED) throw new NotStarted(`${box}: ${ended.message}`, result);
  if (ended.end === End.INTERRUPTED) {
    throw new Interrupted(`${box}: the command was interrupted, and may be partly done: ${ended.message}`, result);
  }
  if (ended.unsaved) throw new Unsaved(`${box}: the command's files could not be saved: ${ended.unsaved}`, result);
  return result;
}
