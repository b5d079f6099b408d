// The difference between two states of a workspace.

import { decode, stream } from './api.js';
import { h, own, update } from './dom.js';
import { revealed } from './format.js';
import { capitalised } from './parts.js';

const MAX_FILES = 200;
const MAX_LINES = 2000;
const OPEN_BY_DEFAULT = 8;

/** Returns an element that shows the diff for `request`. It is fetched again when `version` changes. */
export function changes(request, signal, { nothing = 'No file of the workspace changed.', version } = {}) {
  return own('.changes', JSON.stringify([request, version]), async (element) => {
    update(element, h('p.muted', 'Loading…'));
    try {
      const files = [];
      for await (const { change, patch, tooLarge } of stream('Diff', request, signal)) {
        // Replies that continue a long patch are skipped, because only its start is shown.
        if (change && files.push({ change, patch, tooLarge }) > MAX_FILES) break;
      }
      const rest = files.length > MAX_FILES && h('p.muted', 'More files changed; ', h('code', 'ax diff'), ' prints them all.');
      element.replaceChildren();
      update(element, files.length ? files.slice(0, MAX_FILES).map(file) : h('p.muted', nothing), rest);
    } catch (error) {
      update(element, h('p.problem', capitalised(error.message)));
    }
  });
}

function file({ change, patch, tooLarge }, index) {
  const all = decode(patch).replace(/\n$/, '').split('\n');
  const start = all.findIndex((line) => line.startsWith('@@'));
  const lines = start < 0 ? [] : all.slice(start);
  const counted = (sign) => lines.filter((line) => line[0] === sign).length;
  const state = !change.old ? 'added' : !change.new ? 'deleted' : null;
  const element = h('details.file', { open: index < OPEN_BY_DEFAULT },
    h('summary', h('code', revealed(decode(change.path))), state && h('span.chip', state),
      h('span.plus', `+${counted('+')}`), h('span.minus', `−${counted('-')}`)));
  const line = (text) => h('span', { class: { '+': 'plus', '-': 'minus', '@': 'hunk' }[text[0]] }, `${revealed(text.slice(0, 2000))}\n`);
  const cut = lines.length > MAX_LINES && h('span.hunk', 'The rest is left out; ax diff prints it.');
  const note = tooLarge ? 'Too large to compare.' : 'No lines of text differ.';
  const fill = () => element.append(lines.length ? h('pre.patch', lines.slice(0, MAX_LINES).map(line), cut) : h('p.muted', note));
  if (element.open) fill();
  else element.addEventListener('toggle', fill, { once: true });
  return element;
}
