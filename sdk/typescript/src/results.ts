// What runs report: their status, their events and their results.

import { RunFailed } from "./errors.js";
import type { Resource } from "./gen/ax/v1/ax_pb.js";

/** JSON from the server, whose fields docs/reference/api.md describes. */
// biome-ignore lint/suspicious/noExplicitAny: The server may add fields and types of events.
export type Json = Record<string, any>;

/** What a run waits to be allowed. */
export interface Approval {
  id: string;
  question: string;
  requestedAt: string;
}

/** A run at one moment. For a conversation, the phase and the reason are those of its latest turn. */
export class Status {
  readonly name: string;
  readonly phase: "Pending" | "Running" | "Suspended" | "Completed" | "Failed" | (string & {});
  readonly reason: string;
  readonly message: string;
  readonly exitCode: number | undefined;
  readonly approval: Approval | undefined;
  readonly usage: { promptTokens: number; completionTokens: number };
  /** When a Sandbox with a `ttl` ends. */
  readonly expiresAt: Date | undefined;
  /** When a scheduled Task is next due. */
  readonly nextOccurrence: Date | undefined;
  readonly lastSeq: number;
  /** All that `ax get -o json` prints. */
  readonly document: Json;

  /** @internal */
  constructor(resource: Resource | undefined) {
    this.document = JSON.parse(resource?.json ?? "");
    const { metadata, status } = this.document;
    const pending = status.pendingApproval;
    this.name = metadata.name;
    this.phase = status.phase;
    this.reason = status.reason ?? "";
    this.message = status.message ?? "";
    this.exitCode = status.exitCode ?? undefined;
    this.approval = pending
      ? { id: pending.id, question: pending.action, requestedAt: pending.requestedAt }
      : undefined;
    this.usage = status.usage;
    this.expiresAt = status.expiresAt ? new Date(status.expiresAt) : undefined;
    this.nextOccurrence = status.schedule?.nextAt ? new Date(status.schedule.nextAt) : undefined;
    this.lastSeq = Number(resource?.lastSeq);
  }

  get ok(): boolean {
    return this.phase === "Completed";
  }

  /** Whether nothing more happens until somebody acts. */
  get settled(): boolean {
    const wakesByItself = ["Sleeping", "Scheduled"].includes(this.reason);
    return this.ok || this.phase === "Failed" || (this.phase === "Suspended" && !wakesByItself);
  }

  toString(): string {
    const code = this.exitCode && `exit code ${this.exitCode}`;
    return [`${this.name} is ${this.phase}`, this.reason, code, this.message].filter(Boolean).join(": ");
  }
}

/** An entry of a run's log, as `ax events -o json` prints it. */
export interface Event extends Json {
  seq: number;
  time: string;
  type: string;
}

/** Something live that is not in the log, such as tokens. Some are missed while a stream reconnects. */
export interface Delta {
  type: "delta";
  kind: "text" | "thought" | "progress";
  text: string;
}

/** The bytes that an `output` event holds. */
export function bytesOf(event: Event): Buffer {
  return event.base64 === undefined ? Buffer.from(event.text ?? "") : Buffer.from(event.base64, "base64");
}

/** One piece of what users, models and agents say to each other. docs/reference/api.md lists the fields of each type. */
export interface Message extends Json {
  type: "text" | "thought" | "tool_call" | "tool_result" | "confirmation" | "media";
  role?: string;
}

/** What a command printed. */
export interface Printed {
  stdout: Uint8Array[];
  stderr: Uint8Array[];
  truncated: boolean;
}

/** How a command ended. */
export abstract class Output {
  readonly stdoutBytes: Buffer;
  readonly stderrBytes: Buffer;
  /** Whether it printed more than the disk limit let ax keep. */
  readonly truncated: boolean;

  /** @internal */
  constructor(printed: Printed) {
    this.stdoutBytes = Buffer.concat(printed.stdout);
    this.stderrBytes = Buffer.concat(printed.stderr);
    this.truncated = printed.truncated;
  }

  abstract get ok(): boolean;
  protected abstract failure(stderr: string): RunFailed;

  get stdout(): string {
    return this.stdoutBytes.toString();
  }

  get stderr(): string {
    return this.stderrBytes.toString();
  }

  /** Throws `RunFailed` unless it succeeded. */
  check(): this {
    if (!this.ok) throw this.failure(`\n${this.stderrBytes.subarray(-2000)}`.trimEnd());
    return this;
  }
}

/** A Task that has ended, or that waits for somebody to act. */
export class TaskResult extends Output {
  readonly status: Status;
  readonly exitCode: number | undefined;

  /** @internal */
  constructor(printed: Printed, status: Status) {
    super(printed);
    this.status = status;
    this.exitCode = status.exitCode;
  }

  get ok(): boolean {
    return this.status.ok;
  }

  protected failure(stderr: string): RunFailed {
    return new RunFailed(`task ${this.status}${stderr}`);
  }
}

/** A turn that has ended, or that waits for somebody to act. */
export class Reply {
  readonly messages: Message[];
  readonly status: Status;

  /** @internal */
  constructor(messages: Message[], status: Status) {
    this.messages = messages;
    this.status = status;
  }

  get text(): string {
    return this.messages.flatMap((message) => (message.type === "text" ? [message.text] : [])).join("\n");
  }

  get approval(): Approval | undefined {
    return this.status.approval;
  }

  get ok(): boolean {
    return this.status.ok;
  }

  /** Throws `RunFailed` unless the turn completed. */
  check(): this {
    if (!this.ok) throw new RunFailed(`conversation ${this.status}`);
    return this;
  }
}
