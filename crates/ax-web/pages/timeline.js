// Draws a run's rows with their time bars, and each sub-agent's rows below its call. Only the visible rows are in the
// DOM.

import { h, icon, update } from './dom.js';
import { amount, duration, oneLine } from './format.js';
import { Log } from './log.js';
import { adjust } from './route.js';

const ROW_HEIGHT = 28;
/** How many sub-agents are expanded without a click. */
const OPEN_BY_DEFAULT = 12;

export class Timeline {
  items = [];
  #children = new Map();
  #opened = new Map();
  #pinned = true;
  #revealed;

  constructor(log, signal, changed) {
    Object.assign(this, { log, signal, changed });
    this.sheet = h('.sheet');
    const onscroll = () => {
      const { scrollTop, clientHeight, scrollHeight } = this.element;
      this.#pinned = scrollTop + clientHeight >= scrollHeight - ROW_HEIGHT;
      changed();
    };
    const attributes = { role: 'tree', 'aria-label': 'Rows', tabindex: 0, onscroll, onkeydown: (event) => this.#press(event) };
    this.element = h('.rows', attributes, this.sheet);
  }

  /**
   * Draws the timeline. `chosen` is the selected row's id: its seq, after the seqs of the rows that it is nested in, as
   * in `7.3`.
   */
  draw(chosen, filter = '') {
    this.items = [];
    this.#collect(this.log, '', 0, null, chosen);
    if (filter) this.items = this.items.filter(({ row }) => `${row.kind} ${row.label} ${row.text}`.toLowerCase().includes(filter.toLowerCase()));
    this.selected = chosen ? this.#find(chosen) : this.items.findLast((item) => item.depth === 0 && !['note', 'done'].includes(item.row.kind)) ?? this.items.at(-1);
    this.sheet.style.height = `${this.items.length * ROW_HEIGHT}px`;
    this.#scroll(chosen);

    const first = Math.max(0, Math.floor(this.element.scrollTop / ROW_HEIGHT) - 10);
    const inSight = this.items.slice(first, first + Math.ceil(this.element.clientHeight / ROW_HEIGHT) + 20);
    update(this.sheet, inSight.map((item, index) => this.#drawItem(item, first + index)));
    this.element.setAttribute('aria-activedescendant', `row-${this.selected?.id}`);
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
      const top = this.items.indexOf(this.selected) * ROW_HEIGHT;
      const far = Math.abs(top - view.scrollTop) > 2 * view.clientHeight;
      view.scrollTop = far ? top - view.clientHeight / 2 : Math.min(top, Math.max(view.scrollTop, top + ROW_HEIGHT - view.clientHeight));
      this.#revealed = chosen;
    } else if (!chosen && this.#pinned) {
      view.scrollTop = view.scrollHeight;
    }
  }

  #drawItem(item, index) {
    const { id, row, depth, section, open } = item;
    // A child Task's time is in its own log.
    const child = !row.timed && item.childLog?.run?.status;
    const end = child ? Date.parse(child.finishedAt) || Date.now() : row.end ?? Date.now();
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
      style: `top:${index * ROW_HEIGHT}px;--depth:${depth}`,
      role: 'treeitem',
      'aria-level': depth + 1,
      'aria-selected': String(item === this.selected),
      'aria-expanded': row.child && String(open),
      onclick: () => adjust({ step: id }),
    },
    h('span.seq', row.seq),
    h('span.what',
      row.child ? h('span.toggle', { onclick: toggle }, icon(open ? 'open' : 'closed')) : icon(row.kind),
      h('strong', oneLine(row.label)),
      row.state === 'cut' && h('span.chip', 'cut off'),
      row.exitCode > 0 && h('span.chip', `exit ${row.exitCode}`),
      h('span.text', oneLine(item.childLog?.error?.message ?? row.text))),
    h('span.number.muted', row.tokens > 0 && amount(row.tokens)),
    h('span.track', h('i', { class: !timed && 'instant', style: `left:${left}%;width:${right - left}%` })),
    h('span.number', timed && duration(end - row.start)));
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
