// A batch's failed attempts, grouped by reason and then by what was said about each.

import { attemptLink, causeOf, describe } from './batch-cells.js';
import { LOW_SCORE } from './batch-scores.js';
import { h } from './dom.js';
import { count, oneLine, sentence } from './format.js';
import { here } from './route.js';

const CAUSES = 3;
const EXAMPLES = 3;
const TITLES = { [LOW_SCORE]: 'Scored below 1', Error: 'Agent error' };

export const reasonTitle = (reason) => TITLES[reason] ?? sentence(reason);

/** The groups of each table, since working them out reads every failed row. */
const known = new WeakMap();

function groupsOf(table) {
  const bySize = (groups) => [...groups].sort(([, a], [, b]) => b.length - a.length);
  const group = ([reason, rows]) => ({ reason, rows, causes: bySize(Map.groupBy(rows, causeOf)) });
  if (!known.has(table)) known.set(table, bySize(table.reasons).map(group));
  return known.get(table);
}

export function failures(table, query) {
  const hasRepeats = table.rows.length > table.cases.length;
  const example = (row) =>
    h('a', { href: attemptLink(row), title: describe(row) }, h('bdi', oneLine(row.id ?? String(row.index)), hasRepeats && ` #${row.attempt}`));
  const cause = (reason) => ([text, rows]) =>
    h('li', text && h('p', { title: text }, h('span.muted', `${count(rows.length)} × `), text),
      h('p.examples', rows.slice(0, EXAMPLES).map(example), rows.length > EXAMPLES && h('a.muted', { href: here({ reason, show: null }) }, `and ${count(rows.length - EXAMPLES)} more`)));
  const group = ({ reason, rows, causes }) =>
    h('.group', { key: reason },
      h('a', { href: here({ reason: reason !== query.reason && reason, show: null }), 'aria-current': reason === query.reason && 'true', title: 'Show only these in the grid' },
        h('strong', reasonTitle(reason)), ' ', h('span.number', count(rows.length))),
      h('ul', causes.slice(0, CAUSES).map(cause(reason)), causes.length > CAUSES && h('li.muted', `${count(causes.length - CAUSES)} other causes`)));
  return [h('header', h('h2', 'Failures by reason')), table.reasons.size ? groupsOf(table).map(group) : h('p.muted', 'No attempt has failed.')];
}
