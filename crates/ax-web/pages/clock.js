// Measures how long a run has worked, as opposed to how long it has existed.

/** After these events, the log says nothing of what went on since the event before. */
const BREAKS = ['forked', 'imported', 'interrupted'];

/**
 * Keeps two times for each event, in milliseconds since the log's start. `awake` leaves out the waits, such as a
 * suspension or a question. `busy` also leaves out the time in which nothing ran, such as that between two turns.
 */
export class Clock {
  #readings = [{ awake: 0, busy: 0 }];
  #time;
  #runs = { awake: false, busy: false };

  /** Advances to `event`, and returns the last time at which the run was known to be as before. */
  advance(event) {
    const time = Date.parse(event.time);
    const known = BREAKS.includes(event.type) ? this.#time : time;
    this.#readings.push({ awake: this.now('awake', known), busy: this.now('busy', known) });
    this.#time = time;
    return known;
  }

  /** Sets which of the two times run from the latest event on. */
  set(runs) {
    this.#runs = runs;
  }

  /** The latest event. */
  get seq() {
    return this.#readings.length - 1;
  }

  at(seq, which) {
    return this.#readings[seq][which];
  }

  now(which, time = Date.now()) {
    return this.#readings.at(-1)[which] + (this.#runs[which] ? Math.max(0, time - this.#time) : 0);
  }
}
