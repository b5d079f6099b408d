// Reads what is sent to a run, in pieces that fit a message.

import { createReadStream } from "node:fs";
import { lstat, readdir, readlink } from "node:fs/promises";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Conflict, Invalid } from "./errors.js";
import { FileItem_Kind, type FileItemSchema } from "./gen/ax/v1/ax_pb.js";

export const PIECE_BYTES = 1 << 20;

export type Data = string | Uint8Array;
/** A stream is given as a function that opens it, because a broken connection makes the SDK read it again. */
export type Content = Data | (() => AsyncIterable<Data> | Iterable<Data>);

type Item = MessageInitShape<typeof FileItemSchema>;

export function toBytes(data: Data): Uint8Array {
  if (typeof data === "string") return Buffer.from(data);
  if (data instanceof Uint8Array) return data;
  throw new Invalid("give a string or bytes; give a stream as a function that opens it");
}

export async function* pieces(content: Content): AsyncGenerator<Uint8Array> {
  for await (const chunk of typeof content === "function" ? content() : [content]) {
    const bytes = toBytes(chunk);
    for (let start = 0; start < bytes.length; start += PIECE_BYTES) yield bytes.subarray(start, start + PIECE_BYTES);
  }
}

/** The items of one file, whose first has all but the `kind`. */
export async function* fileItems(file: Omit<Item, "$typeName">, content: Content): AsyncGenerator<Item> {
  yield { ...file, kind: FileItem_Kind.FILE };
  let position = 0n;
  for await (const data of pieces(content)) {
    yield { kind: FileItem_Kind.DATA, position, data };
    position += BigInt(data.length);
  }
  if (position !== file.position)
    throw new Conflict(`${file.path?.length ? file.path : "the file"} changed while it was read`);
}

/** The items of a local file, link or folder. Sockets, pipes and devices in a folder are left out. */
export async function* localItems(local: Buffer, path: Buffer = Buffer.alloc(0)): AsyncGenerator<Item> {
  const found = await lstat(local, { bigint: true });
  const item = { path, mode: Number(found.mode) & 0o7777, mtimeNs: found.mtimeNs };
  if (found.isDirectory()) {
    yield { ...item, kind: FileItem_Kind.FOLDER };
    for (const name of await readdir(local, "buffer")) yield* localItems(joined(local, name), joined(path, name));
  } else if (found.isSymbolicLink()) {
    yield { ...item, kind: FileItem_Kind.LINK, data: await readlink(local, "buffer") };
  } else if (found.isFile()) {
    yield* fileItems({ ...item, position: found.size }, () => createReadStream(local, { highWaterMark: PIECE_BYTES }));
  } else if (!path.length) {
    throw new Invalid(`${local} is not a file, folder or link`);
  }
}

function joined(folder: Buffer, name: Buffer): Buffer {
  return folder.length ? Buffer.concat([folder, Buffer.from("/"), name]) : name;
}
