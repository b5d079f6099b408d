// What the handles of Sandboxes, Tasks and conversations have in common.

import { randomUUID } from "node:crypto";
import { realpath, stat } from "node:fs/promises";
import { basename } from "node:path";
import { create, type MessageInitShape } from "@bufbuild/protobuf";
import type { Abortable } from "./abort.js";
import { type Data, fileItems, localItems, toBytes } from "./content.js";
import { AxError, Conflict, Invalid, NotFound } from "./errors.js";
import { Files } from "./files.js";
import {
  Ax,
  Delta_Kind,
  type FileItemSchema,
  type Ref,
  RefSchema,
  type Resource,
  FollowRequest_Until as Until,
} from "./gen/ax/v1/ax_pb.js";
import { Launch } from "./launch.js";
import { type AsUser, type SandboxFlags, wireSeq } from "./options.js";
import { type Approval, type Delta, type Event, Status } from "./results.js";

export interface ChangeOptions extends Abortable {
  /** The id of the call: 1 to 64 letters, digits, `-` and `_`. A Sandbox answers an id that it knows from its log. */
  id?: string;
}

export interface ForkOptions
  extends Pick<SandboxFlags, "env" | "labels" | "copy" | "confirmCopy" | "budget">,
    Abortable {
  /** The last event that the fork shares. The default is now. */
  at?: number;
  name?: string;
  /** With the key of an earlier call, the call returns the fork that that one made. */
  key?: string;
  agent?: string;
  model?: string;
}

export interface DecideOptions extends Abortable {
  /** The agent is told this. */
  comment?: string;
}

export const FORK_OPTIONS = [
  "at",
  "name",
  "key",
  "agent",
  "model",
  "env",
  "labels",
  "copy",
  "confirmCopy",
  "budget",
  "signal",
];

/** A handle of a run. `await using` deletes the run at the end of the block, unless the handle only found it by name. */
export abstract class Run extends Files implements AsyncDisposable {
  /** @internal Whether this handle created the run. */
  owned = true;

  get name(): string {
    return this.ref.name;
  }

  override toString(): string {
    return `${this.ref.kind}/${this.name}`;
  }

  async status({ signal }: Abortable = {}): Promise<Status> {
    return new Status(await this.connection.call(Ax.method.get, this.ref, signal));
  }

  /** Each event after `after`, once and in order. With `follow` it goes on until the run ends. */
  async *events(options: Abortable & { after?: number; follow?: boolean } = {}): AsyncGenerator<Event> {
    for await (const update of this.#follow(options.follow ? Until.ENDED : Until.NOW, options)) {
      if (!(update instanceof Status)) yield update as Event;
    }
  }

  /**
   * Events and live tokens, until the run or its turn has ended or waits for somebody to act. It begins with the turn
   * that this handle last started, or else with the log.
   */
  async *stream({
    after = this.firstAfter(),
    signal,
  }: Abortable & { after?: number } = {}): AsyncGenerator<Event | Delta> {
    for await (const update of this.#follow(Until.SETTLED, { after, signal, deltas: true })) {
      if (!(update instanceof Status)) yield update;
    }
  }

  /** Returns once the run, or the conversation's turn, has stopped. */
  async cancel({ signal }: Abortable = {}): Promise<Status> {
    return new Status(await this.connection.call(Ax.method.cancel, this.ref, signal));
  }

  /** Lets a run that waits go on. The limits in `budget` replace its own. */
  async resume({ budget, signal }: Abortable & Pick<SandboxFlags, "budget"> = {}): Promise<Status> {
    const credentials = this.connection.server.credentials();
    const request = { run: this.ref, credentials, budgetJson: JSON.stringify(budget) };
    return new Status(await this.connection.call(Ax.method.resume, request, signal));
  }

  /** Removes the run with its log and files, if it exists. */
  async delete({ signal }: Abortable = {}): Promise<void> {
    await this.connection.call(Ax.method.delete, this.ref, signal).catch((error) => {
      if (!(error instanceof NotFound)) throw error;
    });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    if (this.owned) await this.delete();
  }

  /** Grants `approval`, or whatever the run waits for now. */
  approve(approval?: Approval, options: DecideOptions = {}): Promise<Status> {
    return this.#decide(approval, true, options);
  }

  /** Refuses `approval`, or whatever the run waits for now. */
  deny(approval?: Approval, options: DecideOptions = {}): Promise<Status> {
    return this.#decide(approval, false, options);
  }

  /** What `ax export --format atif` writes: this run's trajectory or, for a batch, that of each attempt. */
  async trajectories({ signal }: Abortable = {}): Promise<Record<string, unknown>[]> {
    const args = ["export", "--format=atif", `${this.ref.kind}/${this.ref.name}`];
    const lines = (await this.connection.server.run(args, { signal })).split("\n");
    return lines.filter(Boolean).map((line) => JSON.parse(line));
  }

  /** Keeps the files and the image under a name. They outlive the run, and the option `snapshot` starts any run from them. */
  async save(name: string, options: Abortable & { at?: number; labels?: Record<string, string> } = {}): Promise<void> {
    const request = { run: this.ref, name, at: wireSeq(options.at), labels: options.labels };
    await this.connection.call(Ax.method.nameSnapshot, request, options.signal);
  }

  /** Writes a file, and returns a `seq` that has it. Its folder must exist, and a Task must be running. */
  async write(path: string, content: Data, options: Abortable & AsUser & { mode?: number } = {}): Promise<number> {
    const bytes = toBytes(content);
    const file = {
      mode: options.mode ?? 0o644,
      position: BigInt(bytes.length),
      mtimeNs: BigInt(Date.now()) * 1_000_000n,
    };
    return this.#writeFiles(path, "", () => fileItems(file, bytes), options);
  }

  /** Copies a local file to `path`, or what a local folder holds into the folder `path`. No ignore rules apply. */
  async upload(local: string, path: string, options: ChangeOptions & AsUser = {}): Promise<number> {
    const source = await realpath(local, "buffer").catch((error) => {
      throw new Invalid(`cannot read ${local}: ${error.message}`);
    });
    const name = (await stat(source)).isDirectory() ? "." : basename(local);
    return this.#writeFiles(path, name, () => localItems(source), options);
  }

  /** @internal The event after which `stream` and `settled` begin. */
  firstAfter(): number {
    return 0;
  }

  /** @internal Passes each event to `visit` until the run or its turn is settled, and returns the status then. */
  async settled(visit: (event: Event) => void, signal?: AbortSignal): Promise<Status> {
    for await (const update of this.#follow(Until.SETTLED, { after: this.firstAfter(), signal })) {
      if (update instanceof Status) return update;
      visit(update as Event);
    }
    throw new AxError(`${this}: the server ended the stream early`);
  }

  /** @internal Makes a fork for each name and key in `each`, all from one upload. */
  async forks(options: ForkOptions & { live?: boolean; command?: string[] }, each: ForkOptions[]): Promise<Resource[]> {
    const { connection } = this;
    const { agent, model, env, labels, live, command, signal } = options;
    using launch = new Launch(connection.server, options);
    const copies = await launch.copies();
    const shared = {
      ...{ source: this.ref, seq: wireSeq(options.at), agent, model, env, labels, live, command },
      credentials: await connection.credentials(model, signal),
      budgetJson: JSON.stringify(options.budget),
      copiesJson: copies.length ? JSON.stringify(copies) : "",
    };
    const fork = ({ name, key }: ForkOptions) =>
      connection.call(Ax.method.fork, { ...shared, name, idempotencyKey: key || randomUUID() }, signal);
    const outcomes = await Promise.allSettled(each.map(fork));
    const made = outcomes.flatMap((outcome) => (outcome.status === "fulfilled" ? [outcome.value] : []));
    const failed = outcomes.find((outcome) => outcome.status === "rejected");
    if (!failed) return made;
    // The caller gets no handles, and without a key has no way to find these again.
    if (!options.key) await Promise.allSettled(made.map((fork) => connection.call(Ax.method.delete, refOf(fork))));
    throw failed.reason;
  }

  /** @internal */
  async forkOnce(options: ForkOptions & { command?: string[] }): Promise<Ref> {
    const [fork] = await this.forks(options, [options]);
    return refOf(fork);
  }

  async #writeFiles(
    path: string,
    name: string,
    items: () => AsyncIterable<MessageInitShape<typeof FileItemSchema>>,
    { id = randomUUID(), user, signal }: ChangeOptions & AsUser,
  ): Promise<number> {
    // Only a Sandbox logs a copy as a call. In any other run, a second copy only writes the same files again.
    const call = this.ref.kind === "sandbox" ? { id } : {};
    const target = { run: this.ref, path: Buffer.from(path), name: Buffer.from(name), user, ...call };
    async function* requests() {
      yield { request: { case: "target", value: target } } as const;
      for await (const value of items()) yield { request: { case: "item", value } } as const;
    }
    return Number((await this.connection.call(Ax.method.writeFiles, requests, signal)).seq);
  }

  async #decide(given: Approval | undefined, approved: boolean, { comment, signal }: DecideOptions): Promise<Status> {
    // With an id, a request that is repeated after a break cannot answer the next question.
    const approval = given ?? (await this.status({ signal })).approval;
    if (!approval) throw new Conflict(`${this}: nothing waits for an approval`);
    const [{ id, requestedAt }, credentials] = [approval, this.connection.server.credentials()];
    const request = { run: this.ref, id, requestedAt, approved, comment, credentials };
    return new Status((await this.connection.call(Ax.method.decide, request, signal)).run);
  }

  async *#follow(
    until: Until,
    { after, deltas, signal }: Abortable & { after?: number; deltas?: boolean },
  ): AsyncGenerator<Event | Delta | Status> {
    // After a break, the stream must not go on with a later run of the same name.
    const run = this.ref.uid ? this.ref : refOf(await this.connection.call(Ax.method.get, this.ref, signal));
    const request = { run, after: wireSeq(after), until, deltas };
    for await (const reply of this.connection.stream(Ax.method.follow, () => request, signal)) {
      const update = reply?.update;
      if (update?.case === "event") {
        request.after = update.value.seq;
        yield JSON.parse(update.value.json);
      } else if (update?.case === "delta") {
        const kind = Delta_Kind[update.value.kind]?.toLowerCase() as Delta["kind"];
        yield { type: "delta", kind, text: Buffer.from(update.value.data).toString() };
      } else if (update?.case === "end") {
        yield new Status(update.value);
      }
    }
  }
}

/** @internal A reference to this very run, and not to a later one with the same name. */
export function refOf(resource: Resource | undefined): Ref {
  const { kind, metadata } = JSON.parse(resource?.json ?? "");
  return create(RefSchema, {
    atespace: metadata.atespace,
    kind: kind.toLowerCase(),
    name: metadata.name,
    uid: metadata.uid,
  });
}
