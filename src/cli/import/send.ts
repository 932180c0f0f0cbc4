import type { Call, GroupResult, TaskClient } from '../../index.js';
import { CommandError, exitCodeOf, exitCodeOfSignal, messageOf } from '../exit.js';
import { digits } from '../text.js';
import { ProgressBar } from './progress.js';
import type { CheckedFile, ImportFlags, RowCall } from './row.js';

// A group holds the id of each of its requests, so a file is sent as many small groups, to bound the memory.
const GROUP_SIZE = 2_000;

/** Sends the rows of a checked file, and knows how far it has got. */
export class Sender {
  accepted = 0;
  duplicates = 0;
  /** What was sent. It is kept only for --wait. */
  readonly groups: GroupResult[] = [];
  #lastLine = 0;

  constructor(
    private readonly task: TaskClient,
    private readonly file: CheckedFile,
    private readonly flags: ImportFlags,
  ) {}

  /** Sends every row, in order. If an error or `interrupt` stops it, what it throws says where. */
  async send(interrupt: AbortSignal): Promise<void> {
    const bar = new ProgressBar('Sending', this.file.total);
    const unsent = this.file.calls();
    try {
      while (this.#handled < this.file.total) {
        if (interrupt.aborted) throw interrupted(interrupt);
        await this.#sendGroup(unsent, interrupt);
        bar.update(this.#handled);
      }
    } catch (error) {
      throw new CommandError(`${messageOf(error)} ${this.#describeStop(error)}`, exitCodeOf(error));
    } finally {
      bar.stop();
      await unsent.return(undefined);
    }
  }

  get #handled(): number {
    return this.accepted + this.duplicates;
  }

  async #sendGroup(unsent: AsyncGenerator<RowCall>, interrupt: AbortSignal): Promise<void> {
    const size = Math.min(GROUP_SIZE, this.file.total - this.#handled);
    const lines: number[] = [];
    async function* calls(): AsyncGenerator<Call> {
      while (lines.length < size && !interrupt.aborted) {
        const { done, value: row } = await unsent.next();
        if (done) throw new CommandError('the file changed while it was being sent.');
        lines.push(row.line);
        yield row.call;
      }
    }
    try {
      this.#record(await this.task.delayMany(calls(), (call) => call), lines);
    } catch (error) {
      const { sent } = error as { sent?: GroupResult };
      if (sent) this.#record(sent, lines);
      throw error;
    }
  }

  #record(group: GroupResult, lines: number[]): void {
    this.accepted += group.accepted;
    this.duplicates += group.duplicates;
    this.#lastLine = lines[group.ids.length - 1] ?? this.#lastLine;
    if (this.flags.wait) this.groups.push(group);
  }

  #describeStop(error: unknown): string {
    const through = this.#handled > 0 ? `, through line ${this.#lastLine}` : '';
    const { mayBeStored } = error as { mayBeStored?: boolean };
    const unconfirmed = mayBeStored
      ? ', and perhaps some of the next, which only --id-column keeps from running twice'
      : '';
    const advice =
      this.flags.idColumn === undefined
        ? `To send only the rest, run it again with --first-line ${Math.max(this.#lastLine + 1, this.flags.firstLine ?? 1)}.`
        : 'Run the same command again to send the rest.';
    return `Redis has ${digits(this.#handled)} of ${digits(this.file.total)} rows${through}${unconfirmed}. ${advice}`;
  }
}

/** The error for an import that a signal stopped, with the shell's exit code for that signal. */
function interrupted({ reason }: AbortSignal): CommandError {
  return new CommandError(`stopped by ${reason}.`, exitCodeOfSignal(reason));
}
