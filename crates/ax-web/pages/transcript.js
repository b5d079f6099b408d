// Renders rows as running text, for reading.

import { stepBlocks } from './content.js';
import { h, icon } from './dom.js';
import { amount, duration, oneLine, plural } from './format.js';
import { here, runLink } from './route.js';

export const PAGE = 100;

/** Renders the first `limit` rows or, with `latest`, the last, and a link to more. */
export function transcript(log, steps, limit, latest) {
  const telling = steps.filter((step) => step.kind !== 'note');
  const hidden = telling.length - limit;
  const more = hidden > 0 && h('a.button.small', { key: 'more', href: here({ steps: limit + 5 * PAGE }) }, `Show more of ${plural(hidden, 'step')}`);
  const entry = (step) =>
    h('article.entry', { key: step.seq, class: `${step.kind} is-${step.state}` },
      h('a', { href: runLink(log.ref, { step: step.seq }) }, icon(step.kind), h('strong', oneLine(step.label)),
        h('span.muted', [step.tokens && `${amount(step.tokens)} tokens`, step.timed && step.end && duration(step.end - step.start)].filter(Boolean).join(' · '))),
      stepBlocks(step, log, true));
  return latest ? [more, telling.slice(-limit).map(entry)] : [telling.slice(0, limit).map(entry), more];
}
