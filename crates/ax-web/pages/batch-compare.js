// Compares a batch with another, case by case, as `ax results OTHER THIS` does.

import { call, toRun } from './api.js';
import { attemptLink, cell, decimals, withError } from './batch-cells.js';
import { Results } from './batch-results.js';
import { compare } from './batch-scores.js';
import { h } from './dom.js';
import * as format from './format.js';
import { empty, failure, loading } from './parts.js';
import { batchLink, here } from './route.js';

const PAGE = 50;
const MOST_CELLS = 16;
/** Leaves out the Tasks that batches make, which would crowd out the batches themselves. */
const NO_ATTEMPTS = '!batch,!verifier-in,!superseded-in';

export class Comparison {
  /** The results of the other batch. */
  other;
  #stop;
  #offered;
  #pairs = {};

  constructor(results, signal, changed) {
    Object.assign(this, { results, signal, changed });
  }

  /** Reads the batch with this name from now on, or none. */
  choose(name) {
    if (name === this.other?.ref.name) return;
    this.#stop?.abort();
    this.#stop = new AbortController();
    const ref = { atespace: this.results.ref.atespace, kind: 'task', name };
    this.other = name ? new Results(ref, AbortSignal.any([this.signal, this.#stop.signal]), this.changed) : undefined;
  }

  draw(query) {
    if (!this.#offered) this.#findOthers();
    const onsubmit = (event) => {
      event.preventDefault();
      location.assign(withLink(new FormData(event.target).get('with').trim().replace(/^task\//, '')));
    };
    return [
      h('form.others', { onsubmit },
        h('input', { name: 'with', required: true, autocomplete: 'off', placeholder: "Another batch's name", 'aria-label': 'Compare with' }),
        h('button', 'Compare'),
        this.#offered.map((name) => h('a.button', { href: withLink(name), 'aria-current': name === query.with && 'true' }, format.oneLine(name)))),
      this.#result(Number(query.rows) || PAGE),
    ];
  }

  async #findOthers() {
    this.#offered = [];
    const { atespace, name } = this.results.ref;
    // The names are only suggestions, so a failure here needs no notice.
    const { items = [] } = await call('Overview', { atespace, kind: 'task', selector: NO_ATTEMPTS, pageSize: 200 }, this.signal).catch(() => ({}));
    this.#offered = items.map(toRun).filter((run) => run.status.progress?.scored && run.ref.name !== name).slice(0, 8).map((run) => run.ref.name);
    this.changed();
  }

  #result(limit) {
    const sides = [this.other, this.results];
    if (!this.other) return empty('Choose a batch to compare with', 'Cases are matched by their ids, or else by their records.');
    if (this.other.error && !(this.other.error.isTransient && this.other.loaded)) return failure(this.other.error);
    if (!sides.every((side) => side.loaded)) return loading();
    const [before, after] = sides.map((side) => side.table);
    if (this.#pairs.before !== before || this.#pairs.after !== after) this.#pairs = { before, after, ...compare(before, after) };
    const { gained, lost, unchanged, unmatched, paired, mean, error } = this.#pairs;
    if (!paired) return empty('No case has a score in both batches', 'Cases are matched by --id, or else by their records.');
    const tile = (title, ...value) => h('.total', h('span.muted', title), h('span', value));
    return [
      h('.card.totals', { key: 'totals' },
        tile('Difference in mean', h('strong', mean > 0 && '+', decimals(mean)), error != null && h('span.muted', ` ± ${decimals(error)}`)),
        Object.entries({ Gained: gained.length, Lost: lost.length, Unchanged: unchanged, 'Scored in only one': unmatched })
          .map(([title, cases]) => tile(title, h('strong', format.count(cases))))),
      measures(sides),
      h('.moves', { key: 'moves' }, moves('Lost', lost, sides, limit), moves('Gained', gained, sides, limit)),
    ];
  }
}

const withLink = (name) => here({ with: name, attempt: null, of: null, rows: null });

function measures(sides) {
  const k = Math.min(...sides.map(({ table }) => table.passAt.length));
  const measure = (title, shown) => h('tr', h('th', { scope: 'row' }, title), sides.map((side) => h('td', shown(side.table))));
  const heading = ({ ref, ended }) =>
    h('th', { scope: 'col' }, h('a', { href: batchLink(ref) }, format.oneLine(ref.name)), !ended && ' (not finished)');
  return h('table.card.both', { key: 'measures' },
    h('thead', h('tr', h('th', 'Over all cases'), sides.map(heading))),
    h('tbody',
      measure('Mean score', withError),
      [...new Set([1, k])].map((k) => measure(`pass@${k}`, ({ passAt }) => decimals(passAt[k - 1]))),
      measure('Attempts', ({ rows }) => format.count(rows.length)),
      measure('Agent time', ({ seconds }) => format.duration(1000 * seconds)),
      measure('Tokens', ({ tokens }) => format.count(tokens)),
      measure('Cost', ({ cost }) => format.dollars(cost))));
}

function moves(title, pairs, [other, own], limit) {
  const cells = ({ rows }, { table }, of) =>
    h('td', h('.cells', rows.slice(0, MOST_CELLS).map((row) => cell(row, table, { href: attemptLink(row, of) })), rows.length > MOST_CELLS && '…'));
  const line = ({ before, after, change }) =>
    h('tr', h('th.case', { scope: 'row', title: format.oneLine(after.name) }, h('bdi', format.oneLine(after.name))),
      cells(before, other, other.ref.name), cells(after, own), h('td.number', change > 0 && '+', change.toFixed(2)));
  return h('section.card', { 'aria-label': title },
    h('header', h('h2', title, ' ', h('span.count', format.count(pairs.length)))),
    pairs.length === 0 ? h('p.muted', 'No case.') : h('table',
      h('thead', h('tr', h('th', 'Case'), [other, own].map(({ ref }) => h('th', format.oneLine(ref.name))), h('th.number', 'Change'))),
      h('tbody', pairs.slice(0, limit).map(line))),
    pairs.length > limit && h('p', h('a', { href: here({ rows: limit * 4 }) }, 'Show more')));
}
