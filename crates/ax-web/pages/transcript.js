// Renders rows as running text, for reading.

import { rowBlocks } from './content.js';
import { h, icon, Tail, update } from './dom.js';
import { count, duration, oneLine, plural } from './format.js';
import { here, runLink } from './route.js';

export const PAGE = 100;

const isTold = (row) => row.kind !== 'note' && row.events[0].type !== 'frozen';
const rewoundTo = (row) => row.events.find((event) => event.type === 'rewound')?.to;

/** Returns the rows whose changes a later rewind has taken back. A rewind may itself be taken back. */
export function undoneAmong(rows) {
  const undone = new Set();
  let horizon = Infinity;
  for (const row of rows.toReversed()) {
    if (row.at > horizon) undone.add(row);
    else horizon = rewoundTo(row) ?? horizon;
  }
  return undone;
}

function entry(log, row, isUndone) {
  const facts = [log.ref.kind === 'sandbox' && `event ${row.at}`, isUndone && 'undone', row.tokens && `${count(row.tokens)} tokens`, row.exitCode && `exit ${row.exitCode}`, row.timed && row.end && duration(log.rows.took(row))];
  return h('article.entry', { key: row.seq, class: `${row.kind} is-${row.state}` },
    h('a', { href: runLink(log.ref, { step: row.seq }) }, icon(row.kind), h('strong', oneLine(row.label)), h('span.muted', facts.filter(Boolean).join(' · '))),
    row.kind === 'output' ? h('pre.output.screen', oneLine(row.text)) : rowBlocks(row, log, true));
}

/** Renders the first `limit` rows, and a link to more. */
export function transcript(log, rows, limit) {
  const [told, undone] = [rows.filter(isTold), undoneAmong(rows)];
  const more = h('a.button.small', { key: 'more', href: here({ rows: limit + 5 * PAGE }) }, `Show more of ${plural(told.length - limit, 'row')}`);
  return [told.slice(0, limit).map((row) => entry(log, row, undone.has(row))), told.length > limit && more];
}

/** A run's latest rows. It follows the end until the reader scrolls or clicks, and from then on drops no row. */
export class LiveTranscript {
  #entries = h('.reading');
  element = h('.other', { tabindex: 0 }, this.#entries);
  #tail = new Tail(this.element);
  /** The index of the first row that is shown. */
  #first = 0;

  /** The options say how many rows are shown at first, which ones, and how. */
  constructor(log, { page = PAGE, isShown = isTold, draw = entry } = {}) {
    Object.assign(this, { log, page, isShown, drawRow: draw });
    for (const type of ['pointerdown', 'keydown']) {
      this.#entries.addEventListener(type, () => {
        this.#tail.following = false;
      });
    }
  }

  draw() {
    const told = this.log.rows.list.filter(this.isShown);
    this.#tail.check();
    if (this.#tail.following) this.#first = Math.max(0, told.length - this.page);
    const onclick = () => {
      [this.#first, this.#tail.following] = [Math.max(0, this.#first - 5 * this.page), false];
      this.draw();
    };
    update(this.#entries,
      this.#first > 0 && h('button.small', { key: 'more', onclick }, `Show more of ${plural(this.#first, 'earlier row')}`),
      told.slice(this.#first).map((row) => this.drawRow(this.log, row)));
    this.#tail.keep();
  }
}
