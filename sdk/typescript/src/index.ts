// The TypeScript SDK of ax. docs/reference/typescript.md is its manual.

export type { Abortable } from "./abort.js";
export type { Attempt, Batch, BatchOptions, Case, Cases, Totals, VerifyOptions } from "./batch.js";
export { BuildFailed, type BuildOptions, type BuiltImage } from "./build.js";
export { Client } from "./client.js";
export type { Content, Data } from "./content.js";
export type { Conversation, Input, TurnOptions } from "./conversation.js";
export {
  AlreadyExists,
  AxError,
  Conflict,
  Denied,
  Invalid,
  NotFound,
  QuotaExceeded,
  RunFailed,
  Unavailable,
} from "./errors.js";
export type { CommandOptions, ExecOptions, StartOptions } from "./exec.js";
export type { FileInfo, ReadOptions } from "./files.js";
export type { ListOptions } from "./listing.js";
export type {
  Budget,
  CommandLine,
  Duration,
  SandboxFlags,
  SandboxOptions,
  StartTaskOptions,
  TaskOptions,
  Upload,
} from "./options.js";
export { CommandError, type CommandResult, Interrupted, NotStarted, Unsaved } from "./outcome.js";
export type { Chunk, Process, Terminal } from "./process.js";
export type { Approval, Delta, Event, Message, Reply, Status, TaskResult } from "./results.js";
export { bytesOf } from "./results.js";
export type { ChangeOptions, DecideOptions, ForkOptions, Run } from "./run.js";
export type { Forks, Sandbox, SandboxForkOptions } from "./sandbox.js";
export type { ClientOptions } from "./server.js";
export type { Task } from "./task.js";
export type { FileChange, Watcher } from "./watcher.js";
