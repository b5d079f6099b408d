// The pane of the selected row: its content, its changes, its files and its events.

import { fork } from './actions.js';
import { changes } from './changes.js';
import { stepBlocks } from './content.js';
import { h, icon } from './dom.js';
import { files } from './files.js';
import { count, dollars, duration, moment, oneLine } from './format.js';
import { action, block, empty, tabs } from './parts.js';
import { here, runLink } from './route.js';

/** Forks the run at a row. A fork at an approval asks the question again, and any other begins after the row. */
export const forkAt = ({ step, log }) => fork(log.ref, step.kind === 'approval' ? step.seq : step.last);

export function detail(row, query, signal) {
  if (!row) return empty('No step is selected');
  const { step, log, id } = row;
  const pane = query.pane ?? 'step';
  const caller = step.events.findLast((event) => event.by)?.by;
  const facts = [
    `Event ${step.seq}`,
    moment(step.start),
    caller && `by ${oneLine(caller)}`,
    step.timed && step.end && duration(step.end - step.start),
    step.usage && `${count(step.usage.promptTokens)} tokens in, ${count(step.usage.completionTokens)} out`,
    step.costUSD != null && dollars(step.costUSD),
    step.exitCode != null && `exit ${step.exitCode}`,
  ];
  const panes = [['step', 'Step'], ['files', 'Files'], ['events', 'Events']];
  return [
    h('header', { class: `${step.kind} is-${step.state}` },
      h('h2', icon(step.kind), h('span', oneLine(step.label))),
      action('button.small', 'Fork from here', () => forkAt(row)),
      h('p.muted', facts.filter(Boolean).join(' · '))),
    tabs('Parts of the step', panes, pane, (name) => here({ step: id, pane: name !== 'step' && name })),
    h('.body', { key: `${id} ${pane}`, tabindex: 0 },
      pane === 'files' ? files(log, step.last, query, id, signal)
        : pane === 'events' ? step.events.map((event) => block(`${event.seq} ${event.type}`, JSON.stringify(event, null, 2)))
          : content(row, signal)),
  ];
}

function content({ step, log }, signal) {
  const other = step.child ?? step.source;
  const last = step.until ?? step.last;
  const changed = step.seq > 1 && log.events.slice(step.seq - 1, last).some((event) => event.files);
  return [
    other && h('p', h('a', { href: runLink(other) }, `Open ${other.kind}/${oneLine(other.name)}`)),
    changed && h('section.block', { key: 'changes' }, h('h3', 'Changes'),
      changes({ run: log.ref, at: last, from: log.ref, fromAt: step.seq - 1 }, signal)),
    stepBlocks(step, log),
    !changed && step.kind === 'tool' && step.end && h('p.muted', { key: 'unchanged' }, 'No file changed.'),
  ];
}
