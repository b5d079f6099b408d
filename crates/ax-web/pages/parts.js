// The small pieces that every view is made of.

import { h, update } from './dom.js';
import { count, moment, revealed, sentence } from './format.js';
import { link } from './route.js';

const MAX_BLOCK_CHARS = 20_000;
/** The starts of the long texts that the reader has opened, which stay open when the page is drawn again. */
const opened = new Set();

export const phase = (name) => h('span.phase', { class: name.toLowerCase() }, name);

/** Starts a message with a capital, unless it starts with a reference such as `task/x`. */
export const capitalised = (text) => (/^\w+\//.test(text) ? text : text.charAt(0).toUpperCase() + text.slice(1));

export const empty = (title, ...rest) => h('.empty', h('h2', title), rest.map((part) => h('p', part)));

export const loading = () => h('.empty.loading', 'Loading…');

export function failure(error) {
  const title = { NotFound: 'Not found', PermissionDenied: 'Not allowed', Unavailable: 'No answer' }[error.code];
  return h('.empty', { role: 'alert' }, h('h2', title ?? 'That did not work'), h('p', capitalised(error.message)));
}

/** Renders an error in a line, for a part of a page. */
export const problem = (error) =>
  h('p.problem', { role: 'alert' }, capitalised(error.message).replace(/\.?$/, '.'), error.isTransient && ' Trying again…');

/** Explains a run's status. A verifier's exit code only stands for its score. */
export const explained = (status) => (status.score == null ? why(status) : `Scored ${status.score}`);

export function why({ reason, message, exitCode, schedule }) {
  if (reason === 'Scheduled' && schedule?.nextAt) {
    return `Scheduled: next at ${moment(schedule.nextAt)}${schedule.last?.reason ? `. The last occurrence failed. ${why(schedule.last)}` : ''}`;
  }
  return [reason && sentence(reason), message || (reason === 'Error' && `exit code ${exitCode}`)].filter(Boolean).join(': ');
}

export function labels({ labels = {} }) {
  return Object.entries(labels).map(([key, value]) =>
    h('a.chip', { href: link([], { selector: `${key}=${value}` }), tabindex: -1 }, `${key}=${value}`));
}

export function tabs(name, choices, chosen, href) {
  const tab = ([id, ...title]) => h('a', { href: href(id), 'aria-current': id === chosen && 'page' }, title);
  return h('nav.tabs', { 'aria-label': name }, choices.map(tab));
}

/** Renders text under a title. A long text shows only its start, with a button for the rest. */
export function block(title, text, style = 'code') {
  if (!text) return null;
  if (text.length <= MAX_BLOCK_CHARS || style.includes('whole') || opened.has(text.slice(0, MAX_BLOCK_CHARS))) {
    return h('section.block', title && h('h3', title), h('pre', { class: style }, revealed(text, style.includes('exact'))));
  }
  const showAll = ({ target }) => {
    opened.add(text.slice(0, MAX_BLOCK_CHARS));
    update(target.parentElement, [...block(title, text, `${style} whole`).childNodes]);
  };
  const start = block(title, text.slice(0, MAX_BLOCK_CHARS), style);
  start.append(h('button.small', { onclick: showAll }, `Show all ${count(text.length)} characters`));
  return start;
}

let toastTimer;

export function toast(text, isError) {
  const place = document.getElementById('toast');
  place.replaceChildren(h('p', { class: isError && 'error' }, capitalised(text)));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => place.replaceChildren(), isError ? 10_000 : 3000);
}

/** Returns a button that is disabled while `work` runs, and that shows an error from it in a toast. */
export function action(selector, title, work) {
  const onclick = async ({ currentTarget: button }) => {
    if (button.busy) return;
    button.busy = true;
    button.setAttribute('aria-disabled', 'true');
    await Promise.resolve(work()).catch((error) => toast(error.message, true));
    button.busy = false;
    button.removeAttribute('aria-disabled');
  };
  return h(selector, { onclick, key: title }, title);
}

export const field = (title, attributes) => h('label.field', title, h('input', { autocomplete: 'off', ...attributes }));

/** Opens a dialog. `submit` gets the form's values. If it fails, the dialog stays open and shows the error. */
export function dialog({ title, body, verb, danger, submit }) {
  const refusal = h('p.problem', { role: 'alert' });
  const confirm = verb && h(danger ? 'button.danger' : 'button.primary', verb);
  const onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await submit(Object.fromEntries(new FormData(event.target)));
      element.close();
    } catch (error) {
      refusal.textContent = capitalised(error.message);
      confirm.disabled = false;
    }
  };
  const close = h('button', { type: 'button', onclick: () => element.close() }, 'Close');
  const element = h('dialog', { 'aria-label': title },
    h('form', { onsubmit }, h('h2', title), body, refusal, h('.buttons', close, confirm)));
  element.onclose = () => element.remove();
  document.body.append(element);
  element.showModal();
}
