// A run's log in the browser, kept up to date.

import { call, fromBase64, poll, shown, sleep, stream, toRun } from './api.js';
import { Printed } from './printed.js';
import { Rows } from './rows.js';

const OUTPUT_TYPES = ['output', 'output_stored', 'output_dropped'];

/** Fires `change` whenever it calls its `changed`. */
export class Log extends EventTarget {
  events = [];
  /** The run as `toRun` returns it, once it is known. */
  run;
  error;
  /** Whether the whole log has been read once. */
  loaded = false;
  /** The seq of the latest event that has output. */
  lastOutput = 0;
  #printed = new Map();
  #decoder = new TextDecoder();
  #stale = false;

  /** A `live` log keeps a connection open. Any other polls until its run has ended. */
  constructor(ref, signal, changed, { live } = {}) {
    super();
    Object.assign(this, { ref, signal, live });
    this.changed = () => {
      changed();
      this.dispatchEvent(new Event('change'));
    };
    this.rows = new Rows(ref);
    this.#follow();
  }

  get ended() {
    return ['Completed', 'Failed'].includes(this.run?.status.phase);
  }

  /** Returns what a tool call or a Sandbox's command has printed, or for '' what a Task's command has. */
  printed(call) {
    if (!this.#printed.has(call)) this.#printed.set(call, new Printed(this, call));
    return this.#printed.get(call);
  }

  async #follow() {
    while (!this.signal.aborted) {
      const attempt = new AbortController();
      const signal = AbortSignal.any([this.signal, attempt.signal]);
      document.addEventListener('visibilitychange', () => document.hidden && attempt.abort(), { signal });
      try {
        if (this.live && !this.run) this.#setRun(await call('Get', this.ref, signal));
        await this.#read('UNTIL_NOW', signal);
        if (this.live) await this.#read('UNTIL_ENDED', signal);
        if (this.ended && !this.live) return;
        // A run that has ended may yet be deleted, or be started again.
        while (this.ended && this.run.lastSeq <= this.events.length) {
          await sleep(1000);
          this.#setRun(await poll('Get', this.ref, signal));
        }
      } catch (error) {
        if (!signal.aborted) this.error = error;
        this.changed();
        if (!signal.aborted && !error.isTransient) return;
      } finally {
        attempt.abort();
      }
      await sleep(700);
      await shown();
    }
  }

  async #read(until, signal) {
    const request = { run: this.ref, after: this.events.length, until, deltas: until !== 'UNTIL_NOW' };
    // Stored output is fetched only where it is shown.
    request.fetchOutputAfter = Number.MAX_SAFE_INTEGER;
    // The server sends an unfinished reply again from its start, so the partial text is dropped.
    this.rows.dropDraft();
    for await (const { event, delta, end } of stream('Follow', request, signal)) {
      if (event) {
        this.#add(JSON.parse(event.json));
        if (request.deltas) this.#refresh();
      } else if (delta?.kind === 'KIND_TEXT') {
        this.rows.draft(this.#decoder.decode(fromBase64(delta.data), { stream: true }));
      } else if (end) {
        this.#setRun(end);
        this.loaded = true;
      }
      this.changed();
    }
  }

  #add(event) {
    const { seq, type, call = '' } = event;
    this.events.push(event);
    this.rows.add(event);
    if (OUTPUT_TYPES.includes(type)) this.printed(call).add(event);
    // A tool's short output is logged only as its result.
    if (type === 'tool_finished' && this.printed(call).end === 0) this.printed(call).add({ seq, text: event.output });
    if (OUTPUT_TYPES.includes(type) || type === 'tool_finished') this.lastOutput = seq;
    if (type === 'output_released') for (const printed of this.#printed.values()) printed.release(event.through);
    if (type === 'forked') this.printed('').addNote(seq, `The output above is that of ${event.source}, from which this run was forked.`);
    if (type === 'started') this.printed('').addNote(seq, 'The command started again.');
  }

  #setRun(resource) {
    if (resource.lastSeq < this.run?.lastSeq) return;
    this.run = toRun(resource);
    [this.ref, this.error] = [this.run.ref, null];
    this.changed();
  }

  /** Fetches the run's status again. The server derives it from the log, and that logic is not repeated here. */
  async #refresh() {
    if (this.#stale) return;
    this.#stale = true;
    while (this.run.lastSeq < this.events.length && !this.signal.aborted) {
      await sleep(100);
      try {
        this.#setRun(await call('Get', this.ref, this.signal));
      } catch {
        break;
      }
    }
    this.#stale = false;
  }
}
