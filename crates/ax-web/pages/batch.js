// The page of a batch: its totals, its grid, its failures and its plots, or a comparison, and one attempt beside them.

import { AttemptPane } from './batch-attempt.js';
import { decimals, findAttempt, withError } from './batch-cells.js';
import { Comparison } from './batch-compare.js';
import { failures } from './batch-failures.js';
import { Grid } from './batch-grid.js';
import { Plot } from './batch-plot.js';
import { Results } from './batch-results.js';
import { eachFrame, h, update } from './dom.js';
import * as format from './format.js';
import { failure, loading } from './parts.js';
import { adjust, link } from './route.js';
import { header } from './run.js';

const digits = new Intl.NumberFormat('en', { maximumSignificantDigits: 3 });
const TIME = { name: 'time', of: (row) => row.seconds, shown: (seconds) => `${digits.format(seconds)} s`, none: 'No attempt has a score yet.' };
const COST = { name: 'cost', of: (row) => row.costUSD, shown: (cost) => `$${digits.format(cost)}`, none: 'No scored attempt has called a model.' };
/** Stands in for the cost of models that have no price. */
const TOKENS = { name: 'tokens', of: (row) => row.promptTokens + row.completionTokens, shown: (tokens) => format.amount(tokens) };

export function batchPage(root, signal, ref) {
  let query = {};
  const changed = eachFrame(draw, signal);
  const results = new Results(ref, signal, changed);
  const [grid, comparison, pane] = [new Grid(signal), new Comparison(results, signal, changed), new AttemptPane(signal, changed)];
  const [byCost, byTime] = [new Plot(), new Plot()];
  const [top, sums, reasons, other] = [h('.top'), h('.card.totals'), h('section.card.reasons', { 'aria-label': 'Failures' }), h('.panels')];
  const plots = h('.plots', byCost.element, byTime.element);
  const overview = h('.panels', sums, h('.findings', grid.element, reasons), plots);
  root.append(h('.run.batch', top, h('.beside', h('.outcome', overview, other), pane.element)));
  addEventListener('resize', changed, { signal });

  function draw() {
    const { run, table, error } = results;
    const broken = error && !(error.isTransient && run);
    const isComparing = query.tab === 'compare';
    overview.hidden = Boolean(broken || !run || isComparing);
    other.hidden = !overview.hidden;
    update(top, run && !broken && header(results, isComparing ? 'compare' : 'results'));
    comparison.choose(isComparing ? query.with : undefined);
    const owner = query.of ? comparison.other : results;
    pane.draw(owner, !broken && owner && findAttempt(owner.table, query.attempt));
    if (broken) return update(other, failure(error), h('p.centre', h('a', { href: link([]) }, 'See all runs')));
    if (!run) return update(other, loading());
    if (isComparing) return update(other, comparison.draw(query));
    update(sums, totals(results));
    grid.draw(table, query);
    update(reasons, failures(table, query));
    plots.hidden = table.scored.length === 0;
    byCost.draw(table, table.cost == null && table.tokens > 0 ? TOKENS : COST);
    byTime.draw(table, TIME);
  }

  function show(next) {
    query = next;
    changed();
  }
  return { show, keys: { j: () => grid.move(1), k: () => grid.move(-1), Escape: () => adjust({ attempt: null, of: null }) } };
}

function totals({ table, loaded, run }) {
  const { rows, outcomes, passAt } = table;
  const tile = (title, value, exact) => h('.total', { key: title, title: exact }, h('span.muted', title), h('span', value));
  if (!loaded) return tile('Reading the attempts', [h('strong', format.count(rows.length)), h('span.muted', ` of ${format.count(run.status.progress?.attempts)}`)]);
  const ended = rows.length - (outcomes.running ?? 0) - (outcomes.pending ?? 0);
  // The first and the last k, and one between them.
  const ks = new Set([1, [10, 5, 2].find((k) => k < passAt.length), passAt.length].filter((k) => k > 0 && k <= passAt.length));
  return [
    table.mean != null && tile('Mean score', withError(table), "The mean of the cases' means, and its standard error"),
    [...ks].map((k) => tile(`pass@${k}`, h('strong', decimals(passAt[k - 1])))),
    tile('Attempts ended', [h('strong', format.count(ended)), h('span.muted', ` of ${format.count(rows.length)}`)]),
    tile('Agent time', h('strong', format.duration(1000 * table.seconds)), `${table.seconds.toFixed(3)} s`),
    table.tokens > 0 && tile('Tokens', h('strong', format.count(table.tokens))),
    table.cost != null && tile(table.unpriced ? 'Cost of priced attempts' : 'Cost', h('strong', format.dollars(table.cost)), format.exactDollars(table.cost)),
  ];
}
