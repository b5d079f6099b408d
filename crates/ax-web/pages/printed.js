// All that one command printed. The log says how many lines each piece has, even where the piece is stored outside
// it, so any part can be shown without reading the rest.

import { fromBase64, stream } from './api.js';
import { size } from './format.js';
import { Screen } from './screen.js';

/** Once a line has run on for this many bytes, it goes on in a new row. */
const LONGEST_ROW = 64 << 10;
/** How far before a part its colours are looked for. */
const LEAD_IN_BYTES = 64 << 10;
/** How many stored pieces stay in memory. */
const KEPT_PIECES = 24;

const dataOf = (event) => event.text ?? fromBase64(event.base64);
const gap = (bytes) => `${size(bytes)} of output are missing here. They were deleted to keep the run within its limit.`;

function countNewlines(data) {
  const newline = typeof data === 'string' ? '\n' : 10;
  let count = 0;
  for (let at = data.indexOf(newline); at >= 0; at = data.indexOf(newline, at + 1)) count += 1;
  return count;
}

/**
 * A *place* is a position in the output. It grows by one at each newline, at each note, and where a very long line is
 * broken. A piece covers the places from its `start` to its `end`.
 */
export class Printed {
  pieces = [];
  /** The place at which each stretch of stderr starts. */
  stderrStarts = [];
  bytes = 0;
  newlines = 0;
  /** Grows with each change. */
  version = 0;
  #unbroken = 0;
  #fetched = new Set();

  constructor(log, call) {
    Object.assign(this, { log, call });
  }

  /** The place after the last. */
  get end() {
    return (this.pieces.at(-1)?.end ?? -1) + 1;
  }

  get lines() {
    const { data } = this.pieces.findLast((piece) => piece.bytes) ?? { data: '\n' };
    return this.newlines + (data && ['\n', 10].includes(data.at(-1)) ? 0 : 1);
  }

  /** Adds an `output`, `output_stored` or `output_dropped` event. */
  add(event) {
    const { seq, stream = 'stdout', type } = event;
    if (type === 'output_dropped') return this.#append({ seq, bytes: event.bytes, isGone: true }, true);
    const data = type === 'output_stored' ? undefined : dataOf(event);
    const bytes = event.bytes ?? (typeof data === 'string' ? new TextEncoder().encode(data) : data).length;
    const newlines = event.newlines ?? countNewlines(data);
    this.#unbroken = newlines ? 0 : this.#unbroken + bytes;
    this.#append({ seq, stream, data, bytes, newlines, isStored: data === undefined }, this.#unbroken >= LONGEST_ROW);
  }

  /** Adds a remark between two parts of the output. */
  addNote(seq, note) {
    if (this.pieces.length && !this.pieces.at(-1).note) this.#append({ seq, note }, true);
  }

  /** Marks the stored pieces up to event `through` as deleted. */
  release(through) {
    for (const piece of this.pieces) piece.isGone ||= piece.isStored && piece.seq <= through;
    this.version += 1;
  }

  #append({ bytes = 0, newlines = 0, ...piece }, breaks) {
    const start = Math.max(0, this.end - 1);
    if (piece.stream === 'stderr' && this.pieces.at(-1)?.stream !== 'stderr') this.stderrStarts.push(start);
    this.pieces.push({ ...piece, bytes, newlines, breaks, start, end: start + newlines + Number(breaks), line: this.newlines + 1 });
    [this.bytes, this.newlines, this.version] = [this.bytes + bytes, this.newlines + newlines, this.version + 1];
    if (breaks) this.#unbroken = 0;
  }

  /** Returns the index of the first piece for which `holds` is true. It must be true for all later ones too. */
  #firstWhere(holds) {
    let [low, high] = [0, this.pieces.length - 1];
    while (low < high) {
      const middle = (low + high) >> 1;
      [low, high] = holds(this.pieces[middle]) ? [low, middle] : [middle + 1, high];
    }
    return low;
  }

  /** Returns the place of a line of event `seq`, or without a line the place at which that event starts. */
  placeOf({ seq, line }) {
    const piece = this.pieces[this.#firstWhere((piece) => piece.seq >= seq)];
    return piece.start + Math.min(piece.newlines, Math.max(0, (line ?? 0) - piece.line));
  }

  /** Returns the places `[from, to]` that reach about `reach` rows to each side of `place`, or fewer if those are long. */
  around(place, reach) {
    const middle = this.#firstWhere((piece) => piece.end >= place);
    const edge = (step) => {
      let [rows, bytes] = [reach, reach * 1000];
      for (let index = middle; this.pieces[index]; index += step) {
        const piece = this.pieces[index];
        if (piece.isGone) continue;
        const near = Math.min(piece.end, Math.max(piece.start, place));
        const has = Math.abs((step < 0 ? piece.start : piece.end) - near);
        if (index !== middle) bytes -= piece.bytes;
        if (has >= rows || (bytes < 0 && has > 0)) return near + step * Math.min(has, rows);
        rows -= has;
      }
      return step < 0 ? 0 : this.end;
    };
    return [edge(-1), Math.min(this.end, edge(1) + 1)];
  }

  #between(from, to) {
    const [first, last] = [this.#firstWhere((piece) => piece.end >= from), this.#firstWhere((piece) => piece.end >= to)];
    return [first, this.pieces.slice(first, last + 1)];
  }

  /** Fetches the stored pieces that `render` needs for these places. */
  async fetch(from, to, signal) {
    const [, pieces] = this.#between(from, to);
    for (const piece of this.#fetched) {
      if (this.#fetched.size > KEPT_PIECES && !pieces.includes(piece) && this.#fetched.delete(piece)) piece.data = undefined;
    }
    for await (const [piece, data] of this.#read(pieces.filter((piece) => piece.isStored && !piece.isGone && !piece.data), signal)) {
      Object.assign(piece, { data, isGone: !data });
      this.#fetched.add(piece);
    }
  }

  /** Yields each of these stored pieces with its data, which is undefined if it was deleted. */
  async *#read(pieces, signal) {
    if (pieces.length === 0) return;
    const wanted = new Map(pieces.map((piece) => [piece.seq, piece]));
    for await (const { event } of stream('Follow', { run: this.log.ref, after: pieces[0].seq - 1, through: pieces.at(-1).seq }, signal)) {
      const fetched = wanted.has(event?.seq) && JSON.parse(event.json);
      if (fetched) yield [wanted.get(event.seq), fetched.type === 'output' ? dataOf(fetched) : undefined];
    }
  }

  /** Returns a screen with the places from `from` up to `to`. */
  render(from = 0, to = this.end) {
    const [first, pieces] = this.#between(from, to);
    for (let [index, bytes] = [first - 1, 0]; this.pieces[index]?.data && bytes < LEAD_IN_BYTES; index -= 1) {
      bytes += this.pieces[index].bytes;
      pieces.unshift(this.pieces[index]);
    }
    const [screen, decoders] = [new Screen(), { stdout: new TextDecoder(), stderr: new TextDecoder() }];
    let missing;
    for (const piece of pieces) {
      const { data, stream, start, line } = piece;
      if (piece.isGone) {
        missing = screen.rows.at(-1) === missing && missing ? missing : screen.note({ place: start, bytes: 0 });
        missing.bytes += piece.bytes;
        missing.note = gap(missing.bytes);
      } else if (piece.note) {
        screen.note({ place: start, note: piece.note });
      } else {
        const text = typeof data === 'string' ? decoders[stream].decode() + data : decoders[stream].decode(data, { stream: true });
        for (const [index, part] of text.split('\n', to - start).entries()) {
          const origin = { stream, place: start + index >= from ? start + index : null, line: line + index };
          screen.write(part, origin);
          if (index < piece.newlines || piece.breaks) screen.newline(origin);
        }
      }
    }
    return screen;
  }

  /** Returns the output as it was printed, with a line in place of each gap. */
  async toBlob(signal) {
    const pieces = this.pieces.filter((piece) => piece.bytes);
    const stored = this.#read(pieces.filter((piece) => piece.isStored && !piece.isGone), signal);
    const [parts, wasGone] = [[], new Set(pieces.filter((piece) => piece.isGone))];
    let missing = 0;
    const markGap = () => missing && parts.push(`\n[ax: ${gap(missing)}]\n`);
    for (const piece of pieces) {
      const data = wasGone.has(piece) ? undefined : piece.isStored ? (await stored.next()).value[1] : piece.data;
      if (data !== undefined) {
        markGap();
        // A browser can keep a Blob on disk.
        parts.push(piece.isStored ? new Blob([data]) : data);
      }
      missing = data === undefined ? missing + piece.bytes : 0;
    }
    markGap();
    await stored.return();
    return new Blob(parts);
  }
}
