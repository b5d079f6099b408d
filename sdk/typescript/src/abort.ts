// Waiting that an AbortSignal can end.

export interface Abortable {
  /** Once it aborts, the call rejects with the signal's reason. */
  signal?: AbortSignal;
}

/** Calls `listener` when `signal` aborts, or at once if it has, until the result is disposed. */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): Disposable {
  if (signal?.aborted) listener();
  else signal?.addEventListener("abort", listener);
  return { [Symbol.dispose]: () => signal?.removeEventListener("abort", listener) };
}

/** Stops waiting for `work`, which goes on, once `signal` aborts. */
export async function abortable<T>(work: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  let listening: Disposable | undefined;
  try {
    return await new Promise<T>((resolve, reject) => {
      listening = onAbort(signal, () => reject(signal?.reason));
      work.then(resolve, reject);
    });
  } finally {
    listening?.[Symbol.dispose]();
  }
}

/** A controller that also aborts when one of `signals` does, and when it is disposed. */
export class Scope extends AbortController {
  readonly #links: Disposable[];

  constructor(...signals: (AbortSignal | undefined)[]) {
    super();
    this.#links = signals.map((signal) => onAbort(signal, () => this.abort(signal?.reason)));
  }

  [Symbol.dispose](): void {
    for (const link of this.#links) link[Symbol.dispose]();
    this.abort();
  }
}
