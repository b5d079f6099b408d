// A terminal on a throwaway copy of a run's files after an event, as `ax ssh --at` gives.

import { token } from './api.js';
import { h, update } from './dom.js';
import { oneLine } from './format.js';
import { action, capitalised } from './parts.js';

/** How many pieces of input may wait for the shell to take them, and how large each is. */
const INPUT_WINDOW = 8;
const PIECE_BYTES = 16 << 10;

const OPTIONS = {
  fontFamily: 'ui-monospace, SFMono-Regular, Menlo, Consolas, "DejaVu Sans Mono", monospace',
  fontSize: 13,
  scrollback: 10_000,
  cursorBlink: true,
  theme: { background: '#0f1116', foreground: '#e2e5eb' },
  // What a program prints is text, even if it asks to be a link.
  linkHandler: { activate() {} },
};

export const terminalButton = (run, at) => action('button.small', 'Open terminal', () => openTerminal(run, at));

async function openTerminal(run, at) {
  const [{ Terminal }, { FitAddon }] = await Promise.all([import('./vendor/xterm.js'), import('./vendor/xterm-fit.js')]);
  const [terminal, fit, closed] = [new Terminal(OPTIONS), new FitAddon(), new AbortController()];
  const [screen, state] = [h('.glass'), h('p', { role: 'status' }, 'Starting a copy…')];
  const close = h('button', { onclick: () => dialog.close() }, 'Close');
  const dialog = h('dialog.terminal-window', { 'aria-label': 'Terminal' },
    h('header', h('h2', `${run.kind}/${oneLine(run.name)} after event ${at}`), close, state), h('.frame', screen));
  document.body.append(dialog);
  dialog.showModal();
  terminal.loadAddon(fit);
  terminal.open(screen);
  // With a selection, Ctrl-C copies.
  terminal.attachCustomKeyEventHandler(({ ctrlKey, key }) => !(ctrlKey && key === 'c' && terminal.hasSelection()));
  fit.fit();
  terminal.focus();
  const sizes = new ResizeObserver(() => fit.fit());
  sizes.observe(screen);
  for (const name of ['hashchange', 'pagehide']) addEventListener(name, () => dialog.close(), { signal: closed.signal });
  dialog.onclose = () => {
    closed.abort();
    sizes.disconnect();
    terminal.dispose();
    dialog.remove();
  };

  const started = () => update(state, 'This copy has no network. Your changes are thrown away when you close it.');
  const { exitCode, error } = await connect(terminal, { run, at }, started, closed.signal);
  if (closed.signal.aborted) return;
  update(state, error ? h('span.problem', capitalised(error.message)) : `The shell exited with code ${exitCode}, and the copy is gone.`);
  terminal.options.disableStdin = true;
  close.focus();
}

/** Connects the terminal to a shell, and resolves to its `exitCode` or an `error`. src/terminal.rs has the protocol. */
function connect(terminal, target, started, signal) {
  const socket = new WebSocket(new URL('ui/terminal', location.href).href.replace(/^http/, 'ws'));
  socket.binaryType = 'arraybuffer';
  signal.addEventListener('abort', () => socket.close());
  const isOpen = () => socket.readyState === WebSocket.OPEN;
  const tell = (message) => isOpen() && socket.send(JSON.stringify(message));

  const unsent = [];
  let room = INPUT_WINDOW;
  const flush = () => {
    for (; room > 0 && unsent.length > 0 && isOpen(); room--) socket.send(unsent.shift());
  };
  const type = (bytes) => {
    for (let start = 0; start < bytes.length; start += PIECE_BYTES) unsent.push(bytes.subarray(start, start + PIECE_BYTES));
    flush();
  };
  terminal.onData((text) => type(new TextEncoder().encode(text)));
  terminal.onBinary((text) => type(Uint8Array.from(text, (character) => character.charCodeAt(0))));
  terminal.onResize((resize) => tell({ resize }));
  socket.onopen = () => {
    tell({ ...target, token: token.get(), size: { rows: terminal.rows, cols: terminal.cols } });
    flush();
  };
  socket.addEventListener('message', ({ data }) => data instanceof ArrayBuffer && started(), { once: true });
  return new Promise((resolve) => {
    socket.onmessage = ({ data }) => {
      if (data instanceof ArrayBuffer) return terminal.write(new Uint8Array(data), () => tell('shown'));
      const message = JSON.parse(data);
      if (!message.taken) return resolve(message);
      room++;
      return flush();
    };
    socket.onclose = () => resolve({ error: { message: 'The connection to the server was lost or refused. A proxy in front of ax must allow WebSockets.' } });
  });
}
