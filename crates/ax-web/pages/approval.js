// A pending approval: exactly what would happen, and the buttons that decide it.

import { call, stream, toRun } from './api.js';
import { argumentBlocks } from './content.js';
import { h, icon, own, update } from './dom.js';
import { moment, oneLine } from './format.js';
import { action, block, failure, toast } from './parts.js';
import { runLink } from './route.js';

/** How far back the log is read at first. */
const RECENT = 200;

export function approval(run, signal, { named } = {}) {
  const { id, requestedAt } = run.status.pendingApproval;
  return own('article.card.question', `${run.ref.uid} ${id} ${requestedAt}`, async (card) => {
    let asked;
    try {
      asked = await findQuestion(run, id, signal);
    } catch (error) {
      return update(card, failure(error));
    }
    const comment = h('input', { placeholder: 'A note for the agent, if you deny', 'aria-label': 'Note for the agent' });
    // The id ties the answer to what is shown, whatever the run asks by then.
    const decide = (approved, always) => async () => {
      await call('Decide', { run: run.ref, id, approved, always, comment: approved ? '' : comment.value });
      toast(approved ? 'Approved.' : 'Denied.');
      card.inert = true;
    };
    const { question, tool, by } = asked;
    const verb = tool ? ['wants to call ', h('code', oneLine(tool.name))] : question.asker === 'request' ? 'wants to send a request' : 'asks';
    const who = named || by !== run.ref ? h('a', { href: runLink(by, { step: question.seq }) }, `${by.kind}/${oneLine(by.name)}`) : 'The agent';
    const answer = h('input', { placeholder: 'Your answer', 'aria-label': 'Answer' });
    const send = async () => {
      if (!answer.value.trim()) return answer.focus();
      await call('Decide', { run: run.ref, id, approved: true, comment: answer.value });
      toast('Answered.');
      card.inert = true;
    };
    const wantsInput = id.split('/').at(-1).startsWith('input:');
    update(card,
      h('header', icon('approval'), h('h2', who, ' ', verb), h('span.muted', named && `${by.atespace} · `, moment(requestedAt))),
      tool ? argumentBlocks(tool, 'code whole') : block('', question.question, 'code whole'),
      wantsInput ? h('.buttons', answer, action('button.primary', 'Answer', send)) : h('.buttons', comment,
        action('button', 'Deny', decide(false)),
        tool && by === run.ref && action('button', 'Always allow this tool', decide(true, true)),
        action('button.primary', 'Approve', decide(true))));
  });
}

/** The event that asks, the tool call that it is about, and the run that it is `by`, which may be a sub-agent. */
async function findQuestion(run, id, signal) {
  let question, tool, child;
  for (const after of new Set([Math.max(0, run.lastSeq - RECENT), 0])) {
    for await (const { event: sent } of stream('Follow', { run: run.ref, after }, signal)) {
      if (!sent || sent.seq > run.lastSeq) continue;
      const event = JSON.parse(sent.json);
      if (event.type === 'approval_requested' && event.id === id) question = event;
      if (event.type === 'child_started' && id.startsWith(`${event.call}/`)) child = event;
      if (event.type === 'model_replied') tool = event.messages.find((part) => part.type === 'tool_call' && part.id === id) ?? tool;
    }
    if (question && { tool: tool ?? false, child: child ?? false }[question.asker] !== false) break;
  }
  if (question?.asker === 'child' && child) {
    const ref = { ...run.ref, name: child.conversation, uid: child.run };
    return findQuestion(toRun(await call('Get', ref, signal)), id.slice(child.call.length + 1), signal);
  }
  question ??= { question: run.status.pendingApproval?.action };
  return { question, tool: question.asker === 'tool' && tool, by: run.ref };
}
