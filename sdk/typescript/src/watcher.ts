// Changes to the files of a Sandbox, as they happen.

import { type Abortable, Scope } from "./abort.js";
import type { Connection } from "./connection.js";
import type { Ref } from "./gen/ax/v1/ax_pb.js";
import { type FileChanges, FileChanges_Change_Kind as Kind, Sandboxes } from "./gen/ax/v1/sandboxes_pb.js";
import type { AsUser } from "./options.js";

export interface FileChange {
  /** `missed` says that the connection broke, and that any file may have changed meanwhile. */
  kind: "created" | "modified" | "removed" | "missed";
  /** Relative to the watched path, and empty for that itself. */
  path: string;
}

/** Yields changes until it is closed, or until the loop over it is left. It keeps the Sandbox awake. */
export class Watcher implements AsyncIterable<FileChange>, Disposable {
  readonly #scope: Scope;
  readonly #replies: AsyncGenerator<FileChanges | undefined>;
  #closed = false;

  /** @internal */
  constructor(connection: Connection, run: Ref, path: string, { user, signal }: Abortable & AsUser) {
    this.#scope = new Scope(signal);
    this.#replies = connection.stream(
      Sandboxes.method.watchFiles,
      () => ({ run, path: Buffer.from(path), user }),
      this.#scope.signal,
    );
  }

  /** @internal Returns once the server is watching. */
  async ready(): Promise<this> {
    try {
      for (;;) {
        const first = await this.#replies.next();
        if (first.done || first.value) return this;
      }
    } catch (error) {
      this.close();
      throw error;
    }
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<FileChange> {
    let missed = false;
    try {
      for await (const reply of this.#replies) {
        if (reply && missed) yield { kind: "missed", path: "" };
        missed = !reply;
        for (const { kind, path } of reply?.changes ?? []) {
          yield { kind: Kind[kind]?.toLowerCase() as FileChange["kind"], path: Buffer.from(path).toString() };
        }
      }
    } catch (error) {
      if (!this.#closed) throw error;
    } finally {
      this.close();
    }
  }

  close(): void {
    this.#closed = true;
    this.#scope[Symbol.dispose]();
  }

  [Symbol.dispose](): void {
    this.close();
  }
}
