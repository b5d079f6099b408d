// The tree of a run's forks, and a comparison of two runs from the event at which they diverge.

import { poll, repeat, toRun } from './api.js';
import { changes, differingVolumes } from './changes.js';
import { h } from './dom.js';
import * as format from './format.js';
import { Log } from './log.js';
import { empty, failure, loading, phase } from './parts.js';
import { here, runLink } from './route.js';
import { PAGE, transcript } from './transcript.js';

export class Forks {
  family;
  total = 0;
  /** For the uid of each fork, that of its nearest ancestor that still exists. */
  sources = {};
  #other;

  constructor(log, signal, changed) {
    Object.assign(this, { log, signal, changed });
    const refresh = async () => {
      const { items = [], total, sources = {} } = await poll('Forks', log.ref, signal);
      [this.family, this.total, this.sources, this.error] = [items.map(toRun), total, sources, null];
      changed();
    };
    repeat(2000, signal, refresh, (error) => {
      this.error = error;
      changed();
    });
  }

  #sourceOf({ ref }) {
    return this.family.find((run) => run.ref.uid === this.sources[ref.uid]);
  }

  /** A fork's source is side A, so that the difference reads as what the fork did. */
  #isSource(ref) {
    return ref && this.sources[this.log.ref.uid] === ref.uid;
  }

  /** Whether the run that `run` was forked from is known to be deleted. */
  hasLostSource(run) {
    if (!this.family || !run.status.forkedFrom) return false;
    const source = this.#sourceOf(run);
    // A large family is not sent whole.
    return source ? source.ref.name !== run.status.forkedFrom.name : !this.sources[run.ref.uid];
  }

  /** Returns the forks that were made from `source` itself. */
  madeFrom({ ref }) {
    return (this.family ?? []).filter((run) => this.sources[run.ref.uid] === ref.uid && run.status.forkedFrom.name === ref.name);
  }

  draw(query) {
    if (!this.family) return this.error ? failure(this.error) : loading();
    if (this.family.length < 2) {
      return empty('This run has no forks', 'Select a row in the timeline and fork from there, to try another way from the same files.');
    }
    const { ref } = this.log.run;
    const others = this.family.filter((run) => run.ref.uid !== ref.uid);
    const other = others.find((run) => run.ref.name === query.with) ?? this.#sourceOf(this.log.run) ?? others[0];
    if (this.#other?.log.ref.uid !== other.ref.uid) {
      this.#other?.stop.abort();
      const stop = new AbortController();
      this.#other = { stop, log: new Log(other.ref, AbortSignal.any([this.signal, stop.signal]), this.changed, { live: true }) };
    }
    const logs = this.#isSource(other.ref) ? [this.#other.log, this.log] : [this.log, this.#other.log];
    return h('.forks',
      h('nav.family', { 'aria-label': 'Forks' }, this.tree(other.ref)),
      h('.comparison', this.#choices(logs), compare(logs, Number(query.rows) || PAGE, this.signal)));
  }

  /** Renders a list of the family for each side. The page belongs to one side, so a choice for that opens another page. */
  #choices(logs) {
    const choice = ({ ref }, index) => {
      const opposite = logs[1 - index].ref;
      const onchange = ({ target }) => {
        const chosen = this.family.find((run) => run.ref.uid === target.value).ref;
        location.assign(ref.uid === this.log.ref.uid ? runLink(chosen, { tab: 'forks', with: opposite.name }) : here({ with: chosen.name }));
      };
      const options = this.family.filter((run) => run.ref.uid !== opposite.uid)
        .map((run) => h('option', { key: run.ref.uid, value: run.ref.uid, selected: run.ref.uid === ref.uid }, format.oneLine(run.ref.name)));
      return h('label', { key: `${ref.uid} ${index}` }, ['Compare ', 'with '][index], h('select', { onchange }, options));
    };
    return h('.choices', { key: 'choices' }, logs.map(choice));
  }

  /** Renders the family. Each run is a link to its page or, while this is compared with `other`, to a comparison. */
  tree(other) {
    const below = Map.groupBy(this.family, (run) => this.#sourceOf(run));
    const item = (run) => {
      const { ref, status: { forkedFrom, usage, phase } } = run;
      const [own, its] = this.#isSource(other) ? 'BA' : 'AB';
      const side = { [this.log.ref.uid]: own, [other?.uid]: its }[ref.uid];
      const compares = other && side !== own;
      const through = this.hasLostSource(run) ? ` of ${format.oneLine(forkedFrom.name)}, which was deleted` : '';
      const facts = [forkedFrom ? `after event ${forkedFrom.seq}${through}` : 'the original', format.plural(format.tokens(usage), 'token')];
      return h('li', { key: ref.uid },
        h('a', { href: compares ? here({ with: ref.name }) : runLink(ref), 'aria-current': side && 'true', title: compares && 'Compare with this run' },
          h('span.phase', { class: phase.toLowerCase(), title: phase }),
          h('strong', format.oneLine(ref.name)), other && side && h('span.count', side), h('small.muted', facts.join(' · '))),
        branch(run));
    };
    const branch = (source) => below.has(source) && h('ul', below.get(source).map(item));
    return [branch(undefined), this.total > this.family.length && h('p.muted', `${format.count(this.total - this.family.length)} more are not shown.`)];
  }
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
  const volumes = differingVolumes([a, Infinity], [b, Infinity]);
  const version = logs.map((log) => log.events.findLast((event) => event.files)?.seq);
  return [
    h('table.card.measures',
      h('thead', h('tr', h('th', `Since event ${shared}`), logs.map((log, index) => h('th', { scope: 'col' }, title(log, index))))),
      h('tbody',
        h('tr', h('th', { scope: 'row' }, 'Status'), logs.map(({ run }) => h('td', phase(run.status.phase), ' ', h('span.muted', run.status.reason)))),
        logs.some(({ run }) => run.status.model) && h('tr', h('th', { scope: 'row' }, 'Model'), logs.map(({ run }) => h('td', run.status.model))),
        measure('Time at work', 'time', format.duration),
        measure('Tokens', 'tokens', format.count),
        measure('Model calls', 'calls', format.count),
        sides.some((side) => side.cost) && measure('Cost', 'cost', format.exactDollars))),
    h('h2', { key: 'files' }, 'Files, from A to B'),
    changes({ run: b.ref, from: a.ref }, signal, { nothing: 'Their workspaces have the same files.', version, volumes }),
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
    rows: log.rows.list.filter((row) => row.seq > shared || (row.kind !== 'turn' && !row.isInherited && row.at > shared)),
    time: log.rows.clock.now('busy') - log.rows.clock.at(shared, 'busy'),
    tokens: sum((event) => format.tokens(event.type === 'charged' ? event : event.usage)),
    calls: sum((event) => (event.type === 'charged' ? event.modelCalls : isCall(event))),
    cost: sum((event) => event.costUSD),
  };
}
