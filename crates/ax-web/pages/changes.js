// The difference between two states of a run's files, with the files that git ignores.

import { decode, fromBase64, persist, stream } from './api.js';
import { h, own, update } from './dom.js';
import { count, plural, revealed, size } from './format.js';
import { problem } from './parts.js';

const FILES_AT_ONCE = 200;
const OPEN_BY_DEFAULT = 8;
/** A patch is cut to this many lines, and each line to this many characters, until the reader asks for all of it. */
const SHOWN = { lines: 2000, characters: 2000 };
const LONGEST_PATCH = 8 << 20;

/**
 * Returns an element that shows the diff for `request`. It is fetched again when `request.at` or `version` changes, and
 * what the reader has opened stays open. `volumes` are the other paths of the sandbox whose files may differ.
 */
export function changes(request, signal, { nothing = 'No file of the workspace changed.', version, volumes = [] } = {}) {
  const given = { request, version, volumes };
  const fill = (element) => {
    const view = new Changes(element, signal, nothing);
    element.revise = (next) => view.show(next);
    view.show(given);
  };
  return own('.changes', JSON.stringify({ ...request, at: null }), fill, given);
}

/** Returns the volumes that do not have the same snapshot after two events. Each side is a log and a seq. */
export function differingVolumes(...sides) {
  const [old, now] = sides.map(([log, seq]) => log.events.findLast((event) => event.files && event.seq <= seq)?.files ?? {});
  return Object.keys({ ...old, ...now }).filter((path) => old[path] !== now[path]);
}

class Changes {
  #given;
  #loading;
  #limit = FILES_AT_ONCE;
  #found;
  /** Whether each file or volume is open, and the files that are shown uncut. */
  #opened = new Map();
  #uncut = new Set();

  constructor(element, signal, nothing) {
    Object.assign(this, { element, signal, nothing });
    update(element, h('p.muted', 'Loading…'));
  }

  show(given) {
    if (JSON.stringify(given) === JSON.stringify(this.#given)) return;
    this.#given = given;
    this.#load();
  }

  async #load() {
    this.#loading?.abort();
    this.#loading = new AbortController();
    const signal = AbortSignal.any([this.signal, this.#loading.signal]);
    const report = (error) => signal.aborted || (error.isTransient && this.#found) || update(this.element, problem(error));
    try {
      this.#found = await persist(() => this.element.isConnected && fetchChanges(this.#given, this.#limit, signal), signal, report);
      if (this.#found) this.#draw();
    } catch (error) {
      report(error);
    }
  }

  #draw() {
    const { files, total, repositories, elsewhere } = this.#found;
    const showMore = () => {
      this.#limit += 5 * FILES_AT_ONCE;
      this.#load();
    };
    const volume = ({ workspace, total }) =>
      this.#foldable(workspace, false, [h('code', revealed(workspace)), h('span.muted', `${plural(total, 'file')}, ${workspace === '/' ? 'in the whole root' : 'outside the workspace'}`)],
        () => changes({ ...this.#given.request, workspace }, this.signal, { version: this.#given.version }));
    update(this.element,
      files.length ? files.map((file, index) => this.#drawFile(file, index)) : h('p.muted', this.nothing),
      total > files.length && h('button.small', { key: 'more', onclick: showMore }, `Show more of ${plural(total - files.length, 'other file')}`),
      repositories.map((top) => h('p.muted', 'Git’s own data in ', h('code', revealed(`${top}${top && '/'}.git`)), ' differs, as after a commit. It is not shown.')),
      elsewhere.map(volume));
  }

  #foldable(key, byDefault, summary, content) {
    if (!this.#opened.has(key)) this.#opened.set(key, byDefault);
    const open = this.#opened.get(key);
    const ontoggle = ({ target }) => {
      if (target.open === this.#opened.get(key)) return;
      this.#opened.set(key, target.open);
      this.#draw();
    };
    return h('details.file', { key, open, ontoggle }, h('summary', summary), open && content());
  }

  #drawFile(file, index) {
    const { path, lines, isCut } = file;
    const counted = (sign) => lines.filter((line) => line[0] === sign).length;
    const summary = [
      h('code', revealed(path)),
      facts(file).map((fact) => h('span.chip', fact)),
      lines.length > 0 && !isCut && [h('span.plus', `+${count(counted('+'))}`), h('span.minus', `−${count(counted('-'))}`)],
    ];
    return this.#foldable(path, index < OPEN_BY_DEFAULT, summary, () => (lines.length ? this.#drawPatch(file) : h('p.muted', withoutLines(file))));
  }

  #drawPatch({ path, lines, isCut }) {
    const limit = this.#uncut.has(path) ? { lines: Infinity, characters: Infinity } : SHOWN;
    const onclick = () => {
      this.#uncut.add(path);
      this.#draw();
    };
    const more = (number, noun) => number > 0 && h('button.small', { onclick }, `Show ${plural(number, `more ${noun}`)}`);
    const line = (text) =>
      h('span', { class: { '+': 'plus', '-': 'minus', '@': 'hunk' }[text[0]] },
        revealed(text.slice(0, limit.characters)), more(text.length - limit.characters, 'character'), '\n');
    return [
      h('pre.patch', lines.slice(0, limit.lines).map(line), more(lines.length - limit.lines, 'line')),
      isCut && h('p.muted', `This is the first ${size(LONGEST_PATCH)} of the patch. `, h('code', 'ax cp'), ' copies the file out.'),
    ];
  }
}

async function fetchChanges({ request, volumes }, limit, signal) {
  const files = [];
  let summary;
  for await (const reply of stream('Diff', { ...request, everything: true }, signal)) {
    summary ??= reply.summary;
    if (reply.change && files.length === limit) break;
    if (reply.change) files.push({ ...reply, path: decode(reply.change.path), text: '', bytes: 0, decoder: new TextDecoder() });
    const [file, piece] = [files.at(-1), fromBase64(reply.patch)];
    if (!file) continue;
    file.isCut = file.bytes >= LONGEST_PATCH;
    if (!file.isCut) [file.text, file.bytes] = [file.text + file.decoder.decode(piece, { stream: true }), file.bytes + piece.length];
  }
  const elsewhere = [];
  for (const workspace of volumes.filter((volume) => volume !== summary.workspace)) {
    for await (const { summary } of stream('Diff', { ...request, workspace, everything: true, namesOnly: true }, signal)) {
      if (summary.files) elsewhere.push({ workspace, total: summary.files });
      break;
    }
  }
  const parsed = ({ text, ...file }) => {
    const start = text.search(/^@@/m);
    const isBinary = start < 0 && text.includes('\nGIT binary patch\n');
    return { ...file, isBinary, lines: start < 0 ? [] : text.slice(start).replace(/\n$/, '').split('\n') };
  };
  return { files: files.map(parsed), total: summary.files ?? 0, repositories: (summary.repositories ?? []).map(decode), elsewhere };
}

function facts({ change: { old, new: now }, ignored, oldMode = 0, newMode = 0, isBinary, tooLarge }) {
  const sizes = [old, now].filter(Boolean).map((version) => size(version.size)).join(' → ');
  const octal = (mode) => mode.toString(8).padStart(3, '0');
  return [
    !old ? 'added' : !now && 'deleted',
    ignored && 'ignored by git',
    (old?.target || now?.target) && 'link',
    old?.digest && now?.digest && oldMode !== newMode && `mode ${octal(oldMode)} → ${octal(newMode)}`,
    isBinary && `binary, ${sizes}`,
    tooLarge && sizes,
  ].filter(Boolean);
}

function withoutLines({ change, isBinary, tooLarge }) {
  if (change.old?.digest === change.new?.digest) return 'Only its permissions changed.';
  if (tooLarge) return 'It is too large to compare.';
  return isBinary ? 'It is not text, so it has no lines to compare.' : 'It is empty.';
}
