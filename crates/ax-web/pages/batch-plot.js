// A plot of the attempts' scores against what they used, with the mean score along it.

import { attemptLink, describe } from './batch-cells.js';
import { h, update } from './dom.js';
import { plural } from './format.js';

const HEIGHT = 190;
const [LEFT, RIGHT, TOP, BOTTOM] = [44, 26, 12, 26];
/** Attempts that fall within a square of this many pixels are one dot, so that a large batch draws no more dots. */
const SQUARE = 4;
/** The fewest attempts in a dot of each size. */
const DOT_SIZES = [1, 2, 10, 100];
const REACH = 12;
/** The milliseconds for each attempt that pass before new results are drawn, so that a large batch leaves the page responsive. */
const REST_PER_ROW = 0.1;
/** The line of means has at most this many points, each of at least `SMALLEST_GROUP` attempts. */
const MOST_GROUPS = 8;
const SMALLEST_GROUP = 5;

function svg(tag, attributes, ...children) {
  const element = document.createElementNS('http://www.w3.org/2000/svg', tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat());
  return element;
}

/** Returns round ticks that cover `low` to `high` in about `steps` steps, and the place of a value on them from 0 to 1. */
function linear(low, high, steps) {
  const rough = (high - low) / steps || 1;
  const step = [1, 2, 2.5, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(rough))).find((step) => step >= rough);
  const first = Math.floor(low / step);
  const length = Math.max(1, Math.ceil(high / step - 1e-9) - first);
  return {
    ticks: Array.from({ length: length + 1 }, (_, index) => Number(((first + index) * step).toPrecision(12))),
    place: (value) => (value / step - first) / length,
  };
}

function logarithmic(low, high, steps) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const powers = Array.from({ length: last - first + 1 }, (_, index) => Number(`1e${first + index}`));
  return {
    ticks: powers.filter((_, index) => index % Math.ceil(powers.length / (steps + 1)) === 0),
    place: (value) => (Math.log10(value) - first) / (last - first),
    isLogarithmic: true,
  };
}

/** Splits `rows`, which are sorted, into groups of about one size, and returns each group's median and mean score. */
function trend(rows, of) {
  const size = Math.ceil(rows.length / Math.min(MOST_GROUPS, Math.floor(rows.length / SMALLEST_GROUP)));
  const points = [];
  for (let start = 0, end = 0; start < rows.length; start = end) {
    end = rows.length - start < 1.5 * size ? rows.length : start + size;
    // Attempts that used the same amount stay together, or the line would show the order of the file.
    while (end < rows.length && of(rows[end]) === of(rows[end - 1])) end++;
    const group = rows.slice(start, end);
    points.push([of(group[group.length >> 1]), group.reduce((total, row) => total + row.score, 0) / group.length]);
  }
  return points.length > 1 ? points : [];
}

export class Plot {
  element = h('section.card.plot');
  #drawn = {};

  /** `measure` has a `name`, the value `of` a row, how that is `shown`, and what to say if there is `none`. */
  draw(table, measure) {
    const [{ name, of, shown, none }, width] = [measure, this.element.clientWidth];
    const last = this.#drawn;
    if (name === last.name && width === last.width && (table === last.table || performance.now() < last.restsUntil)) return;
    this.#drawn = { table, name, width, restsUntil: performance.now() + REST_PER_ROW * table.rows.length };
    const title = `Score against ${name}`;
    this.element.setAttribute('aria-label', title);
    const rows = table.rows.filter((row) => row.score != null && of(row) != null).sort((a, b) => of(a) - of(b));
    if (rows.length === 0) return update(this.element, h('header', h('h2', title)), h('p.muted', none));

    const [least, most, steps] = [of(rows[0]), of(rows.at(-1)), Math.max(2, Math.floor(width / 110))];
    const across = least > 0 && most > 100 * least ? logarithmic(least, most, steps) : linear(0, most, steps);
    const up = linear(table.low, table.high, 4);
    const x = (value) => Math.round(LEFT + across.place(value) * (width - LEFT - RIGHT));
    const y = (score) => Math.round(HEIGHT - BOTTOM - up.place(score) * (HEIGHT - TOP - BOTTOM));
    const squares = Map.groupBy(rows, (row) => Math.floor(x(of(row)) / SQUARE) * HEIGHT + Math.floor(y(row.score) / SQUARE));
    const dots = [...squares.values()].map(([row, ...others]) => ({ row, x: x(of(row)), y: y(row.score), others: others.length }));
    const sizes = Map.groupBy(dots, (dot) => DOT_SIZES.findLastIndex((fewest) => dot.others + 1 >= fewest));
    const means = trend(rows, of).map(([value, mean]) => `${x(value)} ${y(mean)}`);

    const area = h('.area', svg('svg', { role: 'img', 'aria-label': `${title}, for ${plural(rows.length, 'attempt')}` },
      svg('path', { class: 'rules', d: up.ticks.map((tick) => `M${LEFT} ${y(tick)}H${width - RIGHT}`).join('') }),
      up.ticks.map((tick) => svg('text', { x: LEFT - 10, y: y(tick) + 4, 'text-anchor': 'end' }, String(tick))),
      across.ticks.map((tick) => svg('text', { x: x(tick), y: HEIGHT - 7, 'text-anchor': 'middle' }, shown(tick))),
      [...sizes].map(([size, own]) => svg('path', { class: 'dots', 'stroke-width': 6 + 2 * size, d: own.map((dot) => `M${dot.x} ${dot.y}h0`).join('') })),
      svg('path', { class: 'means', d: means.length ? `M${means.join('L')}` : '' })));
    // A link follows the pointer to the nearest dot, in place of a link for each.
    const nearest = h('a.nearest', { hidden: true, tabindex: -1 });
    area.append(nearest);
    area.onpointermove = area.onpointerdown = ({ clientX, clientY }) => {
      const { left, top } = area.getBoundingClientRect();
      const distance = (dot) => Math.hypot(left + dot.x - clientX, top + dot.y - clientY);
      const dot = dots.reduce((best, other) => (distance(other) < distance(best) ? other : best));
      const title = `${describe(dot.row)}, ${shown(of(dot.row))}${dot.others ? ` (and ${plural(dot.others, 'other')})` : ''}`;
      Object.assign(nearest, { hidden: distance(dot) > REACH, href: attemptLink(dot.row), title });
      nearest.style.cssText = `left:${dot.x}px;top:${dot.y}px`;
    };
    const notes = [plural(rows.length, 'attempt'), across.isLogarithmic && 'log scale'].filter(Boolean).join(' · ');
    this.element.replaceChildren(h('header', h('h2', title), h('span.muted', notes, means.length > 0 && h('span.trend', 'mean'))), area);
  }
}
