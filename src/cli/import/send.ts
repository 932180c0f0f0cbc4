import type { Call, Campaign, GroupResult, TaskClient } from '../../index.js';
import { isCampaignError, progressIfKnown } from '../campaign/find.js';
import { CommandError, exitCodeOf, exitCodeOfSignal, messageOf } from '../exit.js';
import { ProgressBar } from '../progress-bar.js';
import { counted, digits } from '../text.js';
import type { CheckedFile, ImportFlags, RowCall } from './row.js';

// A group holds the id of each of its requests, so a file is sent as many small groups, to bound the memory.
const GROUP_SIZE = 2_000;

/** How many of some rows Redis accepted. `delayMany()` also gives their ids, and a campaign's `add()` does not. */
type Sent = GroupResult | { accepted: number; duplicates: number };

/** Sends the rows of a checked file, and knows how far it has got. */
export class Sender {
  accepted = 0;
  duplicates = 0;
  /** What was sent. It is kept only for --wait outside a campaign. */
  readonly groups: GroupResult[] = [];
  #lastLine = 0;
  /** The line of the first row that Redis did not take, if it stopped part-way through a group. */
  #stoppedAtLine: number | undefined;

  constructor(
    private readonly task: TaskClient,
    private readonly campaign: Campaign | undefined,
    private readonly file: CheckedFile,
    private readonly flags: ImportFlags,
  ) {}

  /** Sends every row in order, and seals the campaign. If an error or `interrupt` stops it, what it throws says where. */
  async send(interrupt: AbortSignal): Promise<void> {
    const bar = new ProgressBar('Sending', this.file.total);
    const unsent = this.file.calls();
    try {
      while (this.#handled < this.file.total) {
        if (interrupt.aborted) throw interrupted(interrupt);
        await this.#sendGroup(unsent, interrupt);
        bar.update(this.#handled);
      }
      await this.campaign?.seal();
    } catch (error) {
      const refusal = this.campaign && isCampaignError(error) && (await this.#describeRefusal(this.campaign));
      if (refusal) throw new CommandError(refusal);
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
    const { task, campaign } = this;
    try {
      const asItIs = (call: Call): Call => call;
      this.#record(await (campaign ? campaign.add(calls(), asItIs) : task.delayMany(calls(), asItIs)), lines);
    } catch (error) {
      const { sent } = error as { sent?: Sent };
      if (sent) this.#record(sent, lines);
      throw error;
    }
  }

  #record(sent: Sent, lines: number[]): void {
    this.accepted += sent.accepted;
    this.duplicates += sent.duplicates;
    this.#lastLine = lines[sent.accepted + sent.duplicates - 1] ?? this.#lastLine;
    this.#stoppedAtLine = lines[sent.accepted + sent.duplicates];
    if (this.flags.wait && 'ids' in sent) this.groups.push(sent);
  }

  /** For a campaign that takes no more rows, where running the command again would not help. */
  async #describeRefusal(campaign: Campaign): Promise<string | undefined> {
    const state = (await progressIfKnown(campaign))?.state ?? 'gone';
    if (state === 'open') return undefined;
    const sent =
      this.accepted > 0 ? `Only ${counted(this.accepted, 'row was', 'rows were')} added.` : 'Nothing was sent.';
    const row = this.#stoppedAtLine === undefined ? 'some rows of this file' : `the row on line ${this.#stoppedAtLine}`;
    const advice = 'Send the rows that it lacks, and only those, to a campaign with another name.';
    return `campaign "${campaign.name}" is ${state}, and lacks ${row}. ${sent} ${advice}`;
  }

  #describeStop(error: unknown): string {
    const through = this.#handled > 0 ? `, through line ${this.#lastLine}` : '';
    const { mayBeStored } = error as { mayBeStored?: boolean };
    const unconfirmed =
      mayBeStored && !this.campaign
        ? ', and perhaps some of the next, which only --id-column keeps from running twice'
        : '';
    const advice =
      this.flags.idColumn === undefined && !this.campaign
        ? `To send only the rest, run it again with --first-line ${Math.max(this.#lastLine + 1, this.flags.firstLine ?? 1)}.`
        : 'Run the same command again to send the rest.';
    return `Redis has ${digits(this.#handled)} of ${digits(this.file.total)} rows${through}${unconfirmed}. ${advice}`;
  }
}

/** The error for an import that a signal stopped, with the shell's exit code for that signal. */
function interrupted({ reason }: AbortSignal): CommandError {
  return new CommandError(`stopped by ${reason}.`, exitCodeOfSignal(reason));
}
