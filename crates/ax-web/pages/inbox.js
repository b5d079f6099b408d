// Every approval that waits.

import { call, repeat, toRun } from './api.js';
import { approval } from './approval.js';
import { h, update } from './dom.js';
import { count } from './format.js';
import { empty, failure, loading } from './parts.js';

export function inbox(root, signal) {
  const [list, more] = [h('.inbox', loading()), h('p.muted')];
  root.append(h('.page.narrow', h('h1', 'Inbox'), list, more));
  // A newcomer goes last, so that no button moves under the pointer.
  const order = new Map();

  async function refresh() {
    const { items = [], listed = 0 } = await call('Overview', { atespace: '*', onlyApprovals: true, pageSize: 50 }, signal);
    const runs = items.map(toRun).filter((run) => run.status.pendingApproval).reverse();
    const keyOf = (run) => `${run.ref.uid} ${run.status.pendingApproval.id}`;
    for (const run of runs) order.set(keyOf(run), order.get(keyOf(run)) ?? order.size);
    runs.sort((a, b) => order.get(keyOf(a)) - order.get(keyOf(b)));
    const nothing = empty('Nothing waits for you', 'When an agent asks before it runs a command or sends a request, that shows here.');
    update(list, runs.length ? runs.map((run) => approval(run, signal, { named: true })) : h('.card', nothing));
    update(more, listed > items.length && `${count(listed - items.length)} more wait behind these.`);
  }
  repeat(1000, signal, refresh, (error) => (error.passes && order.size) || update(list, failure(error)));
  return {};
}
