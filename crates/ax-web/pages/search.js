// A search of a run's output, which the server does.

import { persist, sleep, stream } from './api.js';

const TYPING_MILLISECONDS = 150;
const MOST_MATCHES = 20_000;

export class Search {
  /** The matches so far, in order. Each has a `seq`, a `line` and an `excerpt`. */
  matches = [];
  /** Whether the output has been searched once, and whether that stopped early at too many matches. */
  isDone = false;
  isCut = false;
  error;
  #stop = new AbortController();
  #searched;
  #isBusy = false;

  /** `request` has the `text`, and any other field of a `SearchOutputRequest`. */
  constructor(log, request, changed) {
    Object.assign(this, { log, request, changed });
    this.signal = AbortSignal.any([log.signal, this.#stop.signal]);
    this.refresh();
  }

  stop() {
    this.#stop.abort();
  }

  /** Searches again if the run has printed more. */
  async refresh() {
    if (this.#isBusy) return;
    this.#isBusy = true;
    await sleep(TYPING_MILLISECONDS);
    while (this.#searched !== this.log.lastOutput && !this.isCut && !this.signal.aborted) {
      const began = performance.now();
      this.#searched = this.log.lastOutput;
      this.error = await persist(() => this.#run(), this.signal).catch((error) => error);
      this.isDone = true;
      if (!this.signal.aborted) this.changed();
      await sleep(Math.max(500, 3 * (performance.now() - began)));
    }
    this.#isBusy = false;
  }

  async #run() {
    const matches = [];
    if (!this.isDone) this.matches = matches;
    for await (const match of stream('SearchOutput', { run: this.log.ref, ...this.request }, this.signal)) {
      this.isCut = matches.length === MOST_MATCHES;
      if (this.isCut) break;
      matches.push(match);
      this.changed();
    }
    this.matches = matches;
  }
}
