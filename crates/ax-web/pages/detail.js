// The pane of the selected row: its content, its changes, its files and its events.

import { fork } from './actions.js';
import { changes } from './changes.js';
import { rowBlocks } from './content.js';
import { h, icon } from './dom.js';
import { files } from './files.js';
import { count, dollars, duration, moment, oneLine } from './format.js';
import { action, block, empty, tabs } from './parts.js';
import { here, runLink } from './route.js';

/** Forks the run at a row. A fork at an approval asks the question again, and any other begins after the row. */
export const forkAt = ({ row, log }) => fork(log.ref, row.kind === 'approval' ? row.seq : row.last);

export function detail(item, query, signal) {
  if (!item) return empty('No row is selected');
  const { row, log, id } = item;
  const pane = query.pane ?? 'row';
  const caller = row.events.findLast((event) => event.by)?.by;
  const facts = [
    `Event ${row.seq}`,
    moment(row.start),
    caller && `by ${oneLine(caller)}`,
    row.timed && row.end && duration(row.end - row.start),
    row.usage && `${count(row.usage.promptTokens)} tokens in, ${count(row.usage.completionTokens)} out`,
    row.costUSD != null && dollars(row.costUSD),
    row.exitCode != null && `exit ${row.exitCode}`,
  ];
  const panes = [['row', 'Details'], ['files', 'Files'], ['events', 'Events']];
  return [
    h('header', { class: `${row.kind} is-${row.state}` },
      h('h2', icon(row.kind), h('span', oneLine(row.label))),
      action('button.small', 'Fork from here', () => forkAt(item)),
      h('p.muted', facts.filter(Boolean).join(' · '))),
    tabs('Parts of the row', panes, pane, (name) => here({ step: id, pane: name !== 'row' && name })),
    h('.body', { key: `${id} ${pane}`, tabindex: 0 },
      pane === 'files' ? files(log, row.last, query, id, signal)
        : pane === 'events' ? row.events.map((event) => block(`${event.seq} ${event.type}`, JSON.stringify(event, null, 2)))
          : content(item, signal)),
  ];
}

function content({ row, log }, signal) {
  const other = row.child ?? row.source;
  const last = row.until ?? row.last;
  const changed = row.seq > 1 && log.events.slice(row.seq - 1, last).some((event) => event.files);
  return [
    other && h('p', h('a', { href: runLink(other) }, `Open ${other.kind}/${oneLine(other.name)}`)),
    changed && h('section.block', { key: 'changes' }, h('h3', 'Changes'),
      changes({ run: log.ref, at: last, from: log.ref, fromAt: row.seq - 1 }, signal)),
    rowBlocks(row, log),
    !changed && (row.kind === 'tool' || row.command) && row.end && h('p.muted', { key: 'unchanged' }, 'No file changed.'),
  ];
}
