// The list of all runs: counts by phase, failures and waits by reason, and a page of the newest.

import { poll, repeat, toRun } from './api.js';
import { decimals, linkToAttempt } from './batch-cells.js';
import { h, update } from './dom.js';
import * as format from './format.js';
import { empty, explained, failure, labels, loading, phase } from './parts.js';
import { adjust, batchLink, here, link, runLink } from './route.js';

const PHASES = ['Running', 'Pending', 'Suspended', 'Completed', 'Failed'];
const WAITS = {
  Queued: 'Until the server, and any quota, has room.',
  PullingImage: 'Until the image is there.',
  WorkspaceMissing: 'Until its Workspace is applied.',
  GatewayMissing: 'Until its Gateway is applied.',
  ModelMissing: 'Until its Model is applied.',
  Preparing: 'Until its Workspaces are cloned and set up.',
  Batched: 'Until its turn in its batch.',
  BackOff: 'Until the next try after a failure.',
  AwaitingApproval: 'Until somebody decides, in the inbox.',
  CredentialMissing: 'Until a client brings the key.',
  BudgetExceeded: 'Until it is resumed with a larger budget.',
  Sleeping: 'Until a time that it chose.',
  Scheduled: 'Until the next time of its schedule.',
  DiskFull: 'Until the server’s disk has room.',
  Idle: 'Until a request wakes it.',
  Paused: 'Until it is resumed or gets a call.',
  Frozen: 'Until it has something to do.',
  AgentDetached: 'Until its program connects again.',
};

export function fleet(root, signal) {
  const [tiles, list, side] = [h('.tiles'), h('.card.runs', loading()), h('aside')];
  const filter = (name) => ({ target }) => adjust({ [name]: target.value, page: null });
  const inputs = {
    name: h('input', { type: 'search', placeholder: 'Search by name', 'aria-label': 'Name', oninput: filter('name') }),
    selector: h('input', { placeholder: 'Labels, such as batch=nightly', 'aria-label': 'Labels', onchange: filter('selector') }),
    atespace: h('select', { 'aria-label': 'Atespace', onchange: filter('atespace') }, option('', 'All atespaces')),
    kind: h('select', { 'aria-label': 'Kind', onchange: filter('kind') },
      option('', 'All kinds'), option('task', 'Tasks'), option('sandbox', 'Sandboxes'), option('conversation', 'Conversations')),
  };
  root.append(h('.page', tiles, h('.filters', Object.values(inputs)), h('.columns', list, side)));

  let asking;
  function show(query) {
    asking?.abort();
    asking = new AbortController();
    const stopped = AbortSignal.any([signal, asking.signal]);
    for (const [name, input] of Object.entries(inputs)) {
      if (input.value !== (query[name] ?? '')) input.value = query[name] ?? '';
    }
    let isAnswered = false;
    const { atespace = '*', kind, selector, name: nameContains, phase, reason, page: pageToken } = query;
    const request = { atespace, kind, selector, nameContains, phase, reason, pageToken, pageSize: 50 };
    const refresh = async () => {
      const overview = { groups: [], items: [], atespaces: [], ...(await poll('Overview', request, stopped)) };
      const atespaces = new Set([...overview.atespaces, query.atespace].filter(Boolean));
      update(inputs.atespace, option('', 'All atespaces'), [...atespaces].map((name) => option(name, name)));
      inputs.atespace.value = query.atespace ?? '';
      isAnswered = true;
      inputs.selector.removeAttribute('aria-invalid');
      update(tiles, drawTiles(overview, query));
      update(list, drawList(overview, query));
      update(side, drawSide(overview, query));
    };
    // What is shown belongs to the filters that are shown, or else is not shown at all.
    const fail = (error) => {
      if (error.isTransient && isAnswered) return;
      if (error.message.startsWith('selector')) inputs.selector.setAttribute('aria-invalid', 'true');
      update(tiles, drawTiles({}, query));
      update(list, failure(error), !error.isTransient && h('p.centre', h('a', { href: link([]) }, 'Clear the filters')));
      update(side);
    };
    repeat(1000, stopped, refresh, fail);
  }

  const move = (by) => () => {
    const links = [...list.querySelectorAll('a.name')];
    links[Math.max(0, links.indexOf(document.activeElement) + by)]?.focus();
  };
  return { show, keys: { j: move(1), k: move(-1) } };
}

const option = (value, title) => h('option', { value, key: value }, title);
const total = (groups) => groups.reduce((sum, group) => sum + group.runs, 0);

/** Without `groups`, the numbers are unknown. */
function drawTiles({ groups, costUsd, modelCalls, ...usage }, query) {
  const tile = (name, title) => {
    const runs = groups && total(groups.filter((group) => !name || group.phase === name));
    return h('a.tile', { href: here({ phase: name, reason: null, page: null }), 'aria-current': query.phase === name && 'true' },
      title, h('strong', { class: !runs && 'muted' }, groups ? format.count(runs) : '–'));
  };
  const sum = (name, title, rounded, exact) =>
    h('.tile', { title }, h('span', name), h('strong', groups ? rounded : '–'), exact && exact !== rounded && h('small', exact));
  const [tokens, split] = [format.tokens(usage), `${format.count(usage.promptTokens)} in, ${format.count(usage.completionTokens)} out`];
  return [
    h('nav.card', { 'aria-label': 'Phases' }, tile(undefined, h('span', 'All runs')), PHASES.map((name) => tile(name, phase(name)))),
    h('.card',
      sum('Tokens', split, format.amount(tokens), format.count(tokens)),
      sum('Cost', format.plural(modelCalls, 'model call'), format.dollars(costUsd), costUsd != null && format.exactDollars(costUsd))),
  ];
}

function drawList({ items, listed, nextPageToken, atespaces }, query) {
  if (atespaces.length === 0) {
    return empty('Nothing has run yet', 'Start something, and it shows here at once.',
      h('code', 'ax run -- echo hello'), h('code', 'ax exec --input "List the files in this directory"'));
  }
  if (items.length === 0) return empty('No run matches', h('a', { href: link([]) }, 'Clear the filters'));
  const head = (title, style = '') => h('th', { class: `${title.toLowerCase()} ${style}`, scope: 'col' }, title);
  const several = atespaces.length > 1;
  const batch = /^\s*batch\s*=\s*([\w.-]+)\s*$/.exec(query.selector ?? '')?.[1];
  const runs = items.map(toRun);
  return [
    batch && h('p.scores', h('a', { href: batchLink({ ...runs[0].ref, name: batch }) }, `See the scores of ${batch}`)),
    h('table',
      h('thead', h('tr', head('Status'), head('Run'), head('Details'),
        ['Tokens', 'Cost', 'Took', 'Created'].map((title) => head(title, 'number')))),
      h('tbody', runs.map((run) => drawRow(run, several)))),
    h('footer',
      h('span.muted', `${format.count(items.length)} of ${format.plural(listed, 'run')}`),
      query.page && h('a.button.small', { href: here({ page: null }) }, 'Newest'),
      nextPageToken && h('a.button.small', { href: here({ page: nextPageToken }) }, 'Older')),
  ];
}

const figure = (rounded, exact) => h('span.figure', { title: exact }, rounded);

function progressOf({ attempts, ended, scored, scoreSum }) {
  return `Batch: ${scored ? `mean score ${decimals(scoreSum / scored)}, ` : ''}${format.count(ended)} of ${format.plural(attempts, 'attempt')} ended`;
}

function drawRow(run, withAtespace) {
  const [{ ref, metadata, spec, status }, attempt] = [run, linkToAttempt(run)];
  const work = { task: format.commandLine(spec.command), sandbox: spec.image }[ref.kind] ?? [format.agentName(status.agent), status.model].filter(Boolean).join(' · ');
  const origin = status.forkedFrom ? `fork of ${status.forkedFrom.name}` : status.parent && `below ${status.parent}`;
  const details = format.oneLine([status.progress && progressOf(status.progress), ...(explained(status) ? [explained(status)] : [work, origin])].filter(Boolean).join(' · '));
  const [took, tokens] = [format.elapsed(status), format.tokens(status.usage)];
  return h('tr', { key: ref.uid },
    h('td.status', phase(status.phase)),
    h('td.run', h('a.name', { href: runLink(ref) },
      h('span.muted', withAtespace && `${ref.atespace} · `, `${ref.kind}/`), format.oneLine(ref.name))),
    h('td.details', { title: details }, h('p', { class: !status.reason && 'muted' }, details), h('.labels', attempt && h('a.chip', { href: attempt }, 'case and score'), labels(metadata))),
    h('td.number', tokens > 0 && figure(format.amount(tokens), format.plural(tokens, 'token'))),
    h('td.number', status.costUSD != null && figure(format.dollars(status.costUSD) + (status.costIsPartial ? '+' : ''), format.exactDollars(status.costUSD))),
    h('td.number', took != null && format.duration(took)),
    h('td.number.muted', { title: format.moment(metadata.creationTimestamp) }, format.ago(metadata.creationTimestamp)));
}

function drawSide({ groups }, query) {
  const card = (title, style, chosen, nothing, explain) => {
    const most = Math.max(...chosen.map((group) => group.runs));
    const item = ({ phase, reason, runs }) => {
      const isChosen = query.reason === reason && [undefined, phase ?? query.phase].includes(query.phase);
      return h('a.reason', {
        key: reason,
        href: here(isChosen ? { phase: null, reason: null, page: null } : { phase, reason, page: null }),
        'aria-current': isChosen && 'true',
      },
      h('span', format.sentence(reason)), h('strong', format.count(runs)),
      explain && h('small.muted', explain(reason)),
      h('.meter', { class: style }, h('i', { style: `width:${(100 * runs) / most}%` })));
    };
    return h('section.card', { 'aria-label': title }, h('h2', title),
      chosen.length ? chosen.sort((a, b) => b.runs - a.runs).map(item) : h('p.muted', nothing));
  };
  const reasoned = groups.filter((group) => group.reason);
  // A Task that waits for an approval is Running, and a conversation is Suspended.
  const waits = [...Map.groupBy(reasoned.filter((group) => group.phase !== 'Failed'), (group) => group.reason)]
    .map(([reason, same]) => ({ reason, runs: total(same), phase: same.length === 1 ? same[0].phase : undefined }));
  return [
    card('Waiting', 'waiting', waits, 'Nothing waits.',
      (reason) => WAITS[reason] ?? 'Until it is resumed.'),
    card('Failures', 'failed', reasoned.filter((group) => group.phase === 'Failed'), 'Nothing has failed.'),
  ];
}
