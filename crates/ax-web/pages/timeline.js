// Draws a run's rows with their time bars, and each sub-agent's rows below its call. Only the visible rows are in the
// DOM.

import { h, icon, Tail, update } from './dom.js';
import { amount, count, duration, oneLine, plural } from './format.js';
import { Log } from './log.js';
import { problem } from './parts.js';
import { adjust } from './route.js';
import { Search } from './search.js';

/** How many sub-agents are expanded without a click. */
const OPEN_BY_DEFAULT = 12;

export class Timeline {
  items = [];
  #children = new Map();
  #opened = new Map();
  /** For each log, the search of its output for the filter's text. */
  #searches = new Map();
  #tail;
  #rowHeight;
  #revealed;

  constructor(log, signal, changed) {
    Object.assign(this, { log, signal, changed });
    this.sheet = h('.sheet');
    const attributes = { role: 'tree', 'aria-label': 'Rows', tabindex: 0, onkeydown: (event) => this.#press(event) };
    this.element = h('.rows', attributes, this.sheet);
    this.#tail = new Tail(this.element, changed);
  }

  /**
   * Draws the timeline. `chosen` is the selected row's id: its seq, after the seqs of the rows that it is nested in, as
   * in `7.3`.
   */
  draw(chosen, filter = '') {
    this.items = [];
    this.#collect(this.log, '', 0, null, chosen);
    this.#tail.check();
    const searches = this.#filter(filter.trim());
    this.selected = chosen ? this.#find(chosen) : this.#byDefault(filter);
    this.#rowHeight = Number.parseFloat(getComputedStyle(this.element).getPropertyValue('--row'));
    this.element.parentElement.style.setProperty('--digits', String(this.log.events.length).length);
    this.sheet.style.height = `${this.items.length * this.#rowHeight}px`;
    this.#scroll(chosen);

    const first = Math.max(0, Math.floor(this.element.scrollTop / this.#rowHeight) - 10);
    const inSight = this.items.slice(first, first + Math.ceil(this.element.clientHeight / this.#rowHeight) + 20);
    update(this.sheet, inSight.map((item, index) => this.#drawItem(item, first + index)), searches.length > 0 && this.#drawSearching(searches));
    this.element.setAttribute('aria-activedescendant', `row-${this.selected?.id}`);
  }

  /** Keeps the items that have `text`, in themselves or in their output. Returns the searches that this takes. */
  #filter(text) {
    for (const [log, search] of this.#searches) {
      if (search.request.text !== text && this.#searches.delete(log)) search.stop();
    }
    if (!text) return [];
    const found = new Map();
    for (const log of new Set(this.items.map((item) => item.log))) {
      if (!this.#searches.has(log)) this.#searches.set(log, new Search(log, { text, firstInEvent: true }, this.changed));
      this.#searches.get(log).refresh();
      found.set(log, new Map(this.#searches.get(log).matches.map((match) => [match.seq, match])));
    }
    this.items = this.items.filter((item) => {
      const { kind, label, text: words, call, events } = item.row;
      item.match = events.map((event) => found.get(item.log).get(event.seq)).find(Boolean);
      return item.match || `${kind} ${label} ${words} ${JSON.stringify(call?.arguments) ?? ''}`.toLowerCase().includes(text.toLowerCase());
    });
    return [...this.#searches.values()];
  }

  #drawSearching(searches) {
    const [failed, isDone] = [searches.find((search) => search.error), searches.every((search) => search.isDone)];
    const words = !isDone ? 'Searching the output…' : searches.some((search) => search.isCut) ? 'More rows match. Make the filter longer.' : !this.items.length && 'No row matches.';
    return h('.searching.muted', { key: 'searching', role: 'status' }, failed ? problem(failed.error) : words);
  }

  /** Returns the row to show while the reader has chosen none: the latest, unless the reader has scrolled away. */
  #byDefault(filter) {
    const held = !this.#tail.following && this.items.find((item) => item.id === this.selected?.id);
    const isTelling = ({ depth, row }) => depth === 0 && !['note', 'done', 'output', 'file'].includes(row.kind);
    return held || (filter ? this.items[0] : this.items.findLast(isTelling) ?? this.items.at(-1));
  }

  /** Returns the row with this id, or else the row that holds the event with this seq. */
  #find(id) {
    const [, prefix, seq] = id.match(/^(.*?)(\d*)$/s);
    const holds = (item) => item.prefix === prefix && item.row.events.some((event) => event.seq === Number(seq));
    return this.items.find((item) => item.id === id) ?? this.items.find(holds);
  }

  #collect(log, prefix, depth, section, chosen) {
    for (const row of log.rows.list) {
      if (depth && ['Created', 'Turn'].includes(row.label)) continue;
      const item = { id: prefix + row.seq, prefix, row, log, depth, section: section ?? row.section };
      this.items.push(item);
      if (!row.child) continue;
      if (!this.#opened.has(item.id)) {
        this.#opened.set(item.id, this.#opened.size < OPEN_BY_DEFAULT || Boolean(chosen?.startsWith(`${item.id}.`)));
      }
      item.open = this.#opened.get(item.id);
      if (!item.open) continue;
      if (!this.#children.has(item.id)) this.#children.set(item.id, new Log(row.child, this.signal, this.changed));
      item.childLog = this.#children.get(item.id);
      this.#collect(item.childLog, `${item.id}.`, depth + 1, item.section, chosen);
    }
  }

  #scroll(chosen) {
    const view = this.element;
    if (chosen && this.selected && this.#revealed !== chosen) {
      const top = this.items.indexOf(this.selected) * this.#rowHeight;
      const far = Math.abs(top - view.scrollTop) > 2 * view.clientHeight;
      view.scrollTop = far ? top - view.clientHeight / 2 : Math.min(top, Math.max(view.scrollTop, top + this.#rowHeight - view.clientHeight));
      this.#revealed = chosen;
    } else if (!chosen) {
      this.#tail.keep();
    }
  }

  #drawItem(item, index) {
    const { id, row, depth, section, open, match } = item;
    // A child Task's time is in its own log.
    const child = !row.timed && item.childLog?.run?.status;
    const end = child ? Date.parse(child.finishedAt) || Date.now() : row.end ?? Date.now();
    const took = child ? item.childLog.rows.clock.now('busy') : item.log.rows.took(row);
    const remark = row.isInherited ? 'inherited' : row.wasNotRun ? 'not run' : { cut: 'cut off', stopped: 'stopped' }[row.state];
    const isLatest = section === this.log.rows.list.at(-1).section && !this.log.ended;
    const length = Math.max(1, (isLatest ? Date.now() : section.end) - section.start);
    const [left, right] = [row.start, end].map((time) => Math.min(100, Math.max(0, (100 * (time - section.start)) / length)));
    const timed = row.timed || child;
    const toggle = (event) => {
      event.stopPropagation();
      this.#setOpen(item, !open);
    };
    return h('.row', {
      key: id,
      id: `row-${id}`,
      class: `${row.kind} is-${row.state}`,
      style: `top:${index * this.#rowHeight}px;--depth:${depth}`,
      role: 'treeitem',
      'aria-level': depth + 1,
      'aria-selected': String(item === this.selected),
      'aria-expanded': row.child && String(open),
      onclick: () => adjust({ step: id }),
    },
    h('span.seq', { title: `Its files are those of --at ${row.at}` }, row.at > row.seq && h('span', `${row.seq}–`), row.at),
    h('span.what',
      row.child ? h('span.toggle', { onclick: toggle }, icon(open ? 'open' : 'closed')) : icon(row.kind),
      h('strong', oneLine(row.label)),
      remark && h('span.chip', remark),
      row.exitCode > 0 && h('span.chip', `exit ${row.exitCode}`),
      match && h('span.chip', `line ${count(match.line)}`),
      h('span.text', oneLine(match?.excerpt ?? item.childLog?.error?.message ?? row.text))),
    h('span.number.tokens.muted', { title: row.tokens > 0 && plural(row.tokens, 'token') }, row.tokens > 0 && amount(row.tokens)),
    h('span.track', h('i', { class: !timed && 'instant', style: `left:${left}%;width:${right - left}%` })),
    h('span.number', timed && duration(took)));
  }

  #setOpen(item, open) {
    if (item?.row.child) this.#opened.set(item.id, open);
    this.changed();
  }

  move(by) {
    const index = Math.min(this.items.length - 1, Math.max(0, this.items.indexOf(this.selected) + by));
    this.element.focus();
    this.selected = this.items[index];
    if (this.selected) adjust({ step: this.selected.id });
  }

  #press(event) {
    const by = { ArrowDown: 1, ArrowUp: -1, PageDown: 20, PageUp: -20, Home: -Infinity, End: Infinity }[event.key];
    if (by) this.move(by);
    else if (['ArrowLeft', 'ArrowRight'].includes(event.key) && !event.altKey) this.#setOpen(this.selected, event.key === 'ArrowRight');
    else return;
    event.preventDefault();
  }
}
