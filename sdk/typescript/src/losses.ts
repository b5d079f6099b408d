// What one handle has learnt of the processes that its Sandbox lost.

export class Losses {
  /** The seq of the latest loss, or zero. */
  latest: number;
  #reported: number;
  readonly #tell: (seq: number) => void;

  constructor(latest: number, tell: (seq: number) => void) {
    this.latest = this.#reported = latest;
    this.#tell = tell;
  }

  note(seq: bigint | number): void {
    if (seq <= this.latest) return;
    this.latest = Number(seq);
    this.#tell(this.latest);
  }

  /** Whether there is a loss that no command's result has reported yet. */
  get isUnreported(): boolean {
    return this.latest > this.#reported;
  }

  markReported(): void {
    this.#reported = this.latest;
  }
}
