// Builds and updates elements. Text only ever becomes a text node: nothing here parses markup.

const HANDLERS = ['onclick', 'oninput', 'onchange', 'onsubmit', 'onkeydown', 'onscroll', 'ontoggle'];
const flat = (children) => children.flat(Infinity).filter((child) => child || child === 0);
const toNode = (child) => (child instanceof Node ? child : document.createTextNode(child));

/** Builds an element, as in `h('a.link', {href}, 'text')`. Children that are null, false or empty are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const element = document.createElement(tag || 'div');
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name === 'class') classes.push(value);
    else if (name === 'style') element.style.cssText = value;
    else if (HANDLERS.includes(name)) element[name] = value;
    else element.setAttribute(name === 'key' ? 'data-key' : name, value === true ? '' : value);
  }
  if (classes.length) element.className = classes.join(' ');
  for (const child of flat(children)) element.append(toNode(child));
  return element;
}

/**
 * Replaces the children of `parent`. Existing elements are reused where possible, which keeps focus, selection and
 * scrolling.
 */
export function update(parent, ...children) {
  const keyOf = (node, index) => `${node.nodeName} ${node.dataset?.key ?? `#${index}`}`;
  const old = new Map([...parent.childNodes].map((node, index) => [keyOf(node, index), node]));
  const wanted = flat(children).map(toNode).map((node, index) => {
    const kept = old.get(keyOf(node, index));
    old.delete(keyOf(node, index));
    return kept ? morph(kept, node) : node;
  });
  const stays = new Set(wanted);
  for (const node of [...parent.childNodes]) if (!stays.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function morph(old, node) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (old.data !== node.data) old.data = node.data;
    return old;
  }
  // An element with `data-own` has its own state, and fills itself.
  if (old.hasAttribute('data-own') && node.hasAttribute('data-own') && old.dataset.key) {
    old.revise?.(node.given);
    return old;
  }
  if (old.hasAttribute('data-own') || node.hasAttribute('data-own')) return node;
  for (const { name } of [...old.attributes]) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === 'style') old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = node[name];
  update(old, [...node.childNodes]);
  return old;
}

/**
 * Returns an element that `update` leaves alone for as long as its key is the same. `fill` runs only if the element is
 * put on the page. If `fill` sets `element.revise`, that function gets the `given` of each later update.
 */
export function own(selector, key, fill, given) {
  const element = Object.assign(h(selector, { key, 'data-own': true }), { given });
  queueMicrotask(() => element.isConnected && fill(element));
  return element;
}

/** Returns a function that schedules `draw`, which then runs at most once a frame. */
export function eachFrame(draw, signal) {
  let asked = false;
  return () => {
    if (asked) return;
    asked = true;
    requestAnimationFrame(() => {
      asked = false;
      if (!signal.aborted) draw();
    });
  };
}

/** Keeps a growing element scrolled to its end, until the reader scrolls away. It calls `moved` when the reader scrolls. */
export class Tail {
  following = true;
  #top = 0;

  constructor(element, moved) {
    Object.assign(this, { element, moved });
    element.addEventListener('scroll', () => this.check());
  }

  /** Notices a scroll whose event has not fired yet. Call it before changing the element. */
  check() {
    const { scrollTop, clientHeight, scrollHeight } = this.element;
    if (clientHeight === 0 || Math.abs(scrollTop - this.#top) < 1) return;
    [this.#top, this.following] = [scrollTop, scrollTop + clientHeight >= scrollHeight - 2];
    this.moved?.();
  }

  scrollTo(top) {
    // Even setting the same position would stop a smooth scroll.
    if (Math.abs(top - this.element.scrollTop) >= 1) this.element.scrollTop = top;
    this.#top = this.element.scrollTop;
  }

  /** Call this after changing the element. */
  keep() {
    if (this.following) this.scrollTo(this.element.scrollHeight);
  }
}

const ICONS = {
  agent: 'M4 2v5a3 3 0 0 0 3 3h6M10 7l3 3-3 3',
  approval: 'M8 1.8l5 2v4c0 3-2 5.2-5 6.4-3-1.2-5-3.4-5-6.4v-4zM6 8l1.5 1.5L10.2 6.5',
  closed: 'M6 4l4 4-4 4',
  command: 'M5 3l8 5-8 5z',
  done: 'M3 8.5l3.2 3.2L13 5',
  egress: 'M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM2 8h12M8 2c-3 3.5-3 8.5 0 12M8 2c3 3.5 3 8.5 0 12',
  failed: 'M4 4l8 8M12 4l-8 8',
  file: 'M4 2h5l3 3v9H4zM9 2v3h3',
  folder: 'M2 4h4l1.5 1.5H14V13H2z',
  fork: 'M4.5 2v12M11.5 2v2.5c0 3.5-7 2.5-7 6',
  message: 'M2.5 3h11v8h-6l-3 2.5V11h-2z',
  model: 'M8 2l1.5 4.5L14 8l-4.5 1.5L8 14l-1.5-4.5L2 8l4.5-1.5z',
  note: 'M8 6.5a1.5 1.5 0 1 0 0 3 1.5 1.5 0 0 0 0-3z',
  open: 'M4 6l4 4 4-4',
  output: 'M3 4h10M3 8h10M3 12h6',
  recovery: 'M13 8a5 5 0 1 1-1.6-3.7M12 1.5v3H9',
  step: 'M2 13h4V8.5h4V4h4',
  theme: 'M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM8 2v12M8 5l3.5-1.5M8 8.5l5.3-2.3M8 12l5.8-2.6',
  tool: 'M3 4l4 4-4 4M8.5 12.5H13',
  wait: 'M8 2a6 6 0 1 0 0 12A6 6 0 0 0 8 2zM8 5v3.2l2 1.3',
};
ICONS.turn = ICONS.message;

export function icon(name) {
  const [svg, path] = ['svg', 'path'].map((tag) => document.createElementNS('http://www.w3.org/2000/svg', tag));
  svg.setAttribute('viewBox', '0 0 16 16');
  svg.setAttribute('aria-hidden', 'true');
  path.setAttribute('d', ICONS[name] ?? ICONS.note);
  svg.append(path);
  return svg;
}
