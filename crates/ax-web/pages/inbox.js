// The inbox, which lists every pending approval. Cards are only ever added at the end. An answered card keeps its place
// until the user clears it, so that no button moves under the pointer.

import { call, repeat, toRun } from './api.js';
import { ApprovalCard, questionKey } from './approval.js';
import { h, update } from './dom.js';
import { count } from './format.js';
import { empty, failure, loading } from './parts.js';

const PAGE_SIZE = 50;

export function inbox(root, signal) {
  /** Each card that is shown, with its run, by the key of its question. */
  const shown = new Map();
  const [list, end] = [h('.inbox'), h('', loading())];
  const clear = h('button.small', { onclick: clearAnswered, disabled: true }, 'Clear answered');
  root.append(h('.page.narrow', h('.heading', h('h1', 'Inbox'), clear), list, end));

  function clearAnswered() {
    for (const { card } of shown.values()) {
      if (card.open) card.settle();
      else card.element.remove();
    }
    clear.disabled = true;
  }

  /** Fetches a run that is not on the list's first page, because it may still be waiting. */
  function lookUp(ref) {
    return call('Get', ref, signal).then(toRun, (error) => (error.isTransient ? Promise.reject(error) : null));
  }

  async function refresh() {
    const { items = [], listed = 0 } = await call('Overview', { atespace: '*', onlyApprovals: true, pageSize: PAGE_SIZE }, signal);
    const waiting = new Map(items.map(toRun).filter(questionKey).reverse().map((run) => [questionKey(run), run]));
    for (const [key, { card, ref }] of shown) {
      if (!card.open) {
        if (!card.element.isConnected && !waiting.has(key)) shown.delete(key);
        continue;
      }
      const run = waiting.get(key) ?? (await lookUp(ref));
      if (run && questionKey(run) === key) card.show(run);
      else if (card.open) card.close();
    }
    for (const [key, run] of waiting) {
      if (shown.has(key)) continue;
      // The card is loaded before it is shown, or it would grow and push down the cards after it.
      const card = await ApprovalCard.load(run, signal, { named: true });
      shown.set(key, { card, ref: run.ref });
      card.show(run);
      list.append(card.element);
    }
    const cards = [...shown.values()].map(({ card }) => card).filter((card) => card.element.isConnected);
    const behind = listed - cards.filter((card) => card.open).length;
    clear.disabled = cards.every((card) => card.open);
    const nothing = empty('Nothing waits for you', 'When an agent asks before it runs a command or sends a request, that shows here.');
    say(listed === 0 ? h('.card', nothing) : listed > items.length && behind > 0 && h('p.muted', `${count(behind)} more wait behind these.`));
  }

  /** Shows `content` below the cards. The area never shrinks, because that would scroll the page. */
  function say(content) {
    end.style.minHeight = `${end.offsetHeight}px`;
    update(end, content);
  }
  repeat(1000, signal, refresh, (error) => (error.isTransient && shown.size) || say(failure(error)));
  return {};
}
