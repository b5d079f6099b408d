// Turns what a program printed into the rows that a terminal would show: colours, carriage returns, and the cursor
// moves with which progress bars are redrawn. A terminal emulator keeps a fixed number of rows and has to be fed from
// the start, so it could not show an arbitrary part of a very long output.

import { h } from './dom.js';
import { revealed } from './format.js';

/** How far the cursor can move up or down, as on a screen of this height. */
const HEIGHT = 100;
const WIDTH = 1000;
/** A few bytes can ask for many empty rows. Past this many rows, the cursor moves down no further than the last. */
const MOST_ROWS = 5000;
const MOST_MARKS = 200;
// biome-ignore-start lint/suspicious/noControlCharactersInRegex: a terminal's commands are control characters.
/** Matches a command with its parameters and its final letter, a string such as a title, or a single control. */
const CONTROL = /\x1b\[([0-?]*)[ -/]*([@-~])|\x1b[\]P_^X][^\x07\x1b]*(?:\x07|\x1b\\)?|\x1b[ -/]*[0-~]|[\r\b\x07\x0e\x0f]/g;
/** Matches a command that the next write may complete. */
const UNFINISHED = /\x1b(?:\[[0-?]{0,64}[ -/]*|[\]P_^X][^\x07\x1b]{0,4096}\x1b?|[ -/]*)$/;
// biome-ignore-end lint/suspicious/noControlCharactersInRegex: see above.
const PLAIN = {};
const SWITCHES = {
  1: { bold: true }, 2: { dim: true }, 3: { italic: true }, 4: { underline: true }, 7: { inverse: true }, 9: { struck: true },
  22: { bold: false, dim: false }, 23: { italic: false }, 24: { underline: false }, 27: { inverse: false }, 29: { struck: false },
  39: { ink: null }, 49: { paper: null },
};

export class Screen {
  /** A row has `runs` of text with a style each, or else it is a `note` of ax's. */
  rows = [];
  /** The row in which each `place` that was written to is shown. */
  shownIn = new Map();
  #style = PLAIN;
  #x = 0;
  #y = 0;
  /** The row at the top of the screen, once the program has cleared it. */
  #home;
  #unfinished = {};

  /**
   * Writes text that has no newline. `place` orders the rows, and `line` is the number that the row shows. Without a
   * place, the text only sets the style for what follows.
   */
  write(part, { stream = 'stdout', place, line } = {}) {
    let text = (this.#unfinished[stream] ?? '') + part;
    this.#unfinished[stream] = text.slice(-4200).match(UNFINISHED)?.[0] ?? '';
    text = text.slice(0, text.length - this.#unfinished[stream].length);
    const origin = place == null ? null : { stream, place, line };
    let at = 0;
    for (const { 0: control, 1: parameters, 2: letter, index } of text.matchAll(CONTROL)) {
      if (origin) this.#put(text.slice(at, index), origin);
      at = index + control.length;
      if (letter === 'm' && !/^[<=>?]/.test(parameters)) this.#style = restyled(this.#style, parameters);
      else if (origin && !parameters?.startsWith('?')) this.#obey(letter ?? control, parameters?.split(';').map(Number) ?? []);
    }
    if (origin) this.#put(text.slice(at), origin);
  }

  /** Ends a line. Without a place, it only forgets an unfinished command. */
  newline({ stream = 'stdout', place, line } = {}) {
    this.#unfinished[stream] = '';
    if (place == null) return;
    this.#row({ place, line });
    [this.#x, this.#y] = [0, this.#y + 1];
  }

  /** Adds a row of ax's own below all others, and returns it. */
  note(fields) {
    this.rows.push({ ...fields, runs: [], length: 0 });
    [this.#x, this.#y, this.#home, this.#style, this.#unfinished] = [0, this.rows.length, null, PLAIN, {}];
    return this.rows.at(-1);
  }

  #row({ place, line }) {
    while (this.rows[this.#y]?.note) this.#y += 1;
    while (this.rows.length <= this.#y) this.rows.push({ place, line, runs: [], length: 0 });
    return this.rows[this.#y];
  }

  #put(text, origin) {
    if (!text) return;
    const row = this.#row(origin);
    overwrite(row, this.#x, { text, style: this.#style });
    this.#x += text.length;
    row.line = origin.line;
    row.isStderr ||= origin.stream === 'stderr';
    this.shownIn.set(origin.place, row);
  }

  #obey(command, [first = 0, second = 0]) {
    const by = Math.min(first || 1, WIDTH);
    const down = (rows) => {
      const { length } = this.rows;
      this.#y = Math.min(length + (length < MOST_ROWS ? HEIGHT : 0), Math.max(0, length - HEIGHT, this.#y + rows));
    };
    if ('\rEF'.includes(command)) this.#x = 0;
    if ('AF'.includes(command)) down(-by);
    else if ('BE'.includes(command)) down(by);
    else if ('\bD'.includes(command)) this.#x = Math.max(0, this.#x - by);
    else if (command === 'C') this.#x = Math.max(this.#x, Math.min(WIDTH, this.#x + by));
    else if (command === 'G') this.#x = by - 1;
    else if (command === 'K') this.#erase(first);
    else if (command === 'J' && first === 0) {
      this.#erase(0);
      this.rows.length = Math.max(Math.min(this.rows.length, this.#y + 1), this.rows.findLastIndex((row) => row.note) + 1);
    } else if (command === 'J' && first === 2) {
      // What was cleared stays above, as in a terminal's scrollback.
      [this.#home, this.#y] = [this.rows.length, this.rows.length];
    } else if ('Hf'.includes(command)) {
      this.#home ??= this.rows.length;
      down(this.#home + by - 1 - this.#y);
      this.#x = Math.min(second || 1, WIDTH) - 1;
    }
  }

  /** Erases the row after the cursor (0), before it (1), or whole (2). */
  #erase(part) {
    const row = this.rows[this.#y];
    if (!row || row.note) return;
    if (part === 1) return overwrite(row, 0, { text: ' '.repeat(this.#x + 1), style: PLAIN });
    const length = part === 0 ? Math.min(row.length, this.#x) : 0;
    Object.assign(row, { runs: slice(row.runs, 0, length), length, isStderr: row.isStderr && length > 0 });
  }
}

function overwrite(row, at, run) {
  const end = at + run.text.length;
  if (at > row.length) row.runs.push({ text: ' '.repeat(at - row.length), style: PLAIN });
  if (at >= row.length) row.runs.push(run);
  else row.runs = [...slice(row.runs, 0, at), run, ...slice(row.runs, end, Infinity)];
  row.length = Math.max(row.length, end);
}

function slice(runs, from, to) {
  let at = 0;
  const cut = (run) => {
    at += run.text.length;
    const start = at - run.text.length;
    return { ...run, text: run.text.slice(Math.max(0, from - start), Math.max(0, to - start)) };
  };
  return runs.map(cut).filter((run) => run.text);
}

/** Applies the parameters of a "select graphic rendition" command. */
function restyled(before, parameters) {
  let style = before;
  const codes = parameters.split(';');
  while (codes.length) {
    const [code, ...own] = codes.shift().split(':').map(Number);
    const side = Math.floor(code / 10) % 2 ? 'ink' : 'paper';
    if (code === 0) style = PLAIN;
    else if ([38, 48, 58].includes(code)) {
      const [kind, ...values] = own.length ? own : codes.splice(0, codes[0] === '2' ? 4 : 2).map(Number);
      if (code !== 58) style = { ...style, [side]: kind === 2 ? `rgb(${values.slice(-3).join(' ')})` : colour(values[0]) };
    } else if (code % 10 < 8 && [3, 4, 9, 10].includes(Math.floor(code / 10))) {
      style = { ...style, [side]: colour((code % 10) + (code >= 90 ? 8 : 0)) };
    } else style = { ...style, ...SWITCHES[code === 4 && own[0] === 0 ? 24 : code] };
  }
  return style;
}

/** Returns one of xterm's 256 colours. */
function colour(index = 0) {
  if (index < 16) return `var(--ansi-${index})`;
  const level = (place) => [0, 95, 135, 175, 215, 255][Math.floor((index - 16) / place) % 6];
  return `rgb(${[36, 6, 1].map((place) => (index < 232 ? level(place) : 8 + 10 * (index - 232))).join(' ')})`;
}

function drawRun({ text, style }) {
  if (style === PLAIN) return revealed(text);
  const [ink, paper] = style.inverse ? [style.paper ?? 'var(--screen)', style.ink ?? 'var(--ink)'] : [style.ink, style.paper];
  const classes = ['bold', 'dim', 'italic', 'underline', 'struck'].filter((name) => style[name]).join(' ');
  const colours = [ink && `color:${ink}`, paper && `background:${paper}`].filter(Boolean).join(';');
  return h('span', { class: classes || null, style: colours || null }, revealed(text));
}

/** Draws a row, and marks each occurrence of `find` in it. */
export function drawRow(row, { find, isChosen } = {}) {
  if (row.note) return h('.line.note', { key: `note ${row.place}`, 'data-place': row.place }, row.note);
  const parts = [];
  let at = 0;
  if (find) {
    const pattern = new RegExp(find.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&'), 'gi');
    for (const { 0: found, index } of row.runs.map((run) => run.text).join('').matchAll(pattern)) {
      parts.push(slice(row.runs, at, index).map(drawRun), h('mark', revealed(found)));
      at = index + found.length;
      if (parts.length >= 2 * MOST_MARKS) break;
    }
  }
  return h('.line', {
    key: row.place,
    class: row.isStderr && 'stderr',
    'data-place': row.place,
    'data-line': row.line,
    'aria-current': isChosen && 'true',
  }, parts, slice(row.runs, at, Infinity).map(drawRun));
}
