// The page of one run: its status and budget, and below those its timeline, output, forks or spec.

import { runActions } from './actions.js';
import { poll, repeat } from './api.js';
import { ApprovalSlot } from './approval.js';
import { linkToAttempt } from './batch-cells.js';
import { Forks } from './compare.js';
import { detail, forkAt } from './detail.js';
import { eachFrame, h, update } from './dom.js';
import * as format from './format.js';
import { Log } from './log.js';
import { outputOf } from './output.js';
import { block, empty, explained, failure, labels, loading, phase, tabs } from './parts.js';
import { adjust, batchLink, link, reopen, runLink } from './route.js';
import { History } from './sandbox.js';
import { Timeline } from './timeline.js';
import { LiveTranscript } from './transcript.js';

export function runPage(root, signal, ref) {
  let query = {};
  /** Whether there is a run of this name, after the one that was shown has gone. */
  let isNameUsed = false;
  let detailDrawn;
  const changed = eachFrame(draw, signal);
  const log = new Log(ref, signal, changed, { live: true });
  const [timeline, forks] = [new Timeline(log, signal, changed), new Forks(log, signal, changed)];
  const [asking, told] = [new ApprovalSlot(signal, changed), ref.kind === 'sandbox' ? new History(log, forks) : new LiveTranscript(log)];
  const filter = h('input', {
    type: 'search', placeholder: 'Filter the rows and their output', 'aria-label': 'Filter the rows', oninput: () => adjust({ filter: filter.value }),
  });
  const [top, side, other] = [h('.top'), h('aside.detail', { 'aria-label': 'Selected row' }), h('.other')];
  const head = h('.row.head', h('span.seq', '#'), filter, h('span.number.tokens', 'Tokens'), h('span.scale', 'Time'), h('span.number', 'Took'));
  const split = h('.split', h('.timeline', head, timeline.element), side);
  root.append(h('.run', top, split, other, told.element));
  // A reader who starts on the latest row's pane keeps that row when the next one comes.
  for (const type of ['pointerdown', 'wheel', 'keydown']) {
    side.addEventListener(type, () => query.step || log.ended || adjust({ step: timeline.selected?.id }), { passive: true });
  }
  repeat(1000, signal, async () => {
    if (log.error?.code !== 'NotFound') return;
    isNameUsed = await poll('Get', ref, signal).then(Boolean, () => false);
    if (isNameUsed && !log.run) reopen();
    changed();
  });
  const clock = setInterval(() => log.ended || changed(), 250);
  signal.addEventListener('abort', () => clearInterval(clock));
  addEventListener('resize', changed, { signal });

  function draw() {
    const isPlain = !(query.tab || query.step || query.filter);
    if (isPlain && log.run?.status.progress) return location.replace(batchLink(ref));
    const tab = query.tab ?? (isPlain && ref.kind === 'sandbox' ? 'output' : 'timeline');
    const broken = log.error && !(log.error.isTransient && log.loaded);
    split.hidden = broken || !log.loaded || tab !== 'timeline';
    told.element.hidden = broken || !log.loaded || tab !== 'output' || ref.kind === 'task';
    other.hidden = !split.hidden || !told.element.hidden;
    // What is hidden is removed, so that it stops searching and fetching.
    if (other.hidden) other.replaceChildren();
    if (split.hidden) {
      side.replaceChildren();
      detailDrawn = null;
    }
    update(top, log.run && !broken && header(log, tab, forks, asking));
    if (log.error?.code === 'NotFound' && log.run) return update(other, deleted(ref, isNameUsed));
    if (broken) return update(other, failure(log.error), h('p.centre', h('a', { href: link([]) }, 'See all runs')));
    if (!log.loaded) return update(other, loading());
    if (tab === 'forks') return update(other, forks.draw(query));
    if (!told.element.hidden) return told.draw();
    if (tab === 'output') return update(other, outputOf(log, { find: query.find, onfind: (find) => adjust({ find }) }));
    if (tab !== 'timeline') return update(other, h('.reading', spec(log.run)));
    timeline.draw(query.step, query.filter);
    // A row may hold megabytes, so it is drawn again only when it has changed.
    const { id, row } = timeline.selected ?? {};
    const state = JSON.stringify([id, row?.events.length, row?.text.length, row?.end, row?.at, query]);
    if (state !== detailDrawn) update(side, detail(timeline.selected, query, signal));
    detailDrawn = state;
  }

  function show(next) {
    query = next;
    if (filter.value !== (query.filter ?? '')) filter.value = query.filter ?? '';
    changed();
  }
  const keys = { j: () => timeline.move(1), k: () => timeline.move(-1), f: () => timeline.selected && forkAt(timeline.selected) };
  return { show, keys };
}

function deleted({ kind, name }, isNameUsed) {
  return empty(`${kind}/${format.oneLine(name)} was deleted`,
    ...(isNameUsed ? ['Another run has its name now.', h('button.primary', { onclick: () => reopen({ step: null }) }, 'Open the new run')] : []),
    h('a', { href: link([]) }, 'See all runs'));
}

/** Renders the top of a run's page. A batch has no `forks` and no `asking`, and its `log` is its results. */
export function header(log, tab, forks, asking) {
  const { run } = log;
  const { ref, status, metadata } = run;
  const relative = (words, name, query) => h('span', words, h('a', { href: runLink({ ...ref, name }, query) }, format.oneLine(name)));
  const batch = metadata.labels?.batch ?? metadata.labels?.['verifier-in'];
  const attempt = linkToAttempt(run);
  const facts = [
    h('a', { href: link([], { atespace: ref.atespace }) }, ref.atespace),
    [format.agentName(status.agent), status.model, run.spec.image].filter(Boolean).map((fact) => h('span', fact)),
    h('span', { title: format.moment(metadata.creationTimestamp) }, `created ${format.ago(metadata.creationTimestamp)}`),
    status.expiresAt && !status.finishedAt && h('span', `ends ${format.moment(status.expiresAt)}`),
    run.spec.schedule && h('span', 'runs at ', h('code', run.spec.schedule.cron), ` ${run.spec.schedule.timeZone ?? 'UTC'}`),
    status.reason !== 'Scheduled' && status.schedule?.nextAt && h('span', `next at ${format.moment(status.schedule.nextAt)}`),
    batch && relative('part of ', batch),
    attempt && h('a', { href: attempt }, 'its case and score'),
    status.parent && relative('below ', status.parent),
    status.forkedFrom && (forks.hasLostSource(run)
      ? h('span', `fork of ${format.oneLine(status.forkedFrom.name)}, which was deleted`)
      : relative('fork of ', status.forkedFrom.name, { step: status.forkedFrom.seq })),
    status.sharesBudgetWith && relative('on the budget of ', status.sharesBudgetWith.name.replace(/^\w+\//, '')),
  ];
  const views = status.progress ? [['results', 'Results'], ['compare', 'Compare'], ['timeline', 'Timeline'], ['spec', 'Spec']] : [
    ['timeline', 'Timeline'],
    ['output', { task: 'Output', sandbox: 'Commands' }[ref.kind] ?? 'Transcript'],
    ['forks', 'Forks', forks.total > 1 && h('span.count', format.count(forks.total - 1))],
    ['spec', 'Spec'],
  ];
  if (ref.kind === 'sandbox') views.unshift(...views.splice(1, 1));
  const href = (name) => (['results', 'compare'].includes(name) ? batchLink : runLink)(ref, { tab: name !== views[0][0] && name });
  return [
    h('.summary',
      h('.identity',
        h('.title', h('h1', h('span.muted', `${ref.kind}/`), format.oneLine(ref.name)), phase(status.phase)),
        h('.facts', facts), h('.labels', labels(metadata))),
      h('.usage', usage(log)),
      h('.buttons', runActions(log))),
    asking?.draw(run) || (status.reason && h('p.why', { key: 'why', class: status.phase.toLowerCase() }, format.oneLine(explained(status)))),
    h('', { key: 'tabs' }, tabs('Views of the run', views, tab, href)),
  ];
}

/** Renders the run's spending against its budget, including what its children and its forks spent. */
function usage({ run: { ref, status, spec: { budget = {} } }, rows: { clock } = {} }) {
  const [below, hasTurns] = [status.childrenSpend ?? {}, ref.kind === 'conversation'];
  // A batch's page has totals of its own, so only its limits are shown here.
  const gauge = (title, used, limit, shown) =>
    (limit > 0 || !status.progress) && h('.gauge', h('span.muted', title),
      h('span', h('strong', used == null ? '–' : shown(used)), limit > 0 && h('span.muted', ` of ${shown(limit)}`)),
      limit > 0 && h('.meter', { class: used >= limit ? 'failed' : used >= 0.8 * limit && 'waiting' },
        h('i', { style: `width:${Math.min(100, (100 * used) / limit)}%` })));
  const cost = (status.costUSD ?? below.costUSD ?? budget.costUSD) == null ? null : (status.costUSD ?? 0) + (below.costUSD ?? 0);
  const lacksPrice = (spend, usage) => spend.costIsPartial || (spend.costUSD == null && format.tokens(usage) > 0);
  const isPartial = cost != null && (lacksPrice(status, status.usage) || lacksPrice(below, below));
  // A scheduled Task has its budget anew for each occurrence.
  const { spentBefore: before = {}, current, last } = status.schedule ?? {};
  const since = Math.min((current ?? last ?? status.forkedFrom)?.seq ?? 0, clock?.seq);
  return [
    (current ?? last) && gauge('Occurrence', (current ?? last).number, 0, format.count),
    gauge('Tokens', format.tokens(status.usage) + format.tokens(below) - format.tokens(before), budget.tokens, format.count),
    gauge('Model calls', (status.modelCalls ?? 0) + (below.modelCalls ?? 0) - (before.modelCalls ?? 0), budget.modelCalls, format.count),
    gauge(isPartial ? 'Cost of priced calls' : 'Cost', cost && cost - (before.costUSD ?? 0), budget.costUSD, format.exactDollars),
    // A Task's timeout counts its waits too. A turn's does not, and is not a limit on the whole conversation.
    !status.progress && (budget.timeout && !hasTurns
      ? gauge('Time', format.elapsed(status), format.milliseconds(budget.timeout), format.duration)
      : gauge('Time at work', clock.now('busy') - clock.at(since, 'busy'), 0, format.duration)),
  ];
}

function spec({ metadata, spec, status }) {
  return Object.entries({ Spec: spec, Status: status, Metadata: metadata }).map(([title, part]) => block(title, JSON.stringify(part, null, 2)));
}
