// Renders rows as running text, for reading.

import { rowBlocks } from './content.js';
import { h, icon } from './dom.js';
import { amount, duration, oneLine, plural } from './format.js';
import { here, runLink } from './route.js';

export const PAGE = 100;

/** Renders the first `limit` rows or, with `latest`, the last, and a link to more. */
export function transcript(log, rows, limit, latest) {
  const visible = rows.filter((row) => row.kind !== 'note');
  const hidden = visible.length - limit;
  const more = hidden > 0 && h('a.button.small', { key: 'more', href: here({ rows: limit + 5 * PAGE }) }, `Show more of ${plural(hidden, 'row')}`);
  const entry = (row) =>
    h('article.entry', { key: row.seq, class: `${row.kind} is-${row.state}` },
      h('a', { href: runLink(log.ref, { step: row.seq }) }, icon(row.kind), h('strong', oneLine(row.label)),
        h('span.muted', [row.tokens && `${amount(row.tokens)} tokens`, row.exitCode && `exit ${row.exitCode}`, row.timed && row.end && duration(row.end - row.start)].filter(Boolean).join(' · '))),
      rowBlocks(row, log, true));
  return latest ? [more, visible.slice(-limit).map(entry)] : [visible.slice(0, limit).map(entry), more];
}
