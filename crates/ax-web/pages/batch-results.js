// A batch's results in the browser, kept up to date. All rows are read once, and after that only those that changed.

import { poll, repeat, stream, toRun } from './api.js';
import { isFinished, summarise } from './batch-scores.js';

/** The most unfinished attempts that are read again each second. */
const MOST_WATCHED = 1000;
/** How many attempts that have not started are read again each second, at least. */
const LOOK_AHEAD = 32;
/** While a large batch loads, it is added up again this often. */
const REDRAW_MILLISECONDS = 500;

export class Results {
  /** The batch as `toRun` returns it, once it is known. */
  run;
  error;
  /** Whether every row has been read. Until then the totals are of a part. */
  loaded = false;
  /** What `summarise` returns. It is a new object whenever a row has changed. */
  table = summarise([]);
  #rows = [];
  /** The places of the rows that the log says have changed, or null if any may have. */
  #stale = null;

  constructor(ref, signal, changed) {
    Object.assign(this, { ref, signal, changed });
    repeat(1000, signal, () => this.#refresh(), (error) => {
      this.error = error;
      // The batch was deleted. Another may take its name.
      if (error.code === 'NotFound') [this.ref, this.run, this.#rows, this.#stale, this.table, this.loaded] = [ref, null, [], null, summarise([]), false];
      changed();
    });
  }

  get ended() {
    return ['Completed', 'Failed'].includes(this.run?.status.phase);
  }

  async #refresh() {
    this.run ??= toRun(await poll('Get', this.ref, this.signal));
    this.ref = this.run.ref;
    await this.#readLog();
    await (this.#stale ? this.#readChanged() : this.#readAll());
    [this.#stale, this.loaded, this.error] = [new Set(), true, null];
    this.changed();
  }

  /** Reads the batch's new events. Its older ones, which may be millions, are never read. */
  async #readLog() {
    for await (const { event, end } of stream('Follow', { run: this.ref, after: this.run.lastSeq }, this.signal)) {
      const { type, slot } = event ? JSON.parse(event.json) : {};
      if (type === 'attempt_ended') this.#stale?.add(slot);
      if (type === 'batch_planned') [this.#rows, this.loaded] = [[], false];
      if (type === 'batch_planned' || type === 'ended') this.#stale = null;
      if (end) this.run = toRun(end);
    }
  }

  async #readAll() {
    let [slot, drawn] = [0, performance.now()];
    for await (const json of this.#fetch([])) {
      this.#rows[slot++] = JSON.parse(json);
      if (this.loaded || performance.now() - drawn < REDRAW_MILLISECONDS) continue;
      this.table = summarise(this.#rows);
      this.changed();
      drawn = performance.now();
    }
    this.#rows.length = slot;
    this.table = summarise(this.#rows);
  }

  async #readChanged() {
    const slots = [...new Set([...this.#stale, ...this.#watched()])].sort((a, b) => a - b);
    if (slots.length === 0) return;
    const rows = [];
    for await (const json of this.#fetch(slots)) rows.push(JSON.parse(json));
    if (JSON.stringify(rows) === JSON.stringify(slots.map((slot) => this.#rows[slot]))) return;
    for (const [index, row] of rows.entries()) this.#rows[slots[index]] = row;
    this.table = summarise(this.#rows);
  }

  /** Returns the attempts that are under way and those that start next, since the batch's log says nothing of a start. */
  #watched() {
    const slots = [];
    for (let slot = 0, ahead = LOOK_AHEAD; !this.ended && slot < this.#rows.length && ahead > 0 && slots.length < MOST_WATCHED; slot++) {
      if (isFinished(this.#rows[slot])) continue;
      slots.push(slot);
      ahead += this.#rows[slot].task ? 1 : -1;
    }
    return slots;
  }

  async *#fetch(slots) {
    for await (const { itemsJson = [] } of stream('Results', { run: this.ref, slots }, this.signal)) yield* itemsJson;
  }
}
