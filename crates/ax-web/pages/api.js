// Calls ax.v1. The token is a header and never a cookie, so no other site can make the browser send it.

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
 * Fires `unauthenticated` with the server's message, and `reachable` with true or with the reason why the server is
 * not.
 */
export const connection = new EventTarget();
const tell = (name, detail) => connection.dispatchEvent(new CustomEvent(name, { detail }));

export const token = {
  get: () => localStorage.getItem('ax.token'),
  set: (value) => (value ? localStorage.setItem('ax.token', value) : localStorage.removeItem('ax.token')),
};

/** Yields each reply of a method. Leaving the loop ends the call. */
export async function* stream(method, request, signal) {
  const headers = { 'content-type': 'application/json' };
  if (token.get()) headers.authorization = `Bearer ${token.get()}`;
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
      if (error) throw new ApiError(error.code, error.message);
      if (!result) return tell('reachable', true);
      yield result;
    }
    throw new ApiError('Unavailable', 'The connection to the server was lost.');
  } catch (cause) {
    if (signal?.aborted) throw cause;
    const error = cause instanceof ApiError ? cause : new ApiError('Unavailable', 'The server cannot be reached.');
    tell('reachable', error.code !== 'Unavailable' || error.message);
    if (error.code === 'Unauthenticated') tell('unauthenticated', error.message);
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

/** Returns a run as `ax get -o json` prints it, with its `ref` and `lastSeq`. */
export function toRun({ json, lastSeq }) {
  const run = JSON.parse(json);
  const { atespace, name, uid } = run.metadata;
  return { ...run, lastSeq, ref: { atespace, kind: run.kind.toLowerCase(), name, uid } };
}

export const fromBase64 = (text = '') => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
export const toBase64 = (bytes) => btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(''));
export const decode = (base64) => new TextDecoder().decode(fromBase64(base64));
