// The card of a pending approval, which shows exactly what would happen and has the buttons that decide it. A card
// never changes its size by itself, so that nothing below it moves under the pointer.

import { call, sleep, stream, toRun } from './api.js';
import { argumentBlocks, requestBlocks } from './content.js';
import { h, icon, update } from './dom.js';
import { moment, oneLine } from './format.js';
import { action, block, failure, toast } from './parts.js';
import { runLink } from './route.js';

/** How many of the latest events are searched before the whole log is. */
const RECENT_EVENTS = 200;
/**
 * How many milliseconds the buttons are disabled after a card has appeared or moved. A click in that time was aimed at
 * something else.
 */
const SETTLE_MILLISECONDS = 700;
const MAX_NAME_CHARS = 160;
/** What has been typed for each question, so that a look at another page does not lose it. */
const drafts = new Map();

/** Returns a key that is unique to the run's pending question, even if an agent uses an id twice. */
export function questionKey({ ref, status: { pendingApproval: pending } }) {
  return pending && `${ref.uid} ${pending.id} ${pending.requestedAt}`;
}

export class ApprovalCard {
  element = h('article.card.question');
  /** `open` says whether the question can still be answered, and `answered` whether it was answered on this card. */
  open = true;
  answered = false;
  #buttons = h('fieldset.buttons');
  #outcome = h('p.outcome');
  #client = h('p.client');
  #timer;

  /** Fetches the run's question, and returns its card. With `named`, the card names its run. */
  static async load(run, signal, { named } = {}) {
    return new ApprovalCard(run, await findQuestion(run, run.status.pendingApproval.id, signal), named);
  }

  constructor(run, { question, tool, request, by }, named) {
    const { id, requestedAt } = run.status.pendingApproval;
    const name = `${by.kind}/${oneLine(by.name)}`;
    const what = shortened(request ? `${request.method} ${request.url}` : (tool?.name === 'bash' && tool.arguments.command) || question.question);
    const wantsInput = id.split('/').at(-1).startsWith('input:');
    const words = h('input', wantsInput
      ? { placeholder: 'Your answer', 'aria-label': 'Answer' }
      : { placeholder: 'A note for the agent. Enter denies with it', 'aria-label': 'Note for the agent' });
    // The id and the time tie the answer to the question that is shown, even if the run has asked another since.
    const decide = (done, answer) => async () => {
      if (wantsInput && !words.value.trim()) return words.focus();
      const comment = wantsInput || !answer.approved ? words.value : '';
      await call('Decide', { run: run.ref, id, requestedAt, comment, ...answer });
      this.answered = true;
      this.close(done);
      toast(`${done} for ${name}: ${what}`);
    };
    const withWords = wantsInput
      ? action('button.primary', 'Answer', decide('Answered', { approved: true }))
      : action('button', 'Deny', decide('Denied', { approved: false }));
    words.value = drafts.get(questionKey(run)) ?? '';
    words.addEventListener('input', () => drafts.set(questionKey(run), words.value));
    words.addEventListener('keydown', (event) => event.key === 'Enter' && !event.isComposing && words.value.trim() && withWords.click());
    update(this.#buttons, words, withWords, !wantsInput && [
      tool && by === run.ref && action('button', 'Always allow this tool', decide('Always allowed', { approved: true, always: true })),
      action('button.primary', 'Approve', decide('Approved', { approved: true })),
    ]);

    const isRequest = question.asker === 'request';
    const verb = tool ? ['wants to call ', h('code', oneLine(tool.name))] : isRequest ? 'wants to send a request' : 'asks';
    const who = named || by !== run.ref ? h('a', { href: runLink(by, { step: question.seq }) }, name) : 'The agent';
    update(this.element,
      h('header', icon('approval'), h('h2', who, ' ', verb), h('span.muted', named && `${by.atespace} · `, moment(requestedAt))),
      isRequest && this.#client,
      tool ? argumentBlocks(tool, 'code whole exact') : request ? requestBlocks(request) : block('', question.question, 'code whole exact'),
      h('footer', this.#buttons, this.#outcome));
    /** The sub-agent that holds the request, if the question is about one. */
    this.subAgent = isRequest && by !== run.ref && by;
    this.settle();
  }

  /** Disables the buttons for a moment. */
  settle() {
    this.#buttons.disabled = true;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => {
      this.#buttons.disabled = !this.open;
    }, SETTLE_MILLISECONDS);
  }

  /** Shows whether the request's client still waits, according to the run that holds the request. */
  show({ status: { pendingApproval: pending } }) {
    if (!this.open || !pending) return;
    this.#client.classList.toggle('gone', Boolean(pending.clientGone));
    this.#client.textContent = pending.clientGone
      ? 'Its client has gone. Your answer applies only if the same request comes again.'
      : 'Its client is waiting.';
  }

  /** Replaces the buttons with `outcome`. */
  close(outcome = 'Answered elsewhere, or withdrawn') {
    this.open = false;
    this.#buttons.disabled = true;
    this.element.classList.add('closed');
    this.#outcome.textContent = `${outcome}.`;
  }
}

/** Holds the one approval card of a run's page. It calls `changed` when the page must be drawn again. */
export class ApprovalSlot {
  #element = h('.asking', { key: 'approval', 'data-own': true });
  #key;
  #card;

  constructor(signal, changed) {
    Object.assign(this, { signal, changed });
    this.#element.addEventListener('pointerleave', changed);
  }

  /** Returns the card's element, or nothing while the run has no question. */
  draw(run) {
    const key = questionKey(run);
    if (key !== this.#key) {
      // The old card stays while the pointer is on it, so that a click cannot land on the next question.
      if (this.#card && !this.#card.answered && this.#element.matches(':hover')) {
        this.#card.close();
        return this.#element;
      }
      [this.#key, this.#card] = [key, null];
      this.#element.replaceChildren();
      if (key) this.#load(run, key);
    }
    if (!this.#card?.subAgent) this.#card?.show(run);
    return key && this.#element;
  }

  async #load(run, key) {
    const isCurrent = () => this.#key === key && !this.signal.aborted;
    const load = async () => {
      const card = this.#card ?? (await ApprovalCard.load(run, this.signal));
      if (!isCurrent()) return;
      if (card !== this.#card) this.#element.replaceChildren(card.element);
      this.#card = card;
      if (card.subAgent) card.show(toRun(await call('Get', card.subAgent, this.signal)));
      this.changed();
    };
    do {
      await load().catch((error) => isCurrent() && !this.#card && this.#element.replaceChildren(failure(error)));
      await sleep(1000);
    } while (isCurrent() && (!this.#card || this.#card.subAgent));
  }
}

function shortened(text = '') {
  const line = oneLine(text);
  return line.length > MAX_NAME_CHARS ? `${line.slice(0, MAX_NAME_CHARS)}…` : line;
}

/**
 * Finds the event that asked, the tool call or the request that it is about, and the run that asked (`by`), which may
 * be a sub-agent.
 */
async function findQuestion(run, id, signal) {
  let question, tool, request, child;
  for (const after of new Set([Math.max(0, run.lastSeq - RECENT_EVENTS), 0])) {
    for await (const { event: sent } of stream('Follow', { run: run.ref, after }, signal)) {
      if (!sent || sent.seq > run.lastSeq) continue;
      const event = JSON.parse(sent.json);
      if (event.type === 'approval_requested' && event.id === id) question = event;
      if (event.seq === run.status.pendingApproval?.requestSeq) request = event;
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
  return { question, tool: question.asker === 'tool' && tool, request: request?.seq === question.seq + 1 && request, by: run.ref };
}
