// The frame around every view: the bar, the routes, the keys and signing in.

import { connection, poll, repeat, token } from './api.js';
import { batchPage } from './batch.js';
import { h, icon, update } from './dom.js';
import { fleet } from './fleet.js';
import { count } from './format.js';
import { inbox } from './inbox.js';
import { capitalised, dialog, empty, field } from './parts.js';
import { current, here, link } from './route.js';
import { runPage } from './run.js';

const KEYS = [
  ['r', 'Runs'],
  ['i', 'Inbox'],
  ['/', 'Search the runs, the rows or the output'],
  ['j  k', 'Next and previous run, row or attempt'],
  ['←  →', 'Close and open a sub-agent'],
  ['f', 'Fork from the selected row'],
  ['?', 'These keys'],
];

const main = document.getElementById('view');
const bar = { approvals: 0, reachable: true };
/** The open view: its `path`, the controller that stops it, and its own `show(query)` and `keys`. */
let view;

function open(path, stop) {
  if (path.length === 0) return fleet(main, stop.signal);
  if (path[0] === 'inbox') return inbox(main, stop.signal);
  if (path[0] === 'run' && path.length === 4) {
    return runPage(main, stop.signal, { atespace: path[1], kind: path[2], name: path[3] });
  }
  if (path[0] === 'batch' && path.length === 3) return batchPage(main, stop.signal, { atespace: path[1], kind: 'task', name: path[2] });
  update(main, empty('There is no such page', h('a', { href: link([]) }, 'See all runs')));
  return {};
}

function navigate() {
  if (current().query.key) {
    token.offer(current().query.key);
    history.replaceState(null, '', here({ key: null }));
    view?.stop.abort();
  }
  const { path, query } = current();
  if (view?.path !== link(path) || view.stop.signal.aborted) {
    view?.stop.abort();
    main.replaceChildren();
    document.title = `${path.at(-1) ?? 'runs'} · ax`;
    const stop = new AbortController();
    view = { path: link(path), stop, ...open(path, stop) };
    repeat(2000, stop.signal, async () => {
      bar.approvals = (await poll('Overview', { atespace: '*' }, stop.signal)).approvals ?? 0;
      drawBar();
    });
  }
  view.show?.(query);
  drawBar();
}

function signIn({ message, hadToken }) {
  view.stop.abort();
  const onsubmit = (event) => {
    event.preventDefault();
    token.offer(new FormData(event.target).get('token').trim());
    navigate();
  };
  main.replaceChildren(h('form.sign-in.card', { onsubmit },
    h('h1', 'Sign in'),
    h('p', { class: hadToken ? 'problem' : 'muted' }, capitalised(message)),
    field('Token', { name: 'token', type: 'password', required: true, pattern: '\\s*[!-~]+\\s*' }),
    h('button.primary', 'Sign in'),
    h('p.muted', 'Or run ', h('code', 'ax trace'), ', which opens these pages as whoever the command line is.')));
  main.querySelector('input').focus();
  drawBar();
}

function signOut() {
  token.set(null);
  location.reload();
}

function switchTheme() {
  const system = matchMedia('(prefers-color-scheme: dark)').matches ? 'dark' : 'light';
  const theme = (document.documentElement.dataset.theme || system) === 'dark' ? 'light' : 'dark';
  document.documentElement.dataset.theme = theme === system ? '' : theme;
  localStorage.setItem('ax.theme', document.documentElement.dataset.theme);
}

function showKeys() {
  const row = ([keys, does]) => [h('dt', keys.split('  ').map((key) => h('kbd', key))), h('dd', does)];
  dialog({ title: 'Keys', body: h('dl.keys', KEYS.map(row)) });
}

function drawBar() {
  const inInbox = current().path[0] === 'inbox';
  update(document.getElementById('bar'),
    h('a.brand', { href: link([]) }, h('img', { src: 'ui/icon.svg', alt: '' }), 'ax'),
    h('nav', { 'aria-label': 'Main' },
      h('a', { href: link([]), 'aria-current': !inInbox && 'page' }, 'Runs'),
      h('a', { href: link(['inbox']), 'aria-current': inInbox && 'page' },
        'Inbox', bar.approvals > 0 && h('span.count.urgent', count(bar.approvals)))),
    h('span.offline', { role: 'status' }, bar.reachable !== true && `${capitalised(bar.reachable).replace(/\.$/, '')}. Trying again…`),
    h('button.quiet', { onclick: showKeys, 'aria-label': 'Keys', title: 'Keys' }, '?'),
    h('button.quiet', { onclick: switchTheme, 'aria-label': 'Light or dark', title: 'Light or dark' }, icon('theme')),
    token.get() && h('button.quiet', { onclick: signOut }, 'Sign out'));
}

addEventListener('keydown', (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
  if (event.target.closest('input, select, textarea, dialog')) {
    if (event.key === 'Escape' && !event.target.closest('dialog')) event.target.blur();
    return;
  }
  const keys = {
    r: () => location.assign(link([])),
    i: () => location.assign(link(['inbox'])),
    '/': () => [...main.querySelectorAll('input[type=search]')].find((input) => input.offsetParent)?.focus(),
    '?': showKeys,
    ...view.keys,
  };
  if (!Object.hasOwn(keys, event.key)) return;
  event.preventDefault();
  keys[event.key]();
});
addEventListener('hashchange', navigate);
addEventListener('reopen', () => {
  view.stop.abort();
  navigate();
});
// A tab that asks for a token goes on when another tab gets one.
addEventListener('storage', () => view.stop.signal.aborted && token.get() && navigate());
connection.addEventListener('unauthenticated', ({ detail }) => signIn(detail));
connection.addEventListener('reachable', ({ detail }) => {
  if (bar.reachable === detail) return;
  bar.reachable = detail;
  drawBar();
});
document.documentElement.dataset.theme = localStorage.getItem('ax.theme') ?? '';
navigate();
