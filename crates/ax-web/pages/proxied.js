// Reads the model calls of an unmodified agent, which the log holds as they were on the wire.

import { decode, fromBase64 } from './api.js';

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

export function pretty(text) {
  const json = parsed(text);
  return json && typeof json === 'object' ? JSON.stringify(json, null, 2) : text;
}

export const replyBody = (reply) => (!reply || reply.zstd ? '' : reply.text ?? decode(reply.base64));

/** Returns the text of a model's reply, whole or streamed, in any provider's format. */
export function replyText(reply) {
  const body = replyBody(reply);
  const chunks = /^\s*[[{]/.test(body) ? [body] : body.split('\n').map((line) => line.replace(/^data:/, ''));
  const list = (items) => (Array.isArray(items) ? items : []);
  const texts = (chunk) => [
    chunk.delta?.text,
    chunk.type === 'response.output_text.delta' && chunk.delta,
    list(chunk.choices).map((choice) => (choice?.delta ?? choice?.message)?.content),
    [chunk.content, chunk.candidates?.[0]?.content?.parts, list(chunk.output).flatMap((item) => item?.content)]
      .flatMap(list).map((part) => part?.text),
  ];
  return chunks.flatMap(parsed).filter(Boolean).map(texts).flat(3).filter((text) => typeof text === 'string').join('');
}

/** Rebuilds a request's body. The log stores it as new bytes and as ranges of earlier requests. */
export function requestBody(events, request) {
  const bytesOf = (piece) => (piece.bytes ??= piece.text == null ? fromBase64(piece.base64) : new TextEncoder().encode(piece.text));
  const [decoder, wanted] = [new TextDecoder(), [[request.seq, 0, Infinity]]];
  let body = '';
  while (wanted.length && body.length < 16 << 20) {
    const next = wanted.pop();
    if (next instanceof Uint8Array) {
      body += decoder.decode(next, { stream: true });
      continue;
    }
    const [seq, from, to] = next;
    const found = [];
    let at = 0;
    for (const stored of events[seq - 1]?.body ?? []) {
      const piece = pieces.get(stored) ?? pieces.set(stored, { ...stored }).get(stored);
      const length = piece.length ?? bytesOf(piece).length;
      const [start, end] = [Math.max(from - at, 0), Math.min(to - at, length)];
      at += length;
      if (start >= end || piece.request >= seq) continue;
      found.push(piece.request ? [piece.request, piece.start + start, piece.start + end] : bytesOf(piece).subarray(start, end));
    }
    wanted.push(...found.reverse());
  }
  return body;
}

/** Copies of the log's pieces, which cache their decoded bytes. */
const pieces = new WeakMap();
