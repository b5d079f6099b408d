// Folds events into the rows of the timeline. An event that starts something and the event with its result make one
// row.

import { decode } from './api.js';
import { Clock } from './clock.js';
import { agentName, commandLine, moment, sentence, size, tokens } from './format.js';
import { replyText } from './proxied.js';

/** The most output events that one row holds. */
const MAX_OUTPUT = 50;

export const textOf = (data) => data.text ?? decode(data.base64);
const textIn = (messages = []) =>
  messages.filter((part) => part.type === 'text' && !part.internalOnly).map((part) => part.text).join('\n');
const callsOf = (messages = []) => messages.filter((part) => part.type === 'tool_call');

function mainArgument(call) {
  const given = call?.arguments;
  const main = given?.command ?? given?.path ?? given?.prompt;
  return typeof main === 'string' ? main : JSON.stringify(given) ?? '';
}

/** The events that do not end a wait. */
const ASIDES = ['charged', 'budget_lent', 'budget_shared', 'budget_inherited', 'updated', 'waiting'];

/**
 * The rows of one run. A row has a `kind`, a `label`, a line of `text`, its `events`, and a `state`: running, waiting,
 * ok, failed, stopped or cut. It starts at event `seq`, and its files are those after event `at`. If it can print, its
 * output is that of the call `callId`. Its `section` is the turn or the Task whose duration is the scale of its bar.
 */
export class Rows {
  list = [];
  clock = new Clock();
  #open = new Map();
  #calls = new Map();
  /** The rows of a Sandbox's commands, by id. A background process may print after its command has ended. */
  #commands = new Map();
  #event;
  /** When the rows that the current event ends were last known to run. */
  #endTime;
  #exitCode;
  #section;
  #model = '';
  #agent = '';
  #command = '';

  constructor(ref) {
    this.ref = ref;
  }

  add(event) {
    this.#event = event;
    const time = Date.parse(event.time);
    if (!this.#section || ['turn_started', 'forked', 'occurrence_started'].includes(event.type)) this.#section = { start: time };
    this.#section.end = time;
    this.#endTime = this.clock.advance(event);
    if (!ASIDES.includes(event.type)) this.#end('wait');
    if (event.files) for (const row of this.#open.values()) if (row.state === 'running') row.at = event.seq;
    if (Object.hasOwn(this.#handlers, event.type)) this.#handlers[event.type](event);
    else this.#note({ label: sentence(event.type), text: fields(event) });
    const open = [...this.#open.values()];
    const awake = !open.some((row) => row.state === 'waiting');
    this.clock.set({ awake, busy: awake && open.some((row) => !row.isBackground) });
  }

  /** Returns how many milliseconds a row has taken. A row of work leaves out the waits within it. */
  took(row) {
    if (['wait', 'approval'].includes(row.kind)) return (row.end ?? Date.now()) - row.start;
    return (row.until ? this.clock.at(row.until, 'awake') : this.clock.now('awake')) - this.clock.at(row.seq, 'awake');
  }

  draft(text) {
    const row = this.#open.get('model');
    if (row) row.text += text;
  }

  dropDraft() {
    const row = this.#open.get('model');
    if (row) row.text = '';
  }

  #note(fields) {
    const { seq, time } = this.#event;
    const start = Date.parse(time);
    const row = { kind: 'note', state: 'ok', seq, at: seq, start, end: start, events: [this.#event], ...fields };
    row.section = this.#section;
    row.text ??= '';
    this.list.push(row);
    return row;
  }

  /** Adds an event of output to its call's row. A Task's consecutive events of one stream share a row. */
  #print(event, label, text) {
    const owner = this.#commands.get(event.call) ?? this.#open.get(`tool ${event.call}`);
    if (event.call) return void owner?.events.push(event);
    const latest = this.list.at(-1);
    if (latest.kind !== 'output' || latest.label !== label || latest.events.length >= MAX_OUTPUT) {
      return void this.#note({ kind: 'output', label, text: text() });
    }
    latest.events.push(event);
    if (latest.text.length < 400 && event.type === 'output') latest.text += text();
    Object.assign(latest, { at: event.seq, end: Date.parse(event.time) });
  }

  #begin(key, fields) {
    this.#cut((open) => open === key);
    this.#open.set(key, this.#note({ state: 'running', end: null, timed: true, ...fields }));
  }

  /** Ends a row with the current event as its result. */
  #finish(key, fields) {
    this.#open.get(key)?.events.push(this.#event);
    return this.#end(key, { at: this.#event.seq, ...fields });
  }

  #end(key, fields) {
    const row = this.#open.get(key);
    this.#open.delete(key);
    return row && Object.assign(row, { state: 'ok', end: this.#endTime, until: this.#event.seq }, fields);
  }

  /** Ends the rows whose result will never come. */
  #cut(chosen) {
    for (const key of [...this.#open.keys()].filter(chosen)) this.#end(key, { state: 'cut' });
  }

  #conclude({ seq, reason, message }) {
    // A call that was refused has no event of its own. The turn's end says why.
    if (reason === 'ModelFailed') this.#finish('model', { state: 'failed', text: message });
    for (const key of ['turn', 'agent', 'command', 'frozen']) this.#end(key, { at: seq, ...(reason && { state: 'failed' }) });
    this.#cut(() => true);
    const text = message || (this.#exitCode ? `The command exited with code ${this.#exitCode}.` : '');
    this.#note(reason ? { kind: 'failed', label: sentence(reason), text, state: 'failed' } : { kind: 'done', label: 'Completed' });
  }

  /** Ends the rows of work that went on in another run, or on another server. */
  #inherit() {
    this.#end('turn');
    for (const key of [...this.#open.keys()]) this.#end(key, { state: 'cut', isInherited: true });
  }

  #wait(label, text) {
    this.#end('wait');
    this.#begin('wait', { kind: 'wait', label, text, state: 'waiting' });
  }

  /** Removes and returns the row of the files that were saved together with the current event, if there are any. */
  #takeSaved() {
    const { events: [{ type }], seq } = this.list.at(-1);
    return type === 'files_changed' && seq === this.#event.seq - 1 ? this.list.pop() : null;
  }

  #offer(label, offered = [], problems = []) {
    const text = (problems.length ? problems : offered.map(({ name }) => name)).join(problems.length ? '; ' : ', ');
    this.#note({ label, text, state: problems.length ? 'failed' : 'ok' });
  }

  #choose(agent) {
    this.#model = agent.model ?? '';
    this.#agent = agent.id ?? (agent.coding ? 'coding' : agent.kind);
  }

  #spent = ({ usage, costUSD }) => ({ usage, tokens: tokens(usage), costUSD });

  #handlers = {
    created: ({ spec }) => {
      this.#command = commandLine(spec?.command);
      this.#note({ label: 'Created' });
    },
    forked: (event) => {
      this.#inherit();
      if (event.agent) this.#choose(event.agent);
      if (event.spec) this.#command = commandLine(event.spec.command);
      const source = { ...this.ref, name: event.source };
      this.#note({ kind: 'fork', label: 'Forked', text: `from ${event.source} after event ${event.seq - 1}`, source });
    },
    imported: () => {
      this.#inherit();
      this.#note({ label: 'Imported' });
    },
    prepared: ({ image }) => this.#note({ label: 'Prepared', text: image ?? '' }),
    updated: () => this.#note({ label: 'Updated' }),
    charged: () => {},
    budget_lent: () => {},
    budget_shared: ({ holder }) => holder && this.#note({ label: 'Budget', text: `draws on ${holder.name}` }),
    budget_inherited: () => this.#note({ label: 'Budget', text: 'takes over the budget that it drew on' }),
    approval_used: () => {},
    request_held: () => this.list.at(-1).events.push(this.#event),
    request_waiting: ({ waiting }) => this.#note({ label: waiting ? 'Client is back' : 'Client has gone' }),
    request_repeated: () => {},
    waiting: ({ reason, message }) => {
      this.#end('frozen');
      this.#end('command', { state: 'stopped' });
      this.#wait(sentence(reason), message);
    },
    processes_stopped: () => this.#wait('Paused', 'Its processes are stopped.'),
    interrupted: () => {
      this.#cut((key) => /^(model|agent|command|frozen|disk|tool |request |step )/.test(key));
      this.#note({ kind: 'recovery', label: 'Recovered', text: 'The server stopped while the run was at work.' });
    },
    files_changed: ({ files }) => this.#note({ kind: 'file', label: 'Files saved', text: Object.keys(files).join(', ') }),
    snapshot_taken: ({ files }) => this.#note({ kind: 'file', label: 'Snapshot taken', text: Object.keys(files).join(', ') }),
    snapshot_failed: ({ message }) => this.#note({ kind: 'file', label: 'Files not saved', text: message, state: 'failed' }),
    output: (event) => this.#print(event, event.stream, () => textOf(event).slice(0, 400)),
    output_stored: (event) => this.#print(event, event.stream, () => 'More output'),
    output_dropped: (event) => this.#print(event, 'Output dropped', () => `${size(event.bytes)} past the run's limit`),
    output_released: () => {},
    egress: ({ verdict, method, host, port, path = '', reason, repeats }) => {
      const text = [method, `${host}:${port}${path}`, repeats && `(${repeats} more times)`, reason && `– ${reason}`];
      const state = verdict === 'allowed' ? 'ok' : 'failed';
      this.#note({ kind: 'egress', label: sentence(verdict), text: text.filter(Boolean).join(' '), state });
    },

    started: () => {
      if (this.ref.kind === 'sandbox') return void this.#note({ label: 'Started' });
      this.#end('command');
      this.#exitCode = null;
      this.#begin('command', { kind: 'command', label: 'Command', text: this.#command, command: this.#command, callId: '' });
    },
    exited: ({ exitCode }) => {
      this.#exitCode = exitCode;
      this.#finish('command', { exitCode, state: exitCode ? 'failed' : 'ok' });
    },
    frozen: ({ waiting }) => {
      const text = waiting ? 'It waits for an answer at its gateway.' : 'It is idle.';
      this.#begin('frozen', { kind: 'wait', label: 'Frozen', text, state: 'waiting' });
    },
    thawed: () => this.#finish('frozen'),
    memory_kept: () => this.#note({ label: 'Memory kept', text: 'Its command goes on where it stood.' }),
    memory_lost: ({ message }) => this.#note({ label: 'Memory lost', text: message, state: 'failed' }),
    ended: (event) => this.#conclude(event),
    occurrence_planned: ({ at }) => this.#wait('Scheduled', `until ${moment(at)}`),
    occurrence_started: ({ scheduledAt, missedSince }) => {
      const late = missedSince ? `, and for the times missed since ${moment(missedSince)}` : '';
      this.#note({ kind: 'step', label: 'Occurrence', text: `for ${moment(scheduledAt)}${late}` });
    },
    occurrence_ended: (event) => this.#conclude(event),
    disk_full: () => this.#begin('disk', { kind: 'wait', label: 'Disk full', text: 'It goes on once there is room.', state: 'waiting' }),
    disk_freed: () => this.#finish('disk'),
    batch_planned: ({ cases, parallel }) => {
      this.#command = `${cases} cases, ${parallel} at a time`;
      this.#note({ label: 'Batch planned', text: this.#command });
    },
    attempt_ended: ({ task, failed, score }) =>
      this.#note({ label: 'Attempt', text: score === undefined ? task : `${task} scored ${score}`, ...(failed && { state: 'failed' }) }),
    case_files_added: () => {},
    account_opened: () => {},
    account_drawn: () => {},
    account_closed: () => {},
    model_chosen: ({ model }) => this.#note({ label: 'Model chosen', text: model }),
    model_requested: ({ seq, model, method, url }) =>
      this.#begin(`request ${seq}`, { kind: 'model', label: model ?? 'Model', text: `${method} ${url}` }),
    model_answered: (event) => {
      const failed = event.error || event.reply?.status >= 400;
      const text = event.error || (failed ? `HTTP ${event.reply.status}` : replyText(event.reply));
      this.#finish(`request ${event.request}`, { ...this.#spent(event), state: failed ? 'failed' : 'ok', ...(text && { text }) });
    },
    request_sent: ({ seq, method, url }) => this.#begin(`request ${seq}`, { kind: 'egress', label: method, text: url }),
    request_answered: ({ request }) => this.#finish(`request ${request}`),
    child_created: ({ name, task, run }) =>
      this.#note({ kind: 'agent', label: name, text: `task/${task}`, child: { ...this.ref, kind: 'task', name: task, uid: run } }),

    command_started: ({ id, argv, script, background }) => {
      const command = script ?? commandLine(argv);
      const label = background ? 'Background' : 'Command';
      this.#begin(`sandbox ${id}`, { kind: 'command', label, text: command, command, callId: id, isBackground: background });
      this.#commands.set(id, this.list.at(-1));
    },
    command_finished: ({ id, end, exitCode = 0, unsaved }) => {
      if (this.#open.has(`sandbox ${id}`)) this.#takeSaved();
      const state = exitCode || unsaved || end !== 'exited' ? 'failed' : 'ok';
      this.#finish(`sandbox ${id}`, end === 'interrupted' ? { state: 'cut' } : { state, exitCode });
    },
    files_edited: (event) => {
      const seq = this.#takeSaved()?.seq ?? event.seq;
      this.#note({ kind: 'file', label: sentence(event.action), text: [event.path, event.to].filter(Boolean).join(' → '), seq });
    },
    rewind_requested: ({ id, to }) => this.#begin(`rewind ${id}`, { kind: 'recovery', label: 'Rewind', text: `to event ${to}` }),
    rewound: ({ id, to }) => this.#finish(`rewind ${id}`) ?? this.#note({ kind: 'recovery', label: 'Rewind', text: `to event ${to}` }),
    processes_lost: () => this.#note({ kind: 'recovery', label: 'Processes lost', text: 'What ran in the Sandbox is gone. Its files are kept.' }),
    extended: ({ until }) => this.#note({ label: 'Extended', text: `until ${moment(until)}` }),

    turn_started: ({ agent, inputs }) => {
      this.#cut(() => true);
      this.#choose(agent);
      this.#begin('turn', { kind: 'turn', label: 'Turn', text: textIn(inputs) });
    },
    turn_ended: (event) => this.#conclude(event),
    tools_listed: ({ tools, problems }) => this.#offer('Tools', tools, problems),
    skills_found: ({ skills, problems }) => this.#offer('Skills', skills, problems),
    model_called: () => this.#begin('model', { kind: 'model', label: this.#model.replace(/^\w+\//, '') }),
    model_replied: (event) => {
      const calls = callsOf(event.messages);
      for (const call of calls) this.#calls.set(call.id, call);
      const text = textIn(event.messages) || (calls.length ? `Calls ${calls.map((call) => call.name).join(', ')}` : '');
      this.#finish('model', { ...this.#spent(event), text });
    },
    compacted: (event) => this.#finish('model', { ...this.#spent(event), label: 'Summary', text: event.summary }),
    model_cut_off: (event) => this.#finish('model', { ...this.#spent(event), state: 'cut' }),
    context_exceeded: ({ error }) => this.#finish('model', { state: 'failed', text: error }),
    context_reduced: ({ error, omitted }) =>
      this.#finish('model', { state: 'failed', text: `${error} (left out next: ${omitted.replace('_', ' ')})` }),
    call_failed: ({ error }) => {
      const failed = { state: 'failed', text: error };
      // A call that broke off has already ended, with its charge.
      if (!this.#finish('model', failed) && !this.#finish('agent', failed)) this.#note({ label: 'Call failed', ...failed });
    },
    agent_called: () => this.#begin('agent', { kind: 'command', label: agentName(this.#agent) }),
    agent_returned: () => this.#finish('agent'),
    agent_output: ({ messages }) => {
      if (messages.every((part) => part.internalOnly)) return;
      this.#note({ kind: 'message', label: 'Message', text: textIn(messages) || messages.map((part) => sentence(part.type)).join(', ') });
    },
    approval_requested: ({ id, question }) =>
      this.#begin(`approval ${id}`, { kind: 'approval', label: 'Approval', text: question, state: 'waiting' }),
    approval_decided: ({ id, approved }) =>
      this.#finish(`approval ${id}`, approved ? { label: 'Approved' } : { label: 'Denied', state: 'failed' }),
    tool_started: ({ call: id }) => {
      const call = this.#calls.get(id);
      this.#begin(`tool ${id}`, { kind: 'tool', label: call?.name ?? 'Tool', text: mainArgument(call), call, callId: id });
    },
    tool_finished: ({ call: id, name, outcome, exitCode }) => {
      const state = { succeeded: exitCode ? 'failed' : 'ok', unknown: 'cut' }[outcome] ?? 'failed';
      const call = this.#calls.get(id);
      this.#finish(`tool ${id}`, { state, exitCode }) ??
        this.#finish(`child ${id}`, { state, callId: id }) ??
        this.#note({ kind: 'tool', label: name, text: mainArgument(call), call, callId: id, state, wasNotRun: true });
    },
    child_started: ({ call: id, agent, conversation, run, step }) => {
      const [call, child] = [this.#calls.get(id), { ...this.ref, name: conversation, uid: run }];
      this.#begin(`child ${id}`, { kind: 'agent', label: agentName(agent), text: step ?? mainArgument(call), call, child });
    },
    child_output: () => {},
    step_started: ({ name }) => this.#begin(`step ${name}`, { kind: 'step', label: 'Step', text: name }),
    step_finished: ({ name }) => this.#finish(`step ${name}`) ?? this.#note({ kind: 'step', label: 'Step', text: name }),
    sleep_started: ({ name }) => this.#begin('sleep', { kind: 'wait', label: 'Sleep', text: name, state: 'waiting' }),
    sleep_ended: () => this.#finish('sleep'),
  };
}

/** Returns an event's fields as one line, for an event that has no handler, such as one from a newer server. */
function fields({ seq, time, type, by, ...rest }) {
  const pairs = Object.entries(rest).map(([key, value]) => [key, typeof value === 'string' ? value : JSON.stringify(value)]);
  return pairs.length === 1 ? pairs[0][1] : pairs.map((pair) => pair.join(': ')).join(', ');
}
