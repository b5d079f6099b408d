// The buttons that act on a run: resume, suspend, cancel and fork.

import { call } from './api.js';
import { h } from './dom.js';
import { fork } from './fork.js';
import { oneLine } from './format.js';
import { action, dialog, field } from './parts.js';

export function runActions(log) {
  const { ref, status, spec } = log.run;
  const ended = ['Completed', 'Failed', 'Terminating'].includes(status.phase);
  const resumable = status.phase === 'Suspended' && !['AwaitingApproval', 'Scheduled'].includes(status.reason);
  const resume = () => (status.reason === 'BudgetExceeded' ? raiseBudget(ref, spec.budget) : call('Resume', { run: ref }));
  return [
    resumable && action('button.primary', 'Resume', resume),
    !ended && ref.kind !== 'conversation' && !spec.suspend && !(resumable && ref.kind === 'sandbox') && action('button', 'Suspend', () => call('Suspend', ref)),
    !ended && action('button', 'Cancel', () => cancel(ref, spec)),
    !status.progress && action('button', 'Fork', () => fork(log, 0)),
  ];
}

function cancel(ref, { schedule }) {
  dialog({
    title: `Cancel ${oneLine(ref.name)}?`,
    body: h('p', 'It stops now, with all that it started. ', schedule && 'Its schedule ends too. ', 'Its log and its files are kept.'),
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
