// Shows a command's output, however long. Only the rows near those in sight are in the DOM, between two empty boxes
// that stand for the rest.

import { persist } from './api.js';
import { eachFrame, h, own, Tail, update } from './dom.js';
import { count, plural, size } from './format.js';
import { action, capitalised } from './parts.js';
import { drawRow } from './screen.js';
import { Search } from './search.js';

const ROW_HEIGHT = 18;
/** Browsers cannot scroll a much taller element. */
const TALLEST = 6_000_000;
/** How many rows are drawn to each side of those in sight. */
const REACH = 200;
/** Output within both these limits is shown without a scroll bar and tools. */
const SHORT = { rows: 16, bytes: 4000 };

/**
 * Returns an element with the output of a tool call or of a Sandbox's command, or without `call` that of a Task. It
 * starts at event `seq`, or else follows the end. `find` is a text to search for, and `onfind` is told when that changes.
 */
export function outputOf(log, { call = '', seq, find = '', onfind } = {}) {
  const printed = log.printed(call);
  if (call && printed.end <= SHORT.rows && printed.bytes <= SHORT.bytes && !printed.pieces.some((piece) => piece.isStored)) {
    return printed.bytes ? h('pre.output.screen', printed.render().rows.map((row) => drawRow(row, { find }))) : null;
  }
  const key = JSON.stringify([log.ref.uid, call, seq, !onfind && find]);
  return own('.pager', key, (element) => new Pager(element, printed, { seq, find, onfind }));
}

class Pager {
  #above = h('');
  #rows = h('.lines');
  #below = h('');
  #scroller = h('.screen', { tabindex: 0, role: 'log', 'aria-label': 'Output', 'aria-live': 'off' }, this.#above, this.#rows, this.#below);
  #tools = h('.tools');
  #tail = new Tail(this.#scroller, () => this.#changed());
  /** The places that are drawn, the height of each other place, and what the rows were drawn from. */
  #drawn = { from: 0, to: 0, scale: ROW_HEIGHT };
  /** A place to bring into sight. */
  #wanted;
  #search;
  /** The index of the match that is shown. */
  #chosen = -1;
  #problem;
  #isInSight = false;
  #isBusy = false;
  #isDue = false;
  #changed;

  constructor(element, printed, { seq, find, onfind }) {
    const stop = new AbortController();
    Object.assign(this, { printed, log: printed.log, seq, signal: AbortSignal.any([printed.log.signal, stop.signal]) });
    this.#changed = eachFrame(() => (element.isConnected ? this.#draw() : stop.abort()), this.signal);
    const oninput = () => {
      this.#find(this.input.value);
      onfind?.(this.input.value);
    };
    const onkeydown = (event) => {
      if (event.key === 'Enter') this.#step(event.shiftKey ? -1 : 1);
    };
    this.input = h('input', { type: 'search', placeholder: 'Search the output', 'aria-label': 'Search the output', value: find, oninput, onkeydown });
    element.append(h('.toolbar', this.input, this.#tools), this.#scroller);

    const sight = new IntersectionObserver((entries) => {
      this.#isInSight = entries.at(-1).isIntersecting;
      this.#changed();
    });
    const resizing = new ResizeObserver(this.#changed);
    for (const observer of [sight, resizing]) {
      observer.observe(this.#scroller);
      this.signal.addEventListener('abort', () => observer.disconnect());
    }
    this.signal.addEventListener('abort', () => this.#search?.stop());
    this.log.addEventListener('change', this.#changed, { signal: this.signal });
    if (seq) this.#goTo(printed.placeOf({ seq }));
    this.#find(find);
  }

  #find(text) {
    this.#search?.stop();
    this.#search = text.trim() ? new Search(this.log, { text, call: this.printed.call }, this.#changed) : null;
    this.#chosen = -1;
    this.#changed();
  }

  #step(by) {
    const { length } = this.#search?.matches ?? [];
    if (length) this.#choose((this.#chosen + by + length) % length);
  }

  #choose(index) {
    this.#chosen = index;
    this.#goTo(this.printed.placeOf(this.#search.matches[index]));
  }

  /** Goes to the nearest stderr above the view, or from the first to the last. */
  #goToStderr() {
    const [{ stderrStarts }, { place }] = [this.printed, this.#position()];
    this.#goTo(stderrStarts.findLast((start) => start < place) ?? stderrStarts.at(-1));
  }

  #goTo(place) {
    this.#tail.check();
    [this.#wanted, this.#tail.following] = [place, place == null];
    this.#changed();
  }

  async #draw() {
    if (this.#chosen < 0 && this.#search && this.printed.end) {
      const { matches, isDone } = this.#search;
      const first = matches.findIndex((match) => match.seq >= (this.seq ?? 0));
      if (first >= 0 || (isDone && matches.length)) this.#choose(Math.max(0, first));
    }
    this.#search?.refresh();
    this.#drawTools();
    this.#isDue = this.#isBusy;
    if (this.#isBusy || !this.#isInSight) return;
    this.#isBusy = true;
    const report = (error) => {
      this.#problem = error;
      this.#drawTools();
    };
    await persist(() => this.#drawRows(), this.signal, report).then(() => report(null), report);
    this.#isBusy = false;
    if (this.#isDue) this.#changed();
  }

  async #drawRows() {
    const { printed } = this;
    if (printed.end === 0) return update(this.#rows, h('.line.note', this.log.ended ? 'It printed nothing.' : 'It has printed nothing yet.'));
    const match = this.#search?.matches[this.#chosen];
    const [find, marked] = [this.#search?.request.text, match && printed.placeOf(match)];
    const look = JSON.stringify([find, marked]);
    this.#tail.check();
    let { from, to, screen } = this.#drawn;
    const { version } = printed;
    if (this.#needsOtherRows() || look !== this.#drawn.look) {
      const { place } = this.#position();
      // A progress bar's many lines become a few rows, so it may take more of them to fill the view.
      for (let reach = REACH; reach <= REACH * 256; reach *= 4) {
        [from, to] = printed.around(place, reach);
        await printed.fetch(from, to, this.signal);
        screen = printed.render(from, to);
        if (to - from === printed.end || screen.rows.reduce((sum, row) => sum + 1 + row.length / 200, 0) > REACH * 0.9) break;
      }
    }

    this.#tail.check();
    const { place, offset } = this.#position();
    if (screen !== this.#drawn.screen) {
      update(this.#rows, screen.rows.map((row) => drawRow(row, { find, isChosen: row === screen.shownIn.get(marked) })));
    }
    const scale = Math.min(ROW_HEIGHT, TALLEST / printed.end);
    this.#drawn = { from, to, scale, screen, look, version, hasEnd: to >= printed.end };
    this.#scroller.style.setProperty('--digits', String(printed.newlines + 1).length);
    this.#above.style.height = `${Math.round(from * scale)}px`;
    this.#below.style.height = `${Math.round((printed.end - to) * scale)}px`;
    if (this.#tail.following) return this.#tail.keep();
    // The reader may have scrolled far away while the rows were fetched.
    if (place < from || place >= to) return this.#changed();
    const index = screen.rows.indexOf(screen.shownIn.get(place));
    const row = this.#rows.children[index < 0 ? Math.max(0, screen.rows.findLastIndex((row) => row.place <= place)) : index];
    this.#tail.scrollTo((row ?? this.#rows).offsetTop - offset);
    this.#wanted = null;
  }

  #needsOtherRows() {
    const { from, to, hasEnd, version } = this.#drawn;
    const { scrollTop, clientHeight } = this.#scroller;
    const isStale = version !== this.printed.version;
    if (this.#tail.following) return isStale || !hasEnd;
    return this.#wanted != null || (hasEnd && isStale)
      || (from > 0 && scrollTop < this.#rows.offsetTop + clientHeight)
      || (to < this.printed.end && scrollTop + 2 * clientHeight > this.#below.offsetTop);
  }

  /** Returns the place that is to be in sight, and how far below the top of the view it is. */
  #position() {
    const { scrollTop, clientHeight } = this.#scroller;
    if (this.#tail.following) return { place: this.printed.end - 1 };
    if (this.#wanted != null) return { place: this.#wanted, offset: Math.round(clientHeight / 3) };
    const row = [...this.#rows.children].find((row) => row.offsetTop + row.offsetHeight > scrollTop);
    if (row && row.offsetTop < scrollTop + clientHeight) return { place: Number(row.dataset.place ?? 0), offset: row.offsetTop - scrollTop };
    const { to, scale } = this.#drawn;
    const place = row ? scrollTop / scale : to + (scrollTop - this.#below.offsetTop) / scale;
    return { place: Math.max(0, Math.min(this.printed.end - 1, Math.floor(place))), offset: 0 };
  }

  #drawTools() {
    const { matches, isDone, isCut, error } = this.#search ?? {};
    const problem = this.#problem ?? error;
    const total = matches && `${count(matches.length)}${isCut || !isDone ? '+' : ''}`;
    const found = matches && (matches.length ? `${count(this.#chosen + 1)} of ${total}` : isDone ? 'No match' : 'Searching…');
    const button = (title, text, onclick, disabled) => h('button.small', { key: title, 'aria-label': title, title, onclick, disabled }, text);
    update(this.#tools,
      matches && [button('Previous match', '↑', () => this.#step(-1), !matches.length), button('Next match', '↓', () => this.#step(1), !matches.length)],
      h('span', { key: 'status', role: 'status', class: problem ? 'problem' : 'muted' },
        problem ? capitalised(problem.message) : found ?? `${plural(this.printed.lines, 'line')}, ${size(this.printed.bytes)}`),
      this.printed.stderrStarts.length > 0 && button('Go back to stderr', '↑ stderr', () => this.#goToStderr()),
      button('Go to the start', 'Start', () => this.#goTo(0)),
      button('Follow the end', 'End', () => this.#goTo(null), this.#tail.following),
      action('button.small', 'Download', () => this.#download()));
  }

  async #download() {
    const href = URL.createObjectURL(await this.printed.toBlob(this.log.signal));
    h('a', { href, download: `${[this.log.ref.name, this.printed.call].filter(Boolean).join('-')}.log` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
}
