// What a Task's agent was told, what it answered and which tools it called, as read from its model calls.

import { call, persist } from './api.js';
import { argumentBlocks } from './content.js';
import { h, icon, own, update } from './dom.js';
import { oneLine, plural } from './format.js';
import { block, problem } from './parts.js';
import { runLink } from './route.js';

const STEPS_AT_ONCE = 200;
const SPEAKERS = { system: 'System', user: 'User', agent: 'Agent' };

/** Returns an element with the messages in `log`, which are fetched again after each reply. */
export function trajectoryOf(log) {
  const version = log.events.findLast((event) => event.type === 'model_answered')?.seq;
  if (!version) return h('p.muted', 'No model has answered it. Only the calls of a run with ', h('code', '--model'), ' are recorded.');
  return own('.trajectory', log.ref.uid, (element) => new Trajectory(element, log, version), version);
}

class Trajectory {
  #wanted;
  #fetched;
  #isFetching = false;
  #limit = STEPS_AT_ONCE;

  constructor(element, log, version) {
    Object.assign(this, { element, log });
    element.revise = (next) => this.#fetch(next);
    update(element, h('p.muted', 'Loading…'));
    this.#fetch(version);
  }

  async #fetch(version) {
    this.#wanted = version;
    if (this.#isFetching || this.#fetched === version) return;
    [this.#isFetching, this.#fetched] = [true, version];
    const { ref, signal } = this.log;
    const report = (error) => update(this.element, problem(error));
    await persist(() => call('Trajectory', { run: ref }, signal), signal, report).then(({ trajectory }) => this.#draw(trajectory), report);
    this.#isFetching = false;
    this.#fetch(this.#wanted);
  }

  #draw(trajectory) {
    if (!trajectory) return update(this.element, h('p.muted', 'Its model calls hold no message that ax can read.'));
    const threads = [trajectory, ...(trajectory.subagent_trajectories ?? [])];
    const steps = threads.flatMap(({ steps }, thread) => steps.map((step) => ({ ...step, thread })));
    const onclick = () => {
      this.#limit += 5 * STEPS_AT_ONCE;
      this.#draw(trajectory);
    };
    const failed = ({ seq, error }) => h('p.problem', h('a', { href: runLink(this.log.ref, { step: seq }) }, 'A call failed'), `: ${oneLine(error)}`);
    update(this.element,
      steps.slice(0, this.#limit).map((step) => drawStep(step, this.log.ref)),
      steps.length > this.#limit && h('button.small', { onclick }, `Show more of ${plural(steps.length - this.#limit, 'other message')}`),
      threads.flatMap(({ extra }) => extra?.failed_calls ?? []).slice(-5).map(failed));
  }
}

const textOf = (content) => (Array.isArray(content) ? content.map((part) => part.text ?? `[${part.source.media_type}]`).join('\n') : content);

function drawStep({ source, message, reasoning_content, tool_calls = [], observation, extra, thread, step_id }, ref) {
  const results = Map.groupBy(observation?.results ?? [], (result) => result.source_call_id);
  const resultsOf = (id) => results.get(id)?.map(({ content }) => block('Result', textOf(content) || '(empty)', 'code result'));
  const drawCall = (made) => h('.call', h('strong', icon('tool'), oneLine(made.function_name)), argumentBlocks(made), resultsOf(made.tool_call_id));
  return [
    thread > 0 && step_id === 1 && h('h3', `Another history of this agent, such as a sub-agent's (${thread})`),
    h('article.said', { class: source },
      h('a', { href: runLink(ref, { step: extra.seq }) }, h('strong', SPEAKERS[source]), extra.error && h('span.problem', ` ${oneLine(extra.error)}`)),
      block('', reasoning_content, 'prose muted'), block('', textOf(message), 'prose'), tool_calls.map(drawCall), resultsOf(undefined)),
  ];
}
