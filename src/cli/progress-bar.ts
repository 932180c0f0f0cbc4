import { SingleBar } from 'cli-progress';
import { digits, span } from './text.js';

// The time left comes from the pace over this many updates. At four a second, that spans a minute of slow batches.
const PACE_UPDATES = 240;

/** Shows how far a step has got, on standard error if that is a terminal. It leaves nothing behind. */
export class ProgressBar {
  readonly #bar: SingleBar;

  /**
   * @param total Without it, the bar only counts rows.
   * @param done What was done before the bar appeared, which says nothing of the pace.
   */
  constructor(label: string, total?: number, done = 0) {
    this.#bar = new SingleBar({
      format: total === undefined ? '{label} {value} rows' : '{label} {bar} {percentage}%  {value} of {total}{eta}',
      formatValue: (value, _options, type) => (type === 'eta' ? timeLeft(value) : digits(value)),
      etaBuffer: PACE_UPDATES,
      barCompleteChar: '█',
      barIncompleteChar: '░',
      barsize: 30,
      clearOnComplete: true,
      // By default the bar turns the terminal's line wrapping off, and after Ctrl-C it would stay off.
      linewrap: true,
    });
    this.#bar.start(total ?? Number.MAX_SAFE_INTEGER, done, { label });
  }

  update(done: number, { label, total }: { label?: string; total?: number } = {}): void {
    if (total !== undefined) this.#bar.setTotal(total);
    this.#bar.update(done, label === undefined ? {} : { label });
  }

  stop(): void {
    this.#bar.stop();
  }
}

/** While nothing moves, cli-progress gives a word in place of the seconds. */
function timeLeft(seconds: unknown): string {
  return typeof seconds === 'number' && seconds > 0 ? `, ${span(seconds)} left` : '';
}
