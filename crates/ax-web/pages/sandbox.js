// A Sandbox's commands with their changes, beside the tree of its forks. Each can be forked, rewound to, or opened in a
// terminal.

import { call } from './api.js';
import { changes, differingVolumes } from './changes.js';
import { rowBlocks } from './content.js';
import { h, icon, update } from './dom.js';
import { fork } from './fork.js';
import * as format from './format.js';
import { action, dialog, empty } from './parts.js';
import { runLink } from './route.js';
import { terminalButton } from './terminal.js';
import { LiveTranscript, undoneAmong } from './transcript.js';

/** How many steps are shown at first. Each that changed files costs a request. */
const PAGE = 30;
const STEPS = ['command_started', 'files_edited', 'rewind_requested', 'rewound', 'forked'];

const isStep = (row) => STEPS.includes(row.events[0].type);

export class History {
  #undone;
  #offshoots;

  constructor(log, forks) {
    Object.assign(this, { log, forks });
    this.steps = new LiveTranscript(log, { page: PAGE, isShown: isStep, draw: (_, row) => step(row, log, this.#undone.has(row), this.#offshoots.get(row)) });
    [this.none, this.tree] = [h('.other'), h('nav.family', { 'aria-label': 'Forks' })];
    this.element = h('.history', this.steps.element, this.none, this.tree);
  }

  draw() {
    const { log, forks } = this;
    const steps = log.rows.list.filter(isStep);
    this.#undone = undoneAmong(steps);
    this.#offshoots = Map.groupBy(forks.madeFrom(log.run), (run) => steps.findLast((row) => row.seq <= run.status.forkedFrom.seq));
    [this.steps.element.hidden, this.none.hidden] = [steps.length === 0, steps.length > 0];
    this.steps.draw();
    update(this.none, empty('No command has run yet', h('code', `ax ssh sandbox/${format.oneLine(log.ref.name)} -- ls`)));
    update(this.tree, h('h2', 'Forks'), forks.total > 1
      ? [h('a', { href: runLink(log.ref, { tab: 'forks' }) }, 'Compare two of them'), forks.tree()]
      : h('p.muted', 'None yet. Fork from a command to try another way from the same files.'));
  }
}

function step(row, log, isUndone, offshoots) {
  const { ref } = log;
  const hasChanges = row.end && log.events.slice(row.seq - 1, row.at).some((event) => event.files);
  const facts = [`event ${row.at}`, row.timed && row.end && format.duration(log.rows.took(row))];
  const state = { running: 'running', cut: 'cut off' }[row.state] ?? (row.exitCode > 0 && `exit ${row.exitCode}`);
  return h('article.entry.deed.card', { key: row.seq, class: `${row.kind} is-${row.state}${isUndone ? ' undone' : ''}` },
    h('header',
      icon(row.kind), h('a', { href: runLink(ref, { step: row.seq }) }, h('strong', format.oneLine(row.label))),
      state && h('span.chip', state), isUndone && h('span.chip', 'undone'),
      h('span.muted', facts.filter(Boolean).join(' · ')),
      row.end && h('.buttons', terminalButton(ref, row.at), action('button.small', 'Fork from here', () => fork(log, row.at)), rewindButton(log, row))),
    rowBlocks(row, log, true),
    hasChanges && changes({ run: ref, at: row.at, from: ref, fromAt: row.seq - 1 }, log.signal, { volumes: differingVolumes([log, row.seq - 1], [log, row.at]) }),
    offshoots && h('p.offshoots', { key: 'offshoots' }, icon('fork'), 'Forked here:',
      offshoots.slice(0, 20).map((run) => h('a', { href: runLink(run.ref) }, format.oneLine(run.ref.name))),
      offshoots.length > 20 && `and ${format.count(offshoots.length - 20)} more`));
}

/** Returns the button that puts back the files from before or after a row, if the run is a Sandbox that has not ended. */
export function rewindButton({ ref, ended }, row) {
  return ref.kind === 'sandbox' && !ended && action('button.small', 'Rewind', () => rewind(ref, row));
}

function rewind(run, row) {
  const id = crypto.getRandomValues(new Uint32Array(4)).join('-');
  const choice = (to, words, checked) => h('label.check', h('input', { type: 'radio', name: 'to', value: to, checked }), `${words} (event ${to})`);
  dialog({
    title: `Rewind ${format.oneLine(run.name)}?`,
    body: [
      h('p', h('strong', format.oneLine(row.label)), ' ', h('code', format.oneLine(row.text))),
      choice(row.at, 'To the files that this step left', true),
      row.seq > 1 && choice(row.seq - 1, 'To the files from before this step'),
      h('p.muted', 'All its processes end. The log keeps the later steps, so another rewind can bring their files back.'),
    ],
    verb: 'Rewind',
    danger: true,
    submit: ({ to }) => call('Rewind', { run, id: `${id}-${to}`, to: Number(to) }),
  });
}
