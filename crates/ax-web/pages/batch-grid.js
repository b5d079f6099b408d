// The grid of cases by attempts. Only the lines in sight are in the DOM, so its size does not matter.

import { attemptId, attemptLink, cell, OUTCOMES } from './batch-cells.js';
import { outcomeOf, reasonOf } from './batch-scores.js';
import { h, update } from './dom.js';
import { count, oneLine, plural } from './format.js';
import { adjust, here } from './route.js';

/** Sizes in pixels, which batch.css agrees with. */
const [LINE, CELL, LETTER, MEAN, GAP] = [28, 32, 7.3, 44, 20];
const WIDEST_NAME = 240;

const ORDERS = {
  '': ['In the order of the file'],
  low: ['Lowest score first', (own) => -(own.mean ?? Infinity)],
  high: ['Highest score first', (own) => own.mean ?? -Infinity],
  cost: ['Highest cost first', (own) => own.cost],
  time: ['Longest time first', (own) => own.seconds],
};

export class Grid {
  /** The cases that the query selects, in its order. */
  #cases = [];
  #longestName = 0;
  #table;
  #query = {};
  #revealed;

  constructor(signal) {
    this.search = h('input', { type: 'search', placeholder: 'Find a case', 'aria-label': 'Find a case', oninput: () => adjust({ find: this.search.value }) });
    this.order = h('select', { 'aria-label': 'Order', onchange: () => adjust({ order: this.order.value }) },
      Object.entries(ORDERS).map(([value, [title]]) => h('option', { value }, title)));
    [this.total, this.legend, this.sheet] = [h('h2'), h('.legend'), h('.sheet')];
    this.view = h('.cases', { onscroll: () => this.#drawLines() }, this.sheet);
    this.element = h('section.card.grid', { 'aria-label': 'Cases by attempts' }, h('header', this.total, this.search, this.order), this.legend, this.view);
    const sizes = new ResizeObserver(() => requestAnimationFrame(() => this.#drawLines()));
    sizes.observe(this.view);
    signal.addEventListener('abort', () => sizes.disconnect());
  }

  draw(table, query) {
    const isNewChoice = ['find', 'order', 'show', 'reason'].some((key) => query[key] !== this.#query[key]);
    const isNewTable = table !== this.#table;
    [this.#table, this.#query] = [table, query];
    if (isNewChoice || isNewTable) this.#choose();
    if (isNewChoice) this.view.scrollTop = 0;
    if (this.search !== document.activeElement) this.search.value = query.find ?? '';
    this.order.value = query.order ?? '';
    update(this.total, this.#cases.length < table.cases.length && `${count(this.#cases.length)} of `, plural(table.cases.length, 'case'));
    update(this.legend, legend(table, query));
    this.#drawLines();
  }

  /** Selects the attempt that is `by` places on, among those that the query selects. */
  move(by) {
    const rows = this.#cases.flatMap((own) => own.rows.filter((row) => this.#matches(row)));
    const next = rows[Math.max(0, rows.findIndex((row) => attemptId(row) === this.#query.attempt) + by)];
    if (next) adjust({ attempt: attemptId(next), of: null });
  }

  #matches(row) {
    const { show, reason } = this.#query;
    return (!show || outcomeOf(row) === show) && (!reason || reasonOf(row) === reason);
  }

  #choose() {
    const [text, [, rank] = []] = [(this.#query.find ?? '').trim().toLowerCase(), ORDERS[this.#query.order]];
    this.#cases = this.#table.cases.filter((own) => own.name.toLowerCase().includes(text) && own.rows.some((row) => this.#matches(row)));
    if (rank) this.#cases.sort((a, b) => rank(b) - rank(a) || 0);
    this.#longestName = this.#table.cases.reduce((most, own) => Math.max(most, own.name.length), 0);
  }

  /** Lays the cases out as strips: several to a line if they are short, and several lines to a case if they are long. */
  #layout() {
    const [room, attempts] = [this.sheet.clientWidth, this.#table.cases[0]?.rows.length ?? 1];
    const name = Math.ceil(Math.min(WIDEST_NAME, 0.4 * room, LETTER * this.#longestName + 8));
    const mean = attempts > 1 && this.#table.scored.length > 0 ? MEAN : 0;
    const cells = Math.min(attempts, Math.max(1, Math.floor((room - name - mean) / CELL)));
    const [width, stripsInCase] = [name + mean + cells * CELL + GAP, Math.ceil(attempts / cells)];
    return { name, mean, cells, width, stripsInCase, stripsInLine: stripsInCase > 1 ? 1 : Math.max(1, Math.floor((room + GAP) / width)) };
  }

  #drawLines() {
    if (!this.#table || !this.view.offsetParent) return;
    const layout = this.#layout();
    const { name, mean, cells, width, stripsInCase, stripsInLine } = layout;
    const strips = this.#cases.length * stripsInCase;
    this.sheet.style.cssText = `height:${Math.max(1, Math.ceil(strips / stripsInLine)) * LINE}px;--name:${name}px`;
    this.#reveal(layout);
    const first = Math.max(0, Math.floor(this.view.scrollTop / LINE) - 2) * stripsInLine;
    const length = Math.min(strips - first, (Math.ceil(this.view.clientHeight / LINE) + 4) * stripsInLine);
    const drawCell = (row) => cell(row, this.#table, {
      href: attemptLink(row), class: !this.#matches(row) && 'dimmed', 'aria-current': attemptId(row) === this.#query.attempt && 'true',
    });
    const drawStrip = (_, offset) => {
      const strip = first + offset;
      const [own, from] = [this.#cases[Math.floor(strip / stripsInCase)], (strip % stripsInCase) * cells];
      return h('.strip', { key: `${own.index} ${from}`, style: `top:${Math.floor(strip / stripsInLine) * LINE}px;left:${(strip % stripsInLine) * width}px` },
        h('span.case', { title: oneLine(own.name) }, from === 0 && h('bdi', oneLine(own.name))),
        own.rows.slice(from, from + cells).map(drawCell),
        mean > 0 && from === 0 && h('span.mean', { title: 'The mean of this case' }, own.mean?.toFixed(Math.abs(own.mean) < 10 ? 2 : 0)));
    };
    update(this.sheet, strips ? Array.from({ length }, drawStrip) : h('p.muted', this.#table.cases.length ? 'No case matches.' : 'Loading…'));
  }

  /** Scrolls to the selected attempt, once. */
  #reveal({ cells, stripsInCase, stripsInLine }) {
    const { attempt } = this.#query;
    if (!attempt || attempt === this.#revealed) return;
    const [index, number] = attempt.split('.').map(Number);
    const place = this.#cases.findIndex((own) => own.index === index);
    if (place < 0) return;
    const top = Math.floor((place * stripsInCase + Math.floor((number - 1) / cells)) / stripsInLine) * LINE;
    const { scrollTop, clientHeight } = this.view;
    if (top < scrollTop || top + LINE > scrollTop + clientHeight) this.view.scrollTop = top - clientHeight / 2;
    this.#revealed = attempt;
  }
}

/** Renders the count of each outcome, as a bar and as links that filter the grid. */
function legend({ outcomes, low }, query) {
  const present = Object.keys(OUTCOMES).filter((name) => outcomes[name]);
  const choice = (name) =>
    h('a', { key: name, href: here({ show: name !== query.show && name, reason: null }), 'aria-current': name === query.show && 'true' },
      h('span.cell', { class: `is-${name}${name === 'passed' ? ' best' : ''}`, 'aria-hidden': 'true' }, OUTCOMES[name][1]),
      name === 'zero' && low === 0 ? 'Zero' : OUTCOMES[name][0], ' ', h('strong', count(outcomes[name])));
  return [
    h('.shares', present.map((name) => h('i', { class: `is-${name}`, style: `flex:${outcomes[name]}` }))),
    present.map(choice),
    (query.show || query.reason) && h('a.everything', { key: 'all', href: here({ show: null, reason: null }) }, 'Show all'),
  ];
}
