// The tree of a run's forks, and a comparison of two runs from the event at which they diverge.

import { call, repeat, toRun } from './api.js';
import { changes } from './changes.js';
import { h } from './dom.js';
import * as format from './format.js';
import { Log } from './log.js';
import { empty, failure, loading, phase } from './parts.js';
import { here, runLink } from './route.js';
import { PAGE, transcript } from './transcript.js';

export class Forks {
  family;
  total = 0;
  #other;

  constructor(log, signal, changed) {
    Object.assign(this, { log, signal, changed });
    const refresh = async () => {
      const { items = [], total } = await call('Forks', log.ref, signal);
      [this.family, this.total, this.error] = [items.map(toRun), total, null];
      changed();
    };
    repeat(2000, signal, refresh, (error) => {
      this.error = error;
      changed();
    });
  }

  draw(query) {
    if (!this.family) return this.error ? failure(this.error) : loading();
    if (this.family.length < 2) {
      return empty('This run has no forks', 'Select a row in the timeline and fork from there, to try another way from the same files.');
    }
    const { ref, status } = this.log.run;
    const others = this.family.filter((run) => run.ref.uid !== ref.uid);
    const named = (name) => others.find((run) => run.ref.name === name);
    const other = named(query.with) ?? named(status.forkedFrom?.name) ?? others[0];
    if (this.#other?.log.ref.uid !== other.ref.uid) {
      this.#other?.stop.abort();
      const stop = new AbortController();
      this.#other = { stop, log: new Log(other.ref, AbortSignal.any([this.signal, stop.signal]), this.changed, { live: true }) };
    }
    return h('.forks',
      h('nav.family', { 'aria-label': 'Forks' }, tree(this.family, ref, other.ref),
        this.total > this.family.length && h('p.muted', `${format.count(this.total - this.family.length)} more are not shown.`)),
      h('.comparison', compare([this.log, this.#other.log], Number(query.rows) || PAGE, this.signal)));
  }
}

function tree(family, self, other) {
  const [below, seen] = [new Map(), new Map()];
  for (const run of family) {
    const source = seen.get(run.status.forkedFrom?.name);
    below.set(source, [...(below.get(source) ?? []), run]);
    seen.set(run.ref.name, run);
  }
  const item = (run) => {
    const { ref, status } = run;
    const side = { [self.uid]: 'A', [other.uid]: 'B' }[ref.uid];
    const facts = [status.forkedFrom ? `after event ${status.forkedFrom.seq}` : 'the original', `${format.amount(format.tokens(status.usage))} tokens`];
    return h('li', { key: ref.uid },
      h('a', { href: side === 'A' ? runLink(ref) : here({ with: ref.name }), 'aria-current': side && 'true', title: side !== 'A' && 'Compare with this run' },
        h('span.phase', { class: status.phase.toLowerCase(), title: status.phase }),
        h('strong', format.oneLine(ref.name)), side && h('span.count', side), h('small.muted', facts.join(' · '))),
      branch(run));
  };
  const branch = (source) => below.has(source) && h('ul', below.get(source).map(item));
  return branch(undefined);
}

function compare(logs, limit, signal) {
  const broken = logs.find((log) => log.error && !log.error.isTransient);
  if (broken) return failure(broken.error);
  if (!logs.every((log) => log.loaded)) return loading();
  const [a, b] = logs;
  const parting = a.events.findIndex((event, index) => event.time !== b.events[index]?.time || event.type !== b.events[index].type);
  const shared = parting < 0 ? a.events.length : parting;
  const sides = logs.map((log) => since(log, shared));
  const measure = (title, key, shown) => {
    const [first, second] = sides.map((side) => side[key]);
    const difference = second - first;
    return h('tr', h('th', { scope: 'row' }, title), h('td', shown(first)),
      h('td', shown(second), difference !== 0 && h('span.muted', ` (${difference > 0 ? '+' : '−'}${shown(Math.abs(difference))})`)));
  };
  const title = (log, index) => [h('span.count', 'AB'[index]), ' ', h('a', { href: runLink(log.ref) }, format.oneLine(log.ref.name))];
  const version = logs.map((log) => log.events.findLast((event) => event.files)?.seq);
  return [
    h('table.card.measures',
      h('thead', h('tr', h('th', `Since event ${shared}`), logs.map((log, index) => h('th', { scope: 'col' }, title(log, index))))),
      h('tbody',
        h('tr', h('th', { scope: 'row' }, 'Status'), logs.map(({ run }) => h('td', phase(run.status.phase), ' ', h('span.muted', run.status.reason)))),
        logs.some(({ run }) => run.status.model) && h('tr', h('th', { scope: 'row' }, 'Model'), logs.map(({ run }) => h('td', run.status.model))),
        measure('Time', 'time', format.duration),
        measure('Tokens', 'tokens', format.count),
        measure('Model calls', 'calls', format.count),
        sides.some((side) => side.cost) && measure('Cost', 'cost', format.dollars))),
    h('h2', { key: 'files' }, 'Files, from A to B'),
    changes({ run: b.ref, from: a.ref }, signal, { nothing: 'Their files are the same.', version }),
    h('h2', { key: 'rows' }, 'Rows since they diverged'),
    h('.sides', { key: 'sides' }, logs.map((log, index) =>
      h('section.card', h('h3', title(log, index)),
        sides[index].rows.length ? transcript(log, sides[index].rows, limit) : h('p.muted', 'Nothing has happened since.')))),
  ];
}

/** Returns what a run did after its first `shared` events, including what its children spent. */
function since(log, shared) {
  const events = log.events.slice(shared);
  const sum = (of) => events.reduce((total, event) => total + (of(event) || 0), 0);
  const isCall = (event) => event.type === 'model_called' || (event.type === 'model_requested' && Boolean(event.model));
  return {
    rows: log.rows.list.filter((row) => row.last > shared),
    time: events.length && Date.parse(events.at(-1).time) - Date.parse(events[0].time),
    tokens: sum((event) => format.tokens(event.type === 'charged' ? event : event.usage)),
    calls: sum((event) => (event.type === 'charged' ? event.modelCalls : isCall(event))),
    cost: sum((event) => event.costUSD),
  };
}
