// One attempt of a batch, with all that explains its score: its verifier's output, its patch and its transcript.

import { attemptName, causeOf, cell } from './batch-cells.js';
import { changes, differingVolumes } from './changes.js';
import { h, update } from './dom.js';
import * as format from './format.js';
import { Log } from './log.js';
import { outputOf } from './output.js';
import { capitalised, why } from './parts.js';
import { here, runLink } from './route.js';
import { terminalButton } from './terminal.js';
import { trajectoryOf } from './trajectory.js';

export class AttemptPane {
  element = h('aside.attempt', { 'aria-label': 'Attempt', hidden: true });
  /** The logs of the attempt's `agent` and `verifier`, the controller that stops them, and a `key` of what they are. */
  #open = {};

  constructor(signal, changed) {
    Object.assign(this, { signal, changed });
  }

  /** Draws `row`, which is one of `results`. Without a row, the pane is hidden. */
  draw(results, row) {
    this.element.hidden = !row;
    this.#read(results, row);
    if (!row) return update(this.element);
    const { agent, verifier, key } = this.#open;
    const facts = [
      row.score != null && `Score ${row.score}`,
      row.seconds != null && format.duration(1000 * row.seconds),
      row.modelCalls > 0 && `${format.count(row.promptTokens + row.completionTokens)} tokens`,
      row.costUSD != null && format.dollars(row.costUSD),
      row.model,
    ];
    update(this.element,
      h('header', cell(row, results.table), h('h2', attemptName(row)), h('a.button.small', { href: here({ attempt: null, of: null }) }, 'Close'),
        h('p.muted', facts.filter(Boolean).join(' · ') || (agent ? 'It is under way.' : 'It has not started.')),
        row.phase === 'Failed' && h('p.why.failed', `The agent failed. ${format.oneLine(why(row))}`),
        row.error != null && h('p.why.failed', `It has no score: ${causeOf(row)}`)),
      h('.body', { key, tabindex: 0 },
        verifier && evidence("Verifier's output", verifier, 'output', () => output(verifier)),
        agent && evidence('Patch', agent, null, () => patch(agent)),
        agent && evidence('Transcript', agent, 'timeline', () => trajectoryOf(agent)),
        agent?.lastOutput > 0 && evidence("Agent's output", agent, null, () => output(agent))));
  }

  /** Reads the logs anew when the attempt's result changes, since its Tasks may have been replaced under their names. */
  #read(results, row) {
    const key = row ? JSON.stringify([row.task, row.verifier, row.phase, row.score, row.error]) : undefined;
    if (key === this.#open.key) return;
    this.#open.stop?.abort();
    const stop = new AbortController();
    const signal = AbortSignal.any([this.signal, stop.signal]);
    const logOf = (name) => name && new Log({ atespace: results.ref.atespace, kind: 'task', name }, signal, this.changed);
    this.#open = { key, stop, agent: logOf(row?.task), verifier: logOf(row?.verifier) };
  }
}

/** Renders what a Task printed, in a box that is no taller than that. */
const output = (log) => h('.printout', { style: `--lines:${log.printed('').lines}` }, outputOf(log));

function patch(log) {
  const version = log.events.findLast((event) => event.files)?.seq;
  return changes({ run: log.ref }, log.signal, { version, volumes: differingVolumes([log, 1], [log, Infinity]) });
}

/** Renders a section about `log`. If it has a `tab` on that run's page, it links there and offers a terminal. */
function evidence(title, log, tab, content) {
  const exitCode = log.run?.status.exitCode;
  return h('section.evidence', { key: title, 'aria-label': title },
    h('header', h('h2', title),
      tab && exitCode != null && h('span.chip', `exit ${exitCode}`),
      tab && h('a', { href: runLink(log.ref, { tab }) }, `task/${format.oneLine(log.ref.name)}`),
      tab && log.loaded && terminalButton(log.ref, log.events.length)),
    log.loaded ? content() : h('p.muted', log.error ? capitalised(log.error.message) : 'Loading…'));
}
