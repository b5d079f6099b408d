// The buttons that act on a run: resume, suspend, cancel and fork.

import { call, toRun } from './api.js';
import { h } from './dom.js';
import { oneLine } from './format.js';
import { action, dialog, field, toast } from './parts.js';
import { runLink } from './route.js';

export function runActions({ ref, status, spec }) {
  const ended = ['Completed', 'Failed', 'Terminating'].includes(status.phase);
  const resumable = status.phase === 'Suspended' && status.reason !== 'AwaitingApproval';
  const resume = () => (status.reason === 'BudgetExceeded' ? raiseBudget(ref, spec.budget) : call('Resume', { run: ref }));
  return [
    resumable && action('button.primary', 'Resume', resume),
    !ended && ref.kind !== 'conversation' && !spec.suspend && action('button', 'Suspend', () => call('Suspend', ref)),
    !ended && action('button', 'Cancel', () => cancel(ref)),
    action('button', 'Fork', () => fork(ref, 0)),
  ];
}

function cancel(ref) {
  dialog({
    title: `Cancel ${oneLine(ref.name)}?`,
    body: h('p', 'It stops now, with all that it started. Its log and its files are kept.'),
    verb: 'Cancel the run',
    danger: true,
    submit: () => call('Cancel', ref),
  });
}

function raiseBudget(run, budget = {}) {
  const limits = Object.entries({ tokens: 'Tokens', modelCalls: 'Model calls', costUSD: 'Cost in USD' });
  dialog({
    title: 'Resume with a larger budget',
    body: limits.map(([name, title]) => field(title, { name, type: 'number', min: 0, step: 'any', value: budget[name] })),
    verb: 'Resume',
    submit(values) {
      const raised = Object.entries(values).filter(([, value]) => value).map(([name, value]) => [name, Number(value)]);
      return call('Resume', { run, budgetJson: JSON.stringify(Object.fromEntries(raised)) });
    },
  });
}

/** Opens the dialog that forks a run after event `seq`. If `seq` is zero, the fork gets the files as they are now. */
export function fork(source, seq) {
  const isTask = source.kind === 'task';
  const idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join('-');
  dialog({
    title: `Fork ${oneLine(source.name)} ${seq ? `after event ${seq}` : 'as it is now'}`,
    body: [
      h('p.muted', 'The fork shares the log and the files up to there. ', isTask && 'Its command starts at once.'),
      field('Name', { name: 'name', placeholder: 'A new one' }),
      field('Model', { name: 'model', placeholder: 'The same, or PROVIDER/NAME' }),
      source.kind === 'conversation' && h('label.check', h('input', { type: 'checkbox', name: 'resume', checked: true }), 'Go on with the turn'),
    ],
    verb: 'Fork',
    async submit({ name, model, resume }) {
      const { ref, status } = toRun(await call('Fork', { source, seq, name: name.trim(), model: model.trim(), idempotencyKey }));
      if (resume && status.reason === 'Forked') await call('Resume', { run: ref }).catch((error) => toast(error.message, true));
      location.assign(runLink(ref));
    },
  });
}
