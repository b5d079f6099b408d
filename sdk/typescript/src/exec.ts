// Starts commands in a Sandbox, in the foreground or in the background.

import { onAbort, Scope } from "./abort.js";
import { type Data, PIECE_BYTES, toBytes } from "./content.js";
import { Invalid } from "./errors.js";
import type { CommandUpdate } from "./gen/ax/v1/sandboxes_pb.js";
import { type AsUser, type CommandLine, checkCommand, checkOptions, type Duration, milliseconds } from "./options.js";
import { type CommandResult, NotStarted } from "./outcome.js";
import { type Chunk, chunkOf, type Process, type Terminal, unlessEnded } from "./process.js";
import type { ChangeOptions } from "./run.js";

/** How long an aborted call tries to kill its command before it rejects. */
const KILL_GRACE_MS = 5_000;
const RESULT_WAIT_MS = 5_000;
const OPTIONS = ["cwd", "user", "env", "stdin", "timeout", "terminal", "session", "id", "signal"];

export interface CommandOptions extends ChangeOptions, AsUser {
  cwd?: string;
  /** Variables that are added to the Sandbox's. */
  env?: Record<string, string>;
  stdin?: Data;
  /** After this time, the command and all that it started are killed. */
  timeout?: Duration;
  /** Gives the command a terminal, which `true` makes 24 by 80. All its output then comes as `stdout`. */
  terminal?: Terminal | boolean;
  /** The name of a shell session, which keeps its folder, variables and functions from one script to the next. */
  session?: string;
}

export interface ExecOptions extends CommandOptions {
  /** Gets each piece of output as it comes. If it throws, the command is killed. */
  onOutput?: (chunk: Chunk) => void;
}

export interface StartOptions extends CommandOptions {
  /** Keeps the input open after `stdin`, for `send`. */
  openStdin?: boolean;
}

/** @internal */
export async function start(process: Process, command: CommandLine, options: StartOptions): Promise<Process> {
  checkOptions(options, [...OPTIONS, "openStdin"]);
  const { request, rest, close } = requestOf(command, options);
  try {
    for await (const _started of process.updates(0n, options.signal, { ...request, background: true })) break;
  } catch (error) {
    if (!(error instanceof Invalid)) throw error;
    // The server also refuses a command that could not be started. Its result in the log tells the two apart.
    const logged = await process.wait({ signal: AbortSignal.timeout(RESULT_WAIT_MS) }).catch((cause) => cause);
    throw logged instanceof NotStarted ? logged : error;
  }
  process.owned = true;
  // A command whose input was cut short must not take the part for the whole.
  const kill = () => process.kill().catch(() => {});
  if (rest.length) process.feed(rest, close, process.id).catch(unlessEnded).catch(kill);
  return process;
}

/** @internal Runs a command to its end, or kills it if the caller gives up. */
export async function exec(process: Process, command: CommandLine, options: ExecOptions): Promise<CommandResult> {
  checkOptions(options, [...OPTIONS, "onOutput"]);
  options.signal?.throwIfAborted();
  const { request, rest, close } = requestOf(command, options);
  let hasStarted = () => {};
  const started = new Promise<void>((resolve) => {
    hasStarted = resolve;
  });

  // The stream outlives the caller's signal, because a command can be killed only once it has started.
  using following = new Scope();
  using wanted = new Scope(options.signal);
  let grace: NodeJS.Timeout | undefined;
  const givingUp = onAbort(wanted.signal, () => {
    grace = setTimeout(() => following.abort(), KILL_GRACE_MS);
    started.then(() => process.kill("SIGKILL", following)).catch(() => {});
  });
  if (rest.length) {
    const fed = started.then(() => process.feed(rest, close, process.id, following.signal));
    fed.catch(unlessEnded).catch((error) => wanted.abort(error));
  }
  const visit = (update: CommandUpdate) => {
    hasStarted();
    try {
      const chunk = options.onOutput && !wanted.signal.aborted && chunkOf(update);
      if (chunk) options.onOutput?.(chunk);
    } catch (error) {
      wanted.abort(error);
    }
  };
  return await process.result(process.updates(0n, following.signal, request), visit).finally(() => {
    givingUp[Symbol.dispose]();
    clearTimeout(grace);
    wanted.signal.throwIfAborted();
  });
}

/** The request that starts a command, the input that does not fit in it, and whether to close the input after that. */
function requestOf(command: CommandLine, options: StartOptions) {
  checkCommand(command);
  const { cwd, user, env, session, terminal, timeout, openStdin } = options;
  const input = toBytes(options.stdin ?? "");
  const request = {
    ...(typeof command === "string" ? { script: command } : { argv: [...command] }),
    cwd,
    user,
    env,
    session,
    input: input.subarray(0, PIECE_BYTES),
    openInput: openStdin || input.length > PIECE_BYTES,
    timeoutMilliseconds: BigInt(timeout === undefined ? 0 : milliseconds(timeout)),
    terminal: terminal === true ? { rows: 24, cols: 80 } : terminal || undefined,
  };
  return { request, rest: input.subarray(PIECE_BYTES), close: !openStdin && !terminal };
}
