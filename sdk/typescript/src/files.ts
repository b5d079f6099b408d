// Reads the files of any kind of run, now or at a past event.

import { createHash } from "node:crypto";
import { mkdir } from "node:fs/promises";
import { basename, dirname, resolve } from "node:path";
import type { Abortable } from "./abort.js";
import type { Connection } from "./connection.js";
import { AxError, Conflict, Invalid, NotFound, Unavailable } from "./errors.js";
import { Ax, type Ref } from "./gen/ax/v1/ax_pb.js";
import { FileInfo_Kind, Sandboxes } from "./gen/ax/v1/sandboxes_pb.js";
import { type AsUser, checkOptions, wireSeq } from "./options.js";

const IGNORE_FILES = [".gitignore", ".axignore", "exclude"];
const DOWNLOAD_TRIES = 3;

export interface ReadOptions extends Abortable, AsUser {
  /** Reads the files as they were after this event. */
  at?: number;
}

export interface FileInfo {
  name: string;
  kind: "file" | "folder" | "link" | "other";
  size: number;
  /** The permission bits. */
  mode: number;
  uid: number;
  gid: number;
  modified: Date;
  /** Where a link leads. */
  target?: string;
}

/** A path is absolute, or starts with `~` for the home folder, or is relative to where commands start. */
export abstract class Files {
  /** @internal */
  readonly connection: Connection;
  /** @internal */
  readonly ref: Ref;

  /** @internal */
  constructor(connection: Connection, ref: Ref) {
    this.connection = connection;
    this.ref = ref;
  }

  async read(path: string, options: ReadOptions = {}): Promise<Buffer> {
    let pieces: Uint8Array[] = [];
    for await (const piece of await this.#pieces(path, options)) {
      if (piece) pieces.push(piece.data);
      else pieces = [];
    }
    return Buffer.concat(pieces);
  }

  async readText(path: string, options: ReadOptions = {}): Promise<string> {
    return (await this.read(path, options)).toString();
  }

  /** Yields a file in pieces. It goes on after a broken connection, unless what it has yielded has changed by then. */
  async *readStream(path: string, options: ReadOptions = {}): AsyncGenerator<Buffer> {
    const yielded = { length: 0, hash: createHash("sha1") };
    let again = { left: 0, hash: createHash("sha1") };
    const changed = () => new Conflict(`${path} changed while the connection was broken; read it again`);
    for await (const piece of await this.#pieces(path, options)) {
      if (!piece) {
        again = { left: yielded.length, hash: createHash("sha1") };
        continue;
      }
      const repeated = piece.data.subarray(0, again.left);
      again.hash.update(repeated);
      again.left -= repeated.length;
      if (repeated.length && !again.left && !again.hash.copy().digest().equals(yielded.hash.copy().digest()))
        throw changed();
      const fresh = Buffer.from(piece.data.subarray(repeated.length));
      yielded.hash.update(fresh);
      yielded.length += fresh.length;
      if (fresh.length) yield fresh;
    }
    if (again.left) throw changed();
  }

  /** Describes a path, without following a link at its end. */
  async stat(path: string, options: ReadOptions = {}): Promise<FileInfo> {
    const [info] = await this.#stat(path, false, options);
    if (!info) throw new NotFound(`${path} does not exist`);
    return info;
  }

  /** The entries of a folder, sorted by name. */
  list(path = ".", options: ReadOptions = {}): Promise<FileInfo[]> {
    return this.#stat(path, true, options);
  }

  /** Copies a file to the local path `to`, or what a folder holds into the local folder `to`, as `ax cp` does. */
  async download(path: string, to: string, options: ReadOptions = {}): Promise<void> {
    const { at, signal } = options;
    for (let tries = 1; ; tries++) {
      // This also waits for a server that is restarting, which the binary does not do in the middle of a copy.
      const isFolder = (await this.stat(path, options)).kind === "folder";
      await mkdir(isFolder ? to : dirname(to), { recursive: true });
      const source = `${this.ref.kind}/${this.ref.name}:${path}${isFolder ? "/." : ""}`;
      try {
        await this.connection.server.run(["cp", source, resolve(to), ...(at ? [`--at=${at}`] : [])], { signal });
        return;
      } catch (error) {
        if (tries === DOWNLOAD_TRIES || !(error instanceof AxError)) throw error;
      }
    }
  }

  /** What the run changed in its workspace, or the way from its files to those of `to`, for `git apply`. */
  async diff({ to, signal }: Abortable & { to?: Files } = {}): Promise<Buffer> {
    const request = to ? { run: to.ref, from: this.ref } : { run: this.ref };
    let patch: Uint8Array[] = [];
    const paths: string[] = [];
    for await (const piece of this.connection.stream(Ax.method.diff, () => request, signal)) {
      if (piece?.change) paths.push(Buffer.from(piece.change.path).toString());
      if (piece?.tooLarge) throw new Invalid(`${paths.at(-1)} is over 64 MiB, too large for a patch; read it`);
      if (piece) patch.push(piece.patch);
      else patch = [];
    }
    await this.#guardIgnoreRules(paths);
    return Buffer.concat(patch);
  }

  #place(path: string, options: ReadOptions) {
    checkOptions(options, ["at", "user", "signal"]);
    return { run: this.ref, path: Buffer.from(path), at: wireSeq(options.at), user: options.user };
  }

  async #pieces(path: string, options: ReadOptions) {
    const request = this.#place(path, options);
    await this.#guardIgnoreRules([path]);
    return this.connection.stream(Sandboxes.method.readFile, () => request, options.signal);
  }

  async #stat(path: string, list: boolean, options: ReadOptions): Promise<FileInfo[]> {
    const request = { ...this.#place(path, options), list };
    const { files } = await this.connection.call(Sandboxes.method.stat, request, options.signal);
    return files.map((file) => ({
      name: Buffer.from(file.name).toString(),
      kind: (FileInfo_Kind[file.kind] ?? "other").toLowerCase() as FileInfo["kind"],
      size: Number(file.size),
      mode: file.mode,
      uid: file.uid,
      gid: file.gid,
      modified: new Date(Number(file.mtimeNs / 1_000_000n)),
      ...(file.kind === FileInfo_Kind.LINK && { target: Buffer.from(file.target).toString() }),
    }));
  }

  /** An agent's ignore file that the program puts into a folder must not widen what that folder sends. */
  async #guardIgnoreRules(paths: string[]): Promise<void> {
    if (!paths.some((path) => IGNORE_FILES.includes(basename(path).toLowerCase()))) return;
    await this.connection.server.run(["guard-rules"]).catch((error) => {
      // Without the binary, no folder was sent from here.
      if (!(error instanceof Unavailable)) throw error;
    });
  }
}
