// The inbox, which lists every pending approval. Cards are only ever added at the end. An answered card keeps its place
// until the user clears it, so that no button moves under the pointer.

import { poll, repeat, toRun } from './api.js';
import { ApprovalCard, questionKey } from './approval.js';
import { h, update } from './dom.js';
import { plural } from './format.js';
import { empty, failure, loading } from './parts.js';

/** How many open cards are shown before the user asks for more, and how many are fetched together. */
const CARDS_AT_ONCE = 100;
const FETCHED_TOGETHER = 10;

export function inbox(root, signal) {
  /** Each card that is shown, by the key of its question. */
  const shown = new Map();
  let limit = CARDS_AT_ONCE;
  const [list, end] = [h('.inbox'), h('', loading())];
  const clear = h('button.small', { onclick: clearAnswered, disabled: true }, 'Clear answered');
  root.append(h('.page.narrow', h('.heading', h('h1', 'Inbox'), clear), list, end));

  function clearAnswered() {
    for (const card of shown.values()) {
      if (card.open) card.settle();
      else card.element.remove();
    }
    clear.disabled = true;
  }

  /** Returns each run that has a question, by the key of the question, with the one that has waited longest first. */
  async function listWaiting() {
    const runs = [];
    let pageToken;
    do {
      const page = await poll('Overview', { atespace: '*', onlyApprovals: true, pageSize: 200, pageToken }, signal);
      runs.push(...(page.items ?? []).map(toRun).filter(questionKey));
      pageToken = page.nextPageToken;
    } while (pageToken);
    const askedAt = (run) => Date.parse(run.status.pendingApproval.requestedAt);
    return new Map(runs.reverse().sort((a, b) => askedAt(a) - askedAt(b)).map((run) => [questionKey(run), run]));
  }

  async function add(runs) {
    // A card is loaded before it is shown, or it would grow and push down the cards after it.
    const load = (run) => ApprovalCard.load(run, signal, { named: true }).catch((error) => (error.code === 'NotFound' ? null : Promise.reject(error)));
    for (const [index, card] of (await Promise.all(runs.map(load))).entries()) {
      if (!card) continue;
      shown.set(questionKey(runs[index]), card);
      card.show(runs[index]);
      list.append(card.element);
    }
  }

  async function refresh() {
    const waiting = await listWaiting();
    for (const [key, card] of shown) {
      if (waiting.has(key)) card.show(waiting.get(key));
      else if (card.open) card.close();
      else if (!card.element.isConnected) shown.delete(key);
    }
    const unseen = [...waiting.values()].filter((run) => !shown.has(questionKey(run)));
    const due = unseen.splice(0, Math.max(0, limit - (waiting.size - unseen.length)));
    while (due.length) await add(due.splice(0, FETCHED_TOGETHER));
    clear.disabled = [...shown.values()].every((card) => card.open || !card.element.isConnected);
    const onclick = () => {
      limit += CARDS_AT_ONCE;
    };
    const nothing = empty('Nothing waits for you', 'When an agent asks before it runs a command or sends a request, that shows here.');
    say(waiting.size === 0 ? h('.card', nothing) : unseen.length > 0 && h('button', { onclick }, `Show more of ${plural(unseen.length, 'newer question')}`));
  }

  /** Shows `content` below the cards. The area never shrinks, because that would scroll the page. */
  function say(content) {
    end.style.minHeight = `${end.offsetHeight}px`;
    update(end, content);
  }
  repeat(1000, signal, refresh, (error) => (error.isTransient && shown.size) || say(failure(error)));
  return {};
}
