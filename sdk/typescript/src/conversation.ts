// Conversations: the turns of an agent, and the sandbox in which its tools run.

import { randomUUID } from "node:crypto";
import type { Abortable } from "./abort.js";
import type { Connection } from "./connection.js";
import { type Data, toBytes } from "./content.js";
import { Ax, type Ref } from "./gen/ax/v1/ax_pb.js";
import { Launch } from "./launch.js";
import { checkOptions, type SandboxFlags } from "./options.js";
import { type Event, type Message, Reply } from "./results.js";
import { FORK_OPTIONS, type ForkOptions, Run, refOf } from "./run.js";

export type Input = string | Message | readonly (string | Message)[];

export interface TurnOptions extends Abortable {
  /** An agent from `ax.yaml`, `coding` or `gemini`. The default is the last turn's, or else the planner. */
  agent?: string;
  /** `PROVIDER/NAME`, or the name of a Model. Later turns keep it. */
  model?: string;
  /** What the agent is handed, as by `--agent-config`. */
  config?: Data;
  /** Grants every approval that the turn asks for. */
  approveAll?: boolean;
  /** With the key of an earlier turn, the call starts none. */
  key?: string;
}

/** A conversation, which its first turn creates. */
export class Conversation extends Run {
  /** The sandbox that the next turn creates it with. */
  #flags: SandboxFlags | undefined;
  #turn = 1;

  /** @internal */
  constructor(connection: Connection, ref: Ref, flags: SandboxFlags = {}) {
    super(connection, ref);
    this.#flags = Object.values(flags).some((value) => value !== undefined) ? flags : undefined;
  }

  /** Starts a turn, and returns its first `seq`. */
  async send(input: Input, options: TurnOptions = {}): Promise<number> {
    checkOptions(options, ["agent", "model", "config", "approveAll", "key", "signal"]);
    const { connection } = this;
    const { agent, model, approveAll, signal } = options;
    using launch = new Launch(connection.server, { ...this.#flags, signal });
    const request = {
      atespace: this.ref.atespace,
      conversation: this.name,
      inputs: [input].flat().map(wireMessage),
      agent,
      agentConfig: toBytes(options.config ?? ""),
      model,
      approveAll,
      create: this.#flags && (await launch.request()),
      credentials: await connection.credentials(model, signal),
      idempotencyKey: options.key || randomUUID(),
    };
    const started = await connection.call(Ax.method.startTurn, request, signal);
    this.ref.uid = refOf(started.conversation).uid;
    this.owned ||= Boolean(this.#flags);
    this.#flags = undefined;
    this.#turn = Number(started.seq);
    return this.#turn;
  }

  /** Returns the latest turn once it has ended or waits for somebody to act. If `signal` aborts, the turn goes on. */
  async wait({ signal }: Abortable = {}): Promise<Reply> {
    const messages: Message[] = [];
    const collect = (event: Event) => {
      if (event.type === "turn_started") messages.length = 0;
      if (event.type !== "model_replied" && event.type !== "agent_output") return;
      messages.push(...(event.messages ?? []).filter((message: Message) => !message.internalOnly));
    };
    return new Reply(messages, await this.settled(collect, signal));
  }

  /** `send`, then `wait`. */
  async ask(input: Input, options: TurnOptions = {}): Promise<Reply> {
    await this.send(input, options);
    return this.wait(options);
  }

  /** A new conversation with this one's events and files up to `at`. */
  async fork(options: ForkOptions = {}): Promise<Conversation> {
    checkOptions(options, FORK_OPTIONS);
    return new Conversation(this.connection, await this.forkOnce(options));
  }

  /** @internal */
  override firstAfter(): number {
    return this.#turn - 1;
  }
}

function wireMessage(message: string | Message) {
  if (typeof message === "string") return { content: { case: "text", value: message } } as const;
  return { content: { case: "json", value: JSON.stringify({ role: "user", ...message }) } } as const;
}
