// A run's log in the browser, kept up to date.

import { call, fromBase64, shown, sleep, stream, toRun } from './api.js';
import { Rows } from './rows.js';

const FETCHED_EVENTS = 8;

export class Log {
  events = [];
  /** The run as `toRun` returns it, once it is known. */
  run;
  error;
  /** Whether the whole log has been read once. */
  loaded = false;
  #decoder = new TextDecoder();
  #stale = false;

  /** A `live` log keeps a connection open. Any other polls until its run has ended. */
  constructor(ref, signal, changed, { live } = {}) {
    Object.assign(this, { ref, signal, changed, live });
    this.rows = new Rows(ref);
    this.#follow();
  }

  get ended() {
    return ['Completed', 'Failed'].includes(this.run?.status.phase);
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
        if (this.ended) return;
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
    // Of output that is too long for the log, only the end is fetched.
    request.fetchOutputAfter = Math.max(0, (this.run?.lastSeq ?? Number.MAX_SAFE_INTEGER) - FETCHED_EVENTS);
    // The server sends an unfinished reply again from its start, so the partial text is dropped.
    this.rows.dropDraft();
    for await (const { event, delta, end } of stream('Follow', request, signal)) {
      if (event) {
        this.events.push(JSON.parse(event.json));
        this.rows.add(this.events.at(-1));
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
