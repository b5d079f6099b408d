// The pane of the selected row: its content, its changes, its files and its events.

import { changes, differingVolumes } from './changes.js';
import { rowBlocks } from './content.js';
import { h, icon } from './dom.js';
import { files } from './files.js';
import { fork } from './fork.js';
import { count, duration, exactDollars, moment, oneLine } from './format.js';
import { outputOf } from './output.js';
import { action, block, empty, tabs } from './parts.js';
import { here, runLink } from './route.js';
import { rewindButton } from './sandbox.js';
import { terminalButton } from './terminal.js';

/** Forks the run at a row. A fork at an approval asks the question again, and any other begins after the row. */
export const forkAt = ({ row, log }) => fork(log, row.kind === 'approval' ? row.seq : row.at);

export function detail(item, query, signal) {
  if (!item) return empty('No row is selected');
  const { row, log, id } = item;
  const pane = query.pane ?? 'row';
  const caller = row.events.findLast((event) => event.by)?.by;
  const facts = [
    row.at > row.seq ? `Events ${row.seq} to ${row.at}` : `Event ${row.seq}`,
    moment(row.start),
    caller && `by ${oneLine(caller)}`,
    row.timed && row.end && duration(log.rows.took(row)),
    row.usage && `${count(row.usage.promptTokens)} tokens in, ${count(row.usage.completionTokens)} out`,
    row.costUSD != null && exactDollars(row.costUSD),
    row.exitCode != null && `exit ${row.exitCode}`,
  ];
  const panes = [['row', 'Details'], ['files', 'Files'], ['events', 'Events']];
  return [
    h('header', { class: `${row.kind} is-${row.state}` },
      h('h2', icon(row.kind), h('span', oneLine(row.label))),
      h('.buttons',
        terminalButton(log.ref, row.at),
        rewindButton(log, row),
        row.kind === 'turn' && action('button.small', 'Fork from its start', () => fork(log, row.seq)),
        action('button.small', 'Fork from here', () => forkAt(item))),
      h('p.muted', facts.filter(Boolean).join(' · '))),
    tabs('Parts of the row', panes, pane, (name) => here({ step: id, pane: name !== 'row' && name })),
    h('.body', { key: `${id} ${pane}`, tabindex: 0 },
      pane === 'files' ? files(log, row.at, query, id, signal)
        : pane === 'events' ? row.events.map((event) => block(`${event.seq} ${event.type}`, JSON.stringify(event, null, 2)))
          : content(item, query.filter?.trim(), signal)),
  ];
}

function content({ row, log }, find, signal) {
  if (row.kind === 'output') return outputOf(log, { seq: row.seq, find });
  const other = row.child ?? row.source;
  const events = log.events.slice(row.seq - 1, row.at);
  const changed = row.seq > 1 && events.some((event) => event.files);
  const isUnsaved = events.some((event) => event.unsaved || event.type === 'snapshot_failed');
  const volumes = changed && differingVolumes([log, row.seq - 1], [log, row.at]);
  const endsTask = log.ref.kind === 'task' && ['failed', 'done'].includes(row.kind);
  const diff = changed && h('section.block', { key: 'changes' }, h('h3', 'Changes'),
    changes({ run: log.ref, at: row.at, from: log.ref, fromAt: row.seq - 1 }, signal, { volumes }));
  const isOutputFirst = row.kind === 'command';
  const blocks = [
    other && h('p', h('a', { href: runLink(other) }, `Open ${other.kind}/${oneLine(other.name)}`)),
    !isOutputFirst && diff,
    rowBlocks(row, log, false, find),
    endsTask && h('section.block.printed', { key: 'output' }, h('h3', 'Output'), outputOf(log, { find })),
    isOutputFirst && diff,
    !changed && !isUnsaved && (row.kind === 'tool' || row.command) && row.end && h('p.muted', { key: 'unchanged' }, 'No file changed.'),
  ].flat(Infinity).filter(Boolean);
  return blocks.length ? blocks : h('p.muted', `${oneLine(row.label)}, at ${moment(row.start)}.`);
}
