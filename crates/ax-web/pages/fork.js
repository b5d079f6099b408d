// The dialog that forks a run. It shows what the fork would do first, so that nothing runs by surprise.

import { call, toRun } from './api.js';
import { argumentBlocks } from './content.js';
import { h } from './dom.js';
import { commandLine, oneLine } from './format.js';
import { block, dialog, field, toast } from './parts.js';
import { runLink } from './route.js';

/** Opens the dialog that forks a run after event `seq`. If `seq` is zero, the fork gets the files as they are now. */
export function fork(log, seq) {
  const source = log.ref;
  const events = log.events.slice(0, seq || undefined);
  const kind = { conversation: ofConversation, task: ofTask, sandbox: ofSandbox }[source.kind](events);
  const idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join('-');
  dialog({
    title: `Fork ${oneLine(source.name)} ${seq ? `after event ${seq}` : 'as it is now'}`,
    body: [
      h('p.muted', 'The fork shares the log and the files up to there.'),
      field('Name', { name: 'name', placeholder: 'A new one' }),
      kind.body,
      field('Model', { name: 'model', placeholder: 'The same, or PROVIDER/NAME' }),
    ],
    verb: 'Fork',
    async submit(values) {
      const request = { source, seq, name: values.name.trim(), model: values.model.trim(), idempotencyKey, ...kind.request?.(values) };
      const run = toRun(await call('Fork', request));
      await kind.start?.(run, values, idempotencyKey).catch((error) => toast(`The fork was made, but did not start: ${error.message}`, true));
      location.assign(runLink(run.ref));
    },
  });
}

const choice = (value, title, checked) => h('label.check', h('input', { type: 'radio', name: 'next', value, checked, required: true }), title);

/** Renders a box of text that belongs to the choice `value`. Typing in it makes that choice. */
function wordsFor(value, attributes) {
  const oninput = ({ target }) => {
    target.form.querySelector(`[name=next][value=${value}]`).checked = true;
  };
  return h('textarea', { name: 'words', rows: 2, oninput, ...attributes });
}

function required(words, what) {
  if (!words.trim()) throw new Error(`Write the ${what}, or make another choice.`);
  return words;
}

const ofSandbox = () => ({ body: h('p.muted', 'It runs nothing until it gets a command.') });

function ofTask(events) {
  const { command, recovery } = events.findLast((event) => event.spec).spec;
  return {
    body: [
      block('It starts this command at once', commandLine(command), 'code exact'),
      h('p.muted', recovery === 'replay'
        ? 'The command starts over on its first files and gets the model’s recorded replies, so it does again what they asked for.'
        : 'The command starts over, on the files that it had made by then.'),
      h('fieldset.choices', choice('same', 'Run it', true), choice('other', 'Drop it, and run another command on those files'),
        wordsFor('other', { 'aria-label': 'Command', placeholder: 'A line for sh -c' })),
    ],
    request: ({ next, words }) => next === 'other' && { command: ['sh', '-c', required(words, 'command')] },
  };
}

function ofConversation(events) {
  const turn = events.findLast((event) => ['turn_started', 'turn_ended'].includes(event.type));
  const isOpen = turn?.type === 'turn_started';
  const pending = isOpen ? pendingCalls(events.slice(turn.seq)) : [];
  const asks = events.findLast((event) => event.type !== 'request_held').type === 'approval_requested';
  const them = pending.length > 1 ? 'them' : 'it';
  const choices = pending.length
    ? [choice('drop', `Drop ${them}, and let the model go on`), choice('run', asks ? 'Ask me again' : `Run ${them}, or ask first if that is needed`, asks)]
    : [isOpen && choice('drop', 'Go on with the turn', true)];
  return {
    body: [
      pending.map((call) => h('section.pending', h('h3', 'Pending: a call of ', h('code', oneLine(call.name))), argumentBlocks(call, 'code exact'))),
      h('fieldset.choices', choices, !asks && choice('wait', 'Start nothing yet', !isOpen),
        choice('instruct', pending.length ? `Drop ${them}, and give a new instruction` : 'Give a new instruction'),
        wordsFor('instruct', { 'aria-label': 'New instruction' }),
        h('label.check', h('input', { type: 'checkbox', name: 'approveAll' }), 'Approve the tool calls of the new instruction without asking')),
    ],
    request({ next, words }) {
      if (next === 'instruct') required(words, 'instruction');
      // A running source may ask for a call after this dialog has opened, so only a call that was shown is kept.
      return { dropPending: !(pending.length && ['run', 'wait'].includes(next)) };
    },
    async start({ ref, status }, { next, words, approveAll }, idempotencyKey) {
      const { atespace, name: conversation } = ref;
      if (next === 'instruct') await call('StartTurn', { atespace, conversation, inputs: [{ text: words }], approveAll: Boolean(approveAll), idempotencyKey });
      else if (next !== 'wait' && status.reason === 'Forked') await call('Resume', { run: ref });
    },
  };
}

/** Returns the calls of the turn's latest reply that have neither started nor been refused. */
function pendingCalls(events) {
  const index = events.findLastIndex((event) => event.type === 'model_replied');
  const later = events.slice(index + 1);
  const isSettled = ({ id }) => later.some((event) => event.call === id || (event.id === id && event.approved === false));
  return (events[index]?.messages ?? []).filter((part) => part.type === 'tool_call' && !isSettled(part));
}
