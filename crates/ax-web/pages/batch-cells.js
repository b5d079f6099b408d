// How an attempt is shown wherever it appears: as a cell, in words, and as a link.

import { outcomeOf } from './batch-scores.js';
import { h } from './dom.js';
import { oneLine, sentence } from './format.js';
import { batchLink, here } from './route.js';

/** The title of each outcome, and what its cell says in the legend. Colour only repeats what a cell says. */
export const OUTCOMES = {
  passed: ['Passed', '1'],
  partial: ['Partial', '.5'],
  zero: ['0 or less', '0'],
  completed: ['Completed', '✓'],
  failed: ['Failed', '✕'],
  error: ['No score', '!'],
  running: ['Running', '…'],
  pending: ['Not started', ''],
};

const short = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 2, roundingMode: 'trunc' });

/** Formats a score in about three characters. It rounds towards zero, so that 0.999 does not look like a pass. */
function shortScore(score) {
  if (score !== 0 && Math.abs(score) < 0.01) return '~0';
  if (Math.abs(score) < 1) return String(Math.trunc(score * 100 + Math.sign(score) * 1e-9) / 100).replace('0.', '.');
  return Math.abs(score) >= 10 && Math.abs(score) < 1000 ? String(Math.trunc(score)) : short.format(score);
}

const toEven = new Intl.NumberFormat('en', { minimumFractionDigits: 3, maximumFractionDigits: 3, roundingMode: 'halfEven', useGrouping: false });

/** Formats three decimals as `ax results` does, which rounds an exact half to even. Only sixteenths can be such halves. */
export const decimals = (number) => (number == null ? '–' : Number.isInteger(16 * number) ? toEven.format(number) : number.toFixed(3));
export const withError = ({ mean, error }) => [h('strong', decimals(mean)), error != null && h('span.muted', ` ± ${decimals(error)}`)];

export const attemptId = (row) => `${row.index}.${row.attempt}`;
/** Returns the link that opens an attempt. `of` names its batch, if that is the one that this is compared with. */
export const attemptLink = (row, of) => here({ attempt: attemptId(row), of });

/** For the Task of an agent or a verifier in a batch, returns the link that opens its attempt on the batch's page. */
export function linkToAttempt({ ref, metadata: { labels = {} }, spec: { env = [] } }) {
  const name = labels.batch ?? labels['verifier-in'];
  const [index, attempt] = ['AX_INDEX', 'AX_ATTEMPT'].map((wanted) => env.findLast((variable) => variable.name === wanted)?.value);
  return name && index && attempt && batchLink({ ...ref, name }, { attempt: attemptId({ index, attempt }) });
}

export function findAttempt({ cases }, id = '') {
  const [index, attempt] = id.split('.').map(Number);
  return id ? cases.find((own) => own.index === index)?.rows[attempt - 1] : undefined;
}

/** Returns what an attempt's agent or verifier said about its failure. */
export const causeOf = (row) =>
  oneLine(row.error ?? (row.message || (row.phase === 'Failed' && row.exitCode != null ? `exit code ${row.exitCode}` : '')));

export const attemptName = (row) => `Case ${oneLine(row.id ?? String(row.index))}, attempt ${row.attempt}`;

export function describe(row) {
  const result = row.score == null ? OUTCOMES[outcomeOf(row)][0].toLowerCase() : `score ${row.score}`;
  return `${attemptName(row)}: ${result}${row.reason ? `, ${sentence(row.reason).toLowerCase()}` : ''}`;
}

/** Renders an attempt's cell, on the scale of `table`. A corner marks an agent that failed and was graded. */
export function cell(row, { low, high }, attributes) {
  const [outcome, level] = [outcomeOf(row), (row.score - low) / (high - low)];
  const scored = row.score != null;
  return h(attributes ? 'a.cell' : 'span.cell', {
    ...attributes,
    class: [`is-${outcome}`, scored && level === 1 && 'best', scored && row.phase === 'Failed' && 'marked', attributes?.class].filter(Boolean).join(' '),
    style: scored && `--level:${Math.round(100 * level)}%`,
    title: describe(row),
    'aria-label': describe(row),
  }, scored ? shortScore(row.score) : OUTCOMES[outcome][1]);
}
