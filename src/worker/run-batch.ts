import { asError } from '../batch/errors.js';
import { keepsResult } from '../batch/outcome.js';
import type { BatchRun, Flushed } from '../batch/run.js';
import { runTraced } from '../batch/tracing.js';
import { slotLender } from '../client/wait.js';
import type { BatchEvent } from './events.js';
import type { OpenTake } from './open-take.js';
import type { Slots } from './slots.js';

/** A batch that a worker is running. */
export interface RunningBatch {
  readonly take: OpenTake;
  readonly run: BatchRun;
  /** When the quickest reply could have brought it, on the `performance` clock. */
  readonly takenAtMs: number;
  /** Called when its handler has returned. */
  readonly waiters: (() => void)[];
}

/**
 * Runs one batch of a take on a worker, with its events. It never rejects.
 * @param onEnd Called when the handler has returned. It stores the outcomes, and gives the error if that fails.
 */
export async function runBatch(
  take: OpenTake,
  run: BatchRun,
  takenAtMs: number,
  onEnd: () => Promise<unknown>,
): Promise<void> {
  const { task, running, worker } = take.membership;
  const { events, loop, slots } = worker;
  const { flushed } = run;
  const entry: RunningBatch = { take, run, takenAtMs, waiters: [] };
  running.push(entry);

  if (task.trackStarted) {
    for (const envelope of flushed.envelopes) if (keepsResult(task, envelope)) take.open().started.push(envelope.id);
    await take.write();
  }
  // The run checks this again. Waiting here keeps the wait out of `batchStart` and the batch's duration.
  if (take.isLate) await run.pace((signal) => take.pace(flushed.envelopes, signal, true));
  if (events.isHeard('batchStart')) events.emit('batchStart', describeBatch(take, flushed, {}));
  const startedAtMs = performance.now();
  const loans = new Loans(slots);
  loop.noteStart(task.name);
  await slotLender.run(loans, runTraced, task.name, run, worker);
  loop.noteEnd();
  loans.close();
  const duration = (performance.now() - startedAtMs) / 1000;

  const { counts } = take.open();
  counts[flushed.trigger] = (counts[flushed.trigger] ?? 0) + 1;
  counts.batched = (counts.batched ?? 0) + flushed.envelopes.length;
  if (run.failed) events.batchFailed(describeBatch(take, flushed, { error: asError(run.failed.error) }));
  else if (events.isHeard('batchSuccess'))
    events.emit('batchSuccess', describeBatch(take, flushed, { value: run.returned }));
  running.splice(running.indexOf(entry), 1);
  const written = onEnd();
  for (const waiter of entry.waiters) waiter();
  if (!events.isHeard('batchEnd') || (await written)) return;

  const { success: succeeded, failure: failed, retry: retried, release: released } = run.counts;
  const cause = run.failed ?? run.firstFailure;
  const error = cause && asError(cause.error);
  events.emit('batchEnd', describeBatch(take, flushed, { duration, succeeded, failed, retried, released, error }));
}

/** Resolves when the handler of a batch that is running has returned. */
export function whenEnded({ waiters }: RunningBatch): Promise<void> {
  return new Promise((resolve) => waiters.push(resolve));
}

/** A batch as events tell of it. */
export function describeBatch<More extends object>(
  { membership, take }: OpenTake,
  { id, key, trigger, envelopes }: Flushed,
  more: More,
): BatchEvent & More {
  const waited = Math.max(0, take.nowMs - (envelopes[0]?.origin.readyAtMs ?? Infinity)) / 1000;
  // Adding fields after a spread is many times slower on Node.js 20.
  return Object.assign({ task: membership.task.name, id, key, trigger, size: envelopes.length, waited }, more);
}

/** The loans of one batch's slot: one for each task that its handler is waiting for, however many results that is. */
class Loans {
  #byTask: Map<string, { waits: number; end: () => void }> | undefined;
  #isClosed = false;

  constructor(private readonly slots: Slots) {}

  lend(task: string): (() => void) | undefined {
    if (this.#isClosed) return undefined;
    this.#byTask ??= new Map();
    const loan = this.#byTask.get(task) ?? { waits: 0, end: this.slots.lend(task) };
    this.#byTask.set(task, loan);
    loan.waits++;
    return () => {
      if (--loan.waits === 0 && this.#byTask?.delete(task)) loan.end();
    };
  }

  /** A wait that outlasts the handler has no slot to lend. */
  close(): void {
    this.#isClosed = true;
    for (const { end } of this.#byTask?.values() ?? []) end();
    this.#byTask = undefined;
  }
}
