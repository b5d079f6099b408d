// The page of one run: its status and budget, and below those its timeline, output, forks or spec.

import { runActions } from './actions.js';
import { ApprovalSlot } from './approval.js';
import { Forks } from './compare.js';
import { detail, forkAt } from './detail.js';
import { eachFrame, h, update } from './dom.js';
import * as format from './format.js';
import { Log } from './log.js';
import { block, empty, failure, labels, loading, phase, tabs, why } from './parts.js';
import { adjust, link, runLink } from './route.js';
import { textOf } from './rows.js';
import { Timeline } from './timeline.js';
import { PAGE, transcript } from './transcript.js';

const MAX_OUTPUT = 300_000;

export function runPage(root, signal, ref) {
  let query = {};
  let detailDrawn;
  const changed = eachFrame(draw, signal);
  const log = new Log(ref, signal, changed, { live: true });
  const [timeline, forks] = [new Timeline(log, signal, changed), new Forks(log, signal, changed)];
  const asking = new ApprovalSlot(signal, changed);
  const filter = h('input', {
    type: 'search', placeholder: 'Filter the rows', 'aria-label': 'Filter the rows', oninput: () => adjust({ filter: filter.value }),
  });
  const [top, side, other] = [h('.top'), h('aside.detail', { 'aria-label': 'Selected row' }), h('.other')];
  const head = h('.row.head', h('span.seq', '#'), filter, h('span.number', 'Tokens'), h('span', 'Time'), h('span.number', 'Took'));
  const split = h('.split', h('.timeline', head, timeline.element), side);
  root.append(h('.run', top, split, other));
  const clock = setInterval(() => log.ended || changed(), 250);
  signal.addEventListener('abort', () => clearInterval(clock));
  addEventListener('resize', changed, { signal });

  function draw() {
    const tab = query.tab ?? 'timeline';
    const broken = log.error && !(log.error.isTransient && log.loaded);
    split.hidden = broken || !log.loaded || tab !== 'timeline';
    other.hidden = !split.hidden;
    update(top, log.run && !broken && header(log, forks, tab, asking));
    if (broken) return update(other, failure(log.error), h('p.centre', h('a', { href: link([]) }, 'See all runs')));
    if (!log.loaded) return update(other, loading());
    if (tab === 'forks') return update(other, forks.draw(query));
    if (tab === 'output') return update(other, h('.reading', output(log, query)));
    if (tab !== 'timeline') return update(other, h('.reading', spec(log.run)));
    timeline.draw(query.step, query.filter);
    // A row may hold megabytes, so it is drawn again only when it has changed.
    const { id, row } = timeline.selected ?? {};
    const state = JSON.stringify([id, row?.events.length, row?.text.length, row?.end, query]);
    if (state !== detailDrawn) update(side, detail(timeline.selected, query, signal));
    detailDrawn = state;
  }

  function show(next) {
    query = next;
    if (filter !== document.activeElement) filter.value = query.filter ?? '';
    changed();
  }
  const keys = { j: () => timeline.move(1), k: () => timeline.move(-1), f: () => timeline.selected && forkAt(timeline.selected) };
  return { show, keys };
}

function header({ run }, forks, tab, asking) {
  const { ref, status, metadata } = run;
  const relative = (words, name, query) => h('span', words, h('a', { href: runLink({ ...ref, name }, query) }, format.oneLine(name)));
  const facts = [
    h('a', { href: link([], { atespace: ref.atespace }) }, ref.atespace),
    [format.agentName(status.agent), status.model, run.spec.image].filter(Boolean).map((fact) => h('span', fact)),
    h('span', { title: format.moment(metadata.creationTimestamp) }, `created ${format.ago(metadata.creationTimestamp)}`),
    status.expiresAt && !status.finishedAt && h('span', `ends ${format.moment(status.expiresAt)}`),
    status.parent && relative('below ', status.parent),
    status.forkedFrom && relative('fork of ', status.forkedFrom.name, { step: status.forkedFrom.seq }),
    status.sharesBudgetWith && relative('on the budget of ', status.sharesBudgetWith.name.replace(/^\w+\//, '')),
  ];
  const views = [
    ['timeline', 'Timeline'],
    ['output', { task: 'Output', sandbox: 'Commands' }[ref.kind] ?? 'Transcript'],
    ['forks', 'Forks', forks.total > 1 && h('span.count', format.count(forks.total - 1))],
    ['spec', 'Spec'],
  ];
  return [
    h('.summary',
      h('.identity',
        h('.title', h('h1', h('span.muted', `${ref.kind}/`), format.oneLine(ref.name)), phase(status.phase)),
        h('.facts', facts), h('.labels', labels(metadata))),
      h('.usage', usage(run)),
      h('.buttons', runActions(run))),
    asking.draw(run) || (status.reason && h('p.why', { key: 'why', class: status.phase.toLowerCase() }, format.oneLine(why(status)))),
    h('', { key: 'tabs' }, tabs('Views of the run', views, tab, (name) => runLink(ref, { tab: name !== 'timeline' && name }))),
  ];
}

/** Renders the run's spending against its budget, including what its children and its forks spent. */
function usage({ ref, status, spec: { budget = {} } }) {
  const [below, hasTurns] = [status.childrenSpend ?? {}, ref.kind === 'conversation'];
  const gauge = (title, used, limit, shown) =>
    h('.gauge', h('span.muted', title),
      h('span', h('strong', used == null ? '–' : shown(used)), limit > 0 && h('span.muted', ` of ${shown(limit)}`)),
      limit > 0 && h('.meter', { class: used >= limit ? 'failed' : used >= 0.8 * limit && 'waiting' },
        h('i', { style: `width:${Math.min(100, (100 * used) / limit)}%` })));
  const cost = (status.costUSD ?? below.costUSD ?? budget.costUSD) == null ? null : (status.costUSD ?? 0) + (below.costUSD ?? 0);
  const lacksPrice = (spend, usage) => spend.costIsPartial || (spend.costUSD == null && format.tokens(usage) > 0);
  const isPartial = cost != null && (lacksPrice(status, status.usage) || lacksPrice(below, below));
  return [
    gauge('Tokens', format.tokens(status.usage) + format.tokens(below), budget.tokens, format.amount),
    gauge('Model calls', (status.modelCalls ?? 0) + (below.modelCalls ?? 0), budget.modelCalls, format.count),
    gauge(isPartial ? 'Cost of priced calls' : 'Cost', cost, budget.costUSD, format.dollars),
    // A turn's timeout leaves out its waits, so it is not shown as the limit of this time.
    gauge(hasTurns ? 'Latest turn' : 'Time', format.elapsed(status), !hasTurns && format.milliseconds(budget.timeout), format.duration),
  ];
}

function output(log, query) {
  if (log.ref.kind !== 'task') return transcript(log, log.rows.list, Number(query.rows) || PAGE, true);
  let [text, index] = ['', log.events.length];
  while (index > 0 && text.length < MAX_OUTPUT) {
    const event = log.events[--index];
    if (event.type === 'output') text = textOf(event) + text;
  }
  return [
    index > 0 && h('p.muted', 'This is the end of the output; ', h('code', 'ax logs'), ' prints all of it.'),
    block('', format.plain(text), 'code whole') ?? empty(log.ended ? 'It printed nothing' : 'It has printed nothing yet'),
  ];
}

function spec({ metadata, spec, status }) {
  return Object.entries({ Spec: spec, Status: status, Metadata: metadata }).map(([title, part]) => block(title, JSON.stringify(part, null, 2)));
}
