// Draws a run's rows with their time bars, and each sub-agent's rows below its call. Only the visible rows are in the
// DOM.

import { h, icon, update } from './dom.js';
import { amount, duration, oneLine } from './format.js';
import { Log } from './log.js';
import { adjust } from './route.js';

const ROW = 28;
/** How many sub-agents open by themselves. */
const OPENED = 12;

export class Timeline {
  rows = [];
  #children = new Map();
  #opened = new Map();
  #pinned = true;
  #revealed;

  constructor(log, signal, changed) {
    Object.assign(this, { log, signal, changed });
    this.sheet = h('.sheet');
    const onscroll = () => {
      const { scrollTop, clientHeight, scrollHeight } = this.element;
      this.#pinned = scrollTop + clientHeight >= scrollHeight - ROW;
      changed();
    };
    const attributes = { role: 'tree', 'aria-label': 'Steps', tabindex: 0, onscroll, onkeydown: (event) => this.#press(event) };
    this.element = h('.rows', attributes, this.sheet);
  }

  /**
   * Draws the timeline. `chosen` is the selected row's id: its seq, after the seqs of the rows that it is nested in, as
   * in `7.3`.
   */
  draw(chosen, filter = '') {
    this.rows = [];
    this.#collect(this.log, '', 0, null, chosen);
    if (filter) this.rows = this.rows.filter(({ step }) => `${step.kind} ${step.label} ${step.text}`.toLowerCase().includes(filter.toLowerCase()));
    this.selected = chosen ? this.#find(chosen) : this.rows.findLast((row) => row.depth === 0 && !['note', 'done'].includes(row.step.kind)) ?? this.rows.at(-1);
    this.sheet.style.height = `${this.rows.length * ROW}px`;
    this.#scroll(chosen);

    const first = Math.max(0, Math.floor(this.element.scrollTop / ROW) - 10);
    const inSight = this.rows.slice(first, first + Math.ceil(this.element.clientHeight / ROW) + 20);
    update(this.sheet, inSight.map((row, index) => this.#drawRow(row, first + index)));
    this.element.setAttribute('aria-activedescendant', `step-${this.selected?.id}`);
  }

  /** Returns the row with this id, or else the row that holds the event with this seq. */
  #find(id) {
    const [, prefix, seq] = id.match(/^(.*?)(\d*)$/s);
    const holds = (row) => row.prefix === prefix && row.step.events.some((event) => event.seq === Number(seq));
    return this.rows.find((row) => row.id === id) ?? this.rows.find(holds);
  }

  #collect(log, prefix, depth, section, chosen) {
    for (const step of log.steps.list) {
      if (depth && ['Created', 'Turn'].includes(step.label)) continue;
      const row = { id: prefix + step.seq, prefix, step, log, depth, section: section ?? step.section };
      this.rows.push(row);
      if (!step.child) continue;
      if (!this.#opened.has(row.id)) {
        this.#opened.set(row.id, this.#opened.size < OPENED || Boolean(chosen?.startsWith(`${row.id}.`)));
      }
      row.open = this.#opened.get(row.id);
      if (!row.open) continue;
      if (!this.#children.has(row.id)) this.#children.set(row.id, new Log(step.child, this.signal, this.changed));
      row.childLog = this.#children.get(row.id);
      this.#collect(row.childLog, `${row.id}.`, depth + 1, row.section, chosen);
    }
  }

  #scroll(chosen) {
    const view = this.element;
    if (chosen && this.selected && this.#revealed !== chosen) {
      const top = this.rows.indexOf(this.selected) * ROW;
      const far = Math.abs(top - view.scrollTop) > 2 * view.clientHeight;
      view.scrollTop = far ? top - view.clientHeight / 2 : Math.min(top, Math.max(view.scrollTop, top + ROW - view.clientHeight));
      this.#revealed = chosen;
    } else if (!chosen && this.#pinned) {
      view.scrollTop = view.scrollHeight;
    }
  }

  #drawRow(row, index) {
    const { id, step, depth, section, open } = row;
    // A child Task's time is in its own log.
    const child = !step.timed && row.childLog?.run?.status;
    const end = child ? Date.parse(child.finishedAt) || Date.now() : step.end ?? Date.now();
    const isLatest = section === this.log.steps.list.at(-1).section && !this.log.ended;
    const length = Math.max(1, (isLatest ? Date.now() : section.end) - section.start);
    const [left, right] = [step.start, end].map((time) => Math.min(100, Math.max(0, (100 * (time - section.start)) / length)));
    const timed = step.timed || child;
    const toggle = (event) => {
      event.stopPropagation();
      this.#setOpen(row, !open);
    };
    return h('.row', {
      key: id,
      id: `step-${id}`,
      class: `${step.kind} is-${step.state}`,
      style: `top:${index * ROW}px;--depth:${depth}`,
      role: 'treeitem',
      'aria-level': depth + 1,
      'aria-selected': String(row === this.selected),
      'aria-expanded': step.child && String(open),
      onclick: () => adjust({ step: id }),
    },
    h('span.seq', step.seq),
    h('span.what',
      step.child ? h('span.toggle', { onclick: toggle }, icon(open ? 'open' : 'closed')) : icon(step.kind),
      h('strong', oneLine(step.label)),
      step.state === 'cut' && h('span.chip', 'cut off'),
      step.exitCode > 0 && h('span.chip', `exit ${step.exitCode}`),
      h('span.text', oneLine(row.childLog?.error?.message ?? step.text))),
    h('span.number.muted', step.tokens > 0 && amount(step.tokens)),
    h('span.track', h('i', { class: !timed && 'instant', style: `left:${left}%;width:${right - left}%` })),
    h('span.number', timed && duration(end - step.start)));
  }

  #setOpen(row, open) {
    if (row?.step.child) this.#opened.set(row.id, open);
    this.changed();
  }

  move(by) {
    const index = Math.min(this.rows.length - 1, Math.max(0, this.rows.indexOf(this.selected) + by));
    this.element.focus();
    this.selected = this.rows[index];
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
