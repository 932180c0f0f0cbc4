import type { Envelope } from '../batch/envelope.js';
import { WorkerLostError } from '../batch/errors.js';
import { FOREVER } from '../broker/deadlines.js';
import { RunLog, readReports } from '../store/rollback.js';
import * as scripts from '../store/scripts.js';
import { bufferOf, type Take } from '../store/take.js';
import type { Membership } from './membership.js';
import { OpenTake } from './open-take.js';
import { whenEnded } from './run-batch.js';

/**
 * A worker's part in keeping one task at most once when Redis goes back in time. It remembers what the worker ran,
 * reports that to a Redis which has lost writes, and reads the reports of all workers.
 */
export class Reporter {
  readonly ran = new RunLog();
  /** Holds `seenSerial`, where the lease thread can read it. */
  readonly sharedSerial = new Float64Array(new SharedArrayBuffer(8));
  /** Set while Redis has requests waiting that may have run before it went back. */
  rolledBack: { mayHaveRun(envelope: Envelope): boolean; error: WorkerLostError } | undefined;
  /** That of the reports which were last read. */
  version = 0;

  #era = 0;
  #reportedSerial = 0;
  /** Takes up to this serial are in a report, which may still be on its way. */
  #namedSerial = 0;
  #reporting: Promise<void> | undefined;

  constructor(private readonly membership: Membership) {}

  /** The last serial that Redis was seen to have. */
  get seenSerial(): number {
    return this.sharedSerial[0] as number;
  }

  /** For a take that the worker is about to run or partition. */
  noteTake({ serial, isPartition, acksLate, batches }: Take): void {
    this.#see(serial);
    if (!isPartition && !acksLate) for (const { envelopes } of batches) this.ran.add(envelopes);
  }

  /**
   * For a request that is handed back. One that a report names gets a new serial, and runs under that. Its old serial
   * stays in the log, since Redis may go back to it again.
   */
  noteRelease(take: Take, envelope: Envelope): void {
    if (take.serial > this.#namedSerial) this.ran.delete(envelope);
  }

  /** @param isChecked Redis has checked the last serial that was seen, and lost none up to it. */
  noteProgress({ era, serial }: { era: number; serial: number }, isChecked = false): void {
    if (isChecked) this.#era = era;
    if (era === this.#era) this.#see(serial);
  }

  /**
   * Tells a Redis that has lost writes what this worker ran. No worker takes until then.
   * @param lostSerial What Redis was told that the worker had seen, and has lost.
   */
  async report(lostSerial: number): Promise<void> {
    if (lostSerial <= this.#reportedSerial) return;
    this.#reporting ??= this.#send().finally(() => {
      this.#reporting = undefined;
    });
    return this.#reporting;
  }

  /** Reads the reports, which a take says are now of this version. */
  async read(version: number): Promise<void> {
    const { task, store } = this.membership;
    const { reports } = version === 0 ? { reports: [] } : await store.run(scripts.reports, {}, { deadline: FOREVER });
    const error = new WorkerLostError(
      `${task.where}: this request was taken to run, and then Redis lost the record of that.`,
    );
    error.stack = undefined;
    this.rolledBack = reports.length > 0 ? { mayHaveRun: readReports(reports), error } : undefined;
    this.version = version;
  }

  #see(serial: number): void {
    this.sharedSerial[0] = Math.max(this.seenSerial, serial);
  }

  async #send(): Promise<void> {
    const { membership, seenSerial } = this;
    const { task, worker, store, running } = membership;
    const ran = task.acksLate ? { ranUpToMs: 0 } : this.ran.encode();
    this.#namedSerial = seenSerial;
    const locked = (task.exclusive ? running : []).map((batch) => ({ batch, holder: membership.newTakeId() }));
    const locks = locked.map(({ batch: { take, run }, holder }) => {
      return { take: take.take.id, holder, name: bufferOf(run.flushed.key) };
    });
    const args = { worker: worker.id, seenSerial, locks, ...ran };
    const reporting = store.run(scripts.report, args, { deadline: FOREVER, replicated: true });
    for (const { batch, holder } of locked) {
      // A lock that Redis lost is restored under an empty take, which ends with the batch.
      const empty = new OpenTake(membership, { ...batch.take.take, id: holder, serial: 0, batches: [] });
      void Promise.allSettled([reporting, whenEnded(batch)]).then(() => empty.handBack());
    }
    const { keptUpToMs, progress } = await reporting;
    this.#reportedSerial = seenSerial;
    this.noteProgress(progress, true);
    const since = keptUpToMs > 0 ? `made after ${new Date(keptUpToMs).toISOString()}` : 'and has nothing of this task';
    const fate = task.acksLate ? 'run again' : 'become dead letters, and do not run again';
    worker.broker.settings.logger.error(
      `${task.where}: Redis lost writes ${since}, as after a restart from a snapshot or a failover. ` +
        `Requests that were sent since are gone. Those that ran since ${fate}.`,
      { task: task.name },
    );
  }
}
