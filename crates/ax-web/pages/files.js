// A run's files as they were after an event.

import { decode, fromBase64, persist, stream, toBase64 } from './api.js';
import { h, icon, own, update } from './dom.js';
import { count, revealed, size } from './format.js';
import { block, problem } from './parts.js';
import { here } from './route.js';

const MAX_ENTRIES = 1000;
const MAX_BYTES = 256 << 10;

/** Renders the file or the folder at `query.path`, which is a folder if it is empty or ends with a slash. */
export function files(log, at, query, rowId, signal) {
  const path = query.path ?? '';
  const to = (path) => here({ step: rowId, path });
  const parts = path.match(/[^/]*\/|[^/]+/g) ?? [];
  const crumb = (part, index) => h('a', { href: to(parts.slice(0, index + 1).join('')) }, revealed(part));
  const request = { run: log.ref, at, path: toBase64(new TextEncoder().encode(path)) };
  return [
    h('p.muted', `The files after event ${at}, which `, h('code', `--at ${at}`), ' gives on the command line.'),
    h('nav.crumbs', { 'aria-label': 'Path' }, h('a', { href: to('') }, 'workspace/'), parts.map(crumb)),
    own('', JSON.stringify(request), async (element) => {
      const read = () => (/(^|\/)$/.test(path) ? folder(request, signal, (name) => to(path + name)) : file(request, signal));
      update(element, h('p.muted', 'Loading…'));
      update(element, await persist(() => element.isConnected && read(), signal, (error) => update(element, problem(error))).catch(problem));
    }),
  ];
}

async function folder(request, signal, href) {
  const items = [];
  for await (const item of stream('ReadFiles', { ...request, listing: true }, signal)) {
    if (items.push(item) > MAX_ENTRIES) break;
  }
  if (items.length === 0) return h('p.muted', 'This folder is empty.');
  const isFolder = (item) => item.kind === 'KIND_FOLDER';
  const entry = (item) => {
    const name = decode(item.path) + (isFolder(item) ? '/' : '');
    const aside = item.kind === 'KIND_LINK' ? `→ ${revealed(decode(item.data))}` : !isFolder(item) && size(item.position);
    return h('a', { href: href(name) }, icon(isFolder(item) ? 'folder' : 'file'), h('span', revealed(name)), h('span.muted', aside));
  };
  return [
    h('.listing', items.slice(0, MAX_ENTRIES).sort((a, b) => isFolder(b) - isFolder(a)).map(entry)),
    items.length > MAX_ENTRIES && h('p.muted', `Only the first ${count(MAX_ENTRIES)} are shown.`),
  ];
}

async function file(request, signal) {
  let bytes, whole;
  for await (const { kind, position = 0, data } of stream('ReadFiles', request, signal)) {
    if (kind === 'KIND_LINK') return block('A link to', decode(data));
    if (kind === 'KIND_FOLDER') return h('p.muted', 'At this event it is a folder.');
    if (kind === 'KIND_FILE') [bytes, whole] = [new Uint8Array(Math.min(position, MAX_BYTES)), position];
    else if (position < bytes.length) bytes.set(fromBase64(data).subarray(0, bytes.length - position), position);
    else break;
  }
  const copy = [h('code', `ax cp --at ${request.at}`), ' copies it out.'];
  if (bytes.includes(0)) return h('p.muted', `A binary file of ${size(whole)}. `, copy);
  return [
    block('', new TextDecoder().decode(bytes).replaceAll('\r\n', '\n'), 'code whole') ?? h('p.muted', 'This file is empty.'),
    whole > MAX_BYTES && h('p.muted', `This is the start of ${size(whole)}. `, copy),
  ];
}
