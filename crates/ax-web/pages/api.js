// Calls ax.v1. The token is a header and never a cookie, so no other site can make the browser send it.

const NO_ANSWER = 'The server does not answer.';
/** After how many milliseconds without an answer a poll gives notice, and after how many it gives up. */
const PATIENCE = { notice: 2500, limit: 60_000 };

class ApiError extends Error {
  constructor(code, message) {
    super(message);
    this.code = code;
  }

  /** Whether the same call may succeed if it is retried. */
  get isTransient() {
    return ['Unavailable', 'Aborted', 'Unknown'].includes(this.code);
  }
}

/**
 * Fires `unauthenticated` with the server's `message` and whether the call `hadToken`, and `reachable` with true or
 * with the reason why the server is not.
 */
export const connection = new EventTarget();
const tell = (name, detail) => connection.dispatchEvent(new CustomEvent(name, { detail }));

/** The key of the link that opened this tab, until the server has accepted it. */
let offered;

/** All tabs share the stored token, so the key of a link replaces it only once that key is known to be good. */
export const token = {
  get: () => offered ?? localStorage.getItem('ax.token'),
  set: (value) => (value ? localStorage.setItem('ax.token', value) : localStorage.removeItem('ax.token')),
  offer(value) {
    offered = value;
  },
};

/** Notes whether the server took the token `sent`. Returns whether there is another one to try. */
function judge(sent, isAccepted) {
  if (sent === offered) {
    offered = undefined;
    if (isAccepted) token.set(sent);
  } else if (!isAccepted && sent === localStorage.getItem('ax.token')) token.set(null);
  return !isAccepted && Boolean(token.get()) && token.get() !== sent;
}

/** Yields each reply of a method. Leaving the loop ends the call. */
export async function* stream(method, request, signal) {
  const sent = token.get();
  const headers = { 'content-type': 'application/json', ...(sent && { authorization: `Bearer ${sent}` }) };
  let reader;
  try {
    const response = await fetch(`ui/api/${method}`, { method: 'POST', headers, body: JSON.stringify(request), signal });
    if (!response.ok) {
      const code = { 401: 'Unauthenticated', 403: 'PermissionDenied' }[response.status] ?? 'Unavailable';
      throw new ApiError(code, (await response.text()).trim() || `The server answered ${response.status}.`);
    }
    reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for await (const line of lines(reader)) {
      const { result, error } = JSON.parse(line);
      if (error?.code !== 'Unauthenticated' && offered) judge(sent, true);
      if (error) throw new ApiError(error.code, error.message);
      if (!result) return tell('reachable', true);
      yield result;
    }
    throw new ApiError('Unavailable', 'The connection to the server was lost.');
  } catch (cause) {
    const isLate = signal?.reason?.name === 'TimeoutError';
    if (signal?.aborted && !isLate) throw cause;
    const error = cause instanceof ApiError ? cause : new ApiError('Unavailable', isLate ? NO_ANSWER : 'The server cannot be reached.');
    tell('reachable', error.code !== 'Unavailable' || error.message);
    if (error.code === 'Unauthenticated') {
      if (judge(sent, false)) return yield* stream(method, request, signal);
      tell('unauthenticated', { message: error.message, hadToken: Boolean(sent) });
    }
    throw error;
  } finally {
    reader?.cancel().catch(() => {});
  }
}

async function* lines(reader) {
  let rest = '';
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const parts = chunk.value.split('\n');
    parts[0] = rest + parts[0];
    rest = parts.pop();
    yield* parts;
  }
}

export async function call(method, request, signal) {
  let only;
  for await (const reply of stream(method, request, signal)) only = reply;
  return only;
}

/** Like `call`, for a call that only reads and is answered at once. It gives notice if the server hangs. */
export async function poll(method, request, signal) {
  const notice = setTimeout(() => tell('reachable', NO_ANSWER), PATIENCE.notice);
  try {
    return await call(method, request, AbortSignal.any([signal, AbortSignal.timeout(PATIENCE.limit)]));
  } finally {
    clearTimeout(notice);
  }
}

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** Waits until the tab is visible. A browser allows only six connections to a host, so a hidden tab must hold none. */
export async function shown() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener('visibilitychange', resolve, { once: true }));
  }
}

/** Calls `work` about every `milliseconds`, until `signal` is aborted. */
export async function repeat(milliseconds, signal, work, onError) {
  while (!signal.aborted) {
    const began = performance.now();
    await work().catch((error) => signal.aborted || onError?.(error));
    // A slow server is asked less often.
    await sleep(Math.min(Math.max(milliseconds, 3 * (performance.now() - began)), 5 * milliseconds));
    await shown();
  }
}

/** Returns the result of `work`, which is tried again for as long as the server is away. `onError` is told each time. */
export async function persist(work, signal, onError) {
  for (;;) {
    try {
      return await work();
    } catch (error) {
      if (!error.isTransient || signal.aborted) throw error;
      onError?.(error);
    }
    await sleep(700);
    await shown();
  }
}

/** Returns a run as `ax get -o json` prints it, with its `ref` and `lastSeq`. */
export function toRun({ json, lastSeq }) {
  const run = JSON.parse(json);
  const { atespace, name, uid } = run.metadata;
  return { ...run, lastSeq, ref: { atespace, kind: run.kind.toLowerCase(), name, uid } };
}

export function fromBase64(text = '') {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index += 1) bytes[index] = characters.charCodeAt(index);
  return bytes;
}

export const toBase64 = (bytes) => btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(''));
export const decode = (base64) => new TextDecoder().decode(fromBase64(base64));
