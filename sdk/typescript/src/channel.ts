// One gRPC connection, and single tries of calls on it.

import { closeSync, openSync } from "node:fs";
import { basename, dirname } from "node:path";
import {
  create,
  type DescMessage,
  type DescMethod,
  fromBinary,
  type MessageInitShape,
  type MessageShape,
  toBinary,
} from "@bufbuild/protobuf";
import { Client, type ClientDuplexStream, credentials, Metadata, type ServiceError, status } from "@grpc/grpc-js";
import { abortable, onAbort, Scope } from "./abort.js";
import type { Access } from "./access.js";
import { translated, Unavailable } from "./errors.js";
import { route } from "./proxy.js";

export type Method<I extends DescMessage, O extends DescMessage> = DescMethod & { input: I; output: O };
/** One request or, for a method that takes a stream, all of them. */
export type Requests<I extends DescMessage> = MessageInitShape<I> | AsyncIterable<MessageInitShape<I>>;

/** The server dropped a reader that was too slow, which may ask again. */
export class FellBehind extends Unavailable {}

const LONGEST_SOCKET_PATH = 103;
const OPTIONS = {
  "grpc.max_receive_message_length": -1,
  // `route` chooses the proxy.
  "grpc.enable_http_proxy": 0,
  // A new channel must not inherit the back-off of one that failed.
  "grpc.use_local_subchannel_pool": 1,
  "grpc.enable_retries": 0,
  "grpc.service_config_disable_resolution": 1,
  // Without pings, a quiet stream would wait for ever on a machine that is gone.
  "grpc.keepalive_time_ms": 30_000,
};
/** No protobuf message has these bytes. */
const UNREADABLE = Buffer.from([0xff]);

export class Channel {
  readonly #client: Client;
  #socketFolder: number | undefined;
  #closed = false;

  constructor(target: string, access: Access) {
    if (target.startsWith("https://")) {
      const [first, options] = route(target.slice("https://".length));
      this.#client = new Client(first, access.tls(), { ...OPTIONS, ...options });
    } else {
      this.#client = new Client(this.#plain(target), credentials.createInsecure(), OPTIONS);
    }
  }

  /** Makes a call of any shape, and yields its replies. */
  async *replies<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    requests: Requests<I>,
    token: string,
    signal: AbortSignal,
  ): AsyncGenerator<MessageShape<O>> {
    if (this.#closed) throw new Unavailable("the connection broke");
    const encode = (request: MessageInitShape<I>) => Buffer.from(toBinary(method.input, create(method.input, request)));
    const only = Symbol.asyncIterator in requests ? undefined : encode(requests);
    const metadata = new Metadata();
    if (token) metadata.set("authorization", `Bearer ${token}`);
    const same = (bytes: Buffer) => bytes;
    const call = this.#client.makeBidiStreamRequest(`/${method.parent.typeName}/${method.name}`, same, same, metadata);
    let failure: ServiceError | undefined;
    call.on("error", (error: ServiceError) => {
      failure = error;
    });

    using scope = new Scope(signal);
    if (only) {
      call.end(only);
      onAbort(scope.signal, () => call.cancel());
    } else {
      send(call, requests as AsyncIterable<MessageInitShape<I>>, encode, scope);
    }
    const replies = call.iterator({ destroyOnReturn: false });
    try {
      for (;;) {
        const reply = await abortable(replies.next(), scope.signal);
        if (reply.done) break;
        yield fromBinary(method.output, reply.value);
      }
      if (failure) throw failure;
    } catch (error) {
      scope.signal.throwIfAborted();
      if (!failure || error !== failure) throw error;
      const fellBehind = failure.code === status.ABORTED && method.methodKind === "server_streaming";
      throw fellBehind ? new FellBehind(failure.details) : translated(failure);
    }
  }

  /** Calls that are under way go on. */
  close(): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#client.close();
    if (this.#socketFolder !== undefined) closeSync(this.#socketFolder);
  }

  /** Returns gRPC's name for a target without TLS. A socket whose path is too long is reached through its open folder. */
  #plain(target: string): string {
    if (!target.startsWith("unix:")) return `dns:${target}`;
    const path = target.slice("unix:".length);
    if (Buffer.byteLength(path) <= LONGEST_SOCKET_PATH) return target;
    try {
      this.#socketFolder = openSync(dirname(path), "r");
    } catch (error) {
      throw new Unavailable(`cannot connect to ${path}: ${(error as Error).message}`);
    }
    return `unix:/proc/self/fd/${this.#socketFolder}/${basename(path)}`;
  }
}

/** Writes a stream of requests as fast as the server takes them. If their source fails, that aborts `scope`. */
async function send<T>(
  call: ClientDuplexStream<Buffer, Buffer>,
  requests: AsyncIterable<T>,
  encode: (request: T) => Buffer,
  scope: Scope,
): Promise<void> {
  const source = requests[Symbol.asyncIterator]();
  try {
    for (;;) {
      const next = await abortable(source.next(), scope.signal);
      if (next.done) break;
      await abortable(new Promise((written) => call.write(encode(next.value), written)), scope.signal);
    }
    call.end();
  } catch (error) {
    scope.abort(error);
    // The server can take a cancelled stream for one that has ended, and so a part for the whole. This makes it refuse.
    call.end(UNREADABLE);
    source.return?.().catch(() => {});
  }
}
