// Calls of `ax.v1` that outlast a broken connection.

import { setMaxListeners } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import type { DescMessage, MessageInitShape, MessageShape } from "@bufbuild/protobuf";
import { abortable, Scope } from "./abort.js";
import { Channel, FellBehind, type Method, type Requests } from "./channel.js";
import { AxError, NotFound, Unavailable } from "./errors.js";
import { Ax } from "./gen/ax/v1/ax_pb.js";
import type { Server } from "./server.js";

const STOPPING = "the server is stopping";
const MOVED = "another server holds the run";
const NEVER_CONNECTED = "No connection established";
const LONGEST_OUTAGE_MS = 60_000;
const FIRST_PAUSE_MS = 20;
const LONGEST_PAUSE_MS = 2_000;
/** A connection that lasted this long ended the outage before it. */
const STEADY_MS = 5_000;

export class Connection {
  readonly server: Server;
  #channel: Promise<Channel> | undefined;
  #reached = false;
  readonly #closed = new AbortController();

  constructor(server: Server) {
    this.server = server;
    setMaxListeners(0, this.#closed.signal);
  }

  /** Makes a request that is safe to repeat. A stream of requests is given as a function, which is called for each try. */
  async call<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    request: MessageInitShape<I> | (() => AsyncIterable<MessageInitShape<I>>),
    signal?: AbortSignal,
  ): Promise<MessageShape<O>> {
    let last: MessageShape<O> | undefined;
    for await (const reply of this.stream(method, typeof request === "function" ? request : () => request, signal)) {
      last = reply;
    }
    if (!last) throw new AxError(`the server sent no answer to ${method.name}`);
    return last;
  }

  /** Yields replies. After a break it yields undefined, and starts again with a new `request()`. */
  async *stream<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    request: () => Requests<I>,
    callerSignal?: AbortSignal,
  ): AsyncGenerator<MessageShape<O> | undefined> {
    using scope = new Scope(callerSignal, this.#closed.signal);
    const { signal } = scope;
    let outage: { since: number; pause: number } | undefined;
    for (;;) {
      signal.throwIfAborted();
      const token = await abortable(this.server.access.token(), signal);
      const [began, opening] = [performance.now(), this.#open()];
      try {
        const channel = await abortable(opening, signal);
        for await (const reply of channel.replies(method, request(), token, signal)) {
          this.#reached = true;
          yield reply;
        }
        return;
      } catch (error) {
        signal.throwIfAborted();
        if (!(error instanceof Unavailable)) throw error;
        if (!(error instanceof FellBehind)) this.#giveUp(opening);
        this.#throwIfFinal(error);
        const now = performance.now();
        const wasSteady = now - began > STEADY_MS && !error.message.startsWith(NEVER_CONNECTED);
        if (!outage || wasSteady) outage = { since: now, pause: FIRST_PAUSE_MS };
        if (now - outage.since > LONGEST_OUTAGE_MS) {
          throw new Unavailable(`gave up on the server after a minute: ${error.message}`);
        }
        await abortable(sleep(outage.pause, undefined, { signal }), signal);
        outage.pause = Math.min(outage.pause * 2, LONGEST_PAUSE_MS);
      }
      yield undefined;
    }
  }

  /** The server's credentials, with the variable that `model` names if it is a Model. */
  async credentials(model?: string, signal?: AbortSignal): Promise<ReturnType<Server["credentials"]>> {
    const { server } = this;
    if (model && !model.includes("/") && !server.address) {
      try {
        const found = await this.call(Ax.method.get, { atespace: server.atespace, kind: "model", name: model }, signal);
        server.lent.add(JSON.parse(found.json).spec.secretKey?.key ?? "");
      } catch (error) {
        if (!(error instanceof NotFound)) throw error;
      }
    }
    return server.credentials();
  }

  close(): void {
    this.#closed.abort(new AxError("the client is closed"));
    this.#giveUp(this.#channel);
  }

  #open(): Promise<Channel> {
    if (!this.#channel) {
      const opening = this.server.target().then((target) => {
        // The local server has answered the binary, so a failure from here on is a crash.
        this.#reached ||= !this.server.address;
        return new Channel(target, this.server.access);
      });
      opening.catch(() => this.#giveUp(opening));
      this.#channel = opening;
    }
    return this.#channel;
  }

  /** Calls that fail together reconnect once. */
  #giveUp(opening: Promise<Channel> | undefined): void {
    if (this.#channel !== opening) return;
    this.#channel = undefined;
    opening?.then((channel) => channel.close()).catch(() => {});
  }

  #throwIfFinal(error: Unavailable): void {
    const { address } = this.server;
    if (!address && error.message.startsWith(STOPPING)) {
      throw new Unavailable(`${STOPPING}; unfinished runs go on when the next call starts it`);
    }
    this.#reached ||= error.message.startsWith(MOVED);
    // A server that was never reached is more likely misspelt than restarting.
    if (this.#reached) return;
    throw address
      ? new Unavailable(`cannot connect to ${address}; is \`ax serve\` running there? ${error.message}`)
      : error;
  }
}
