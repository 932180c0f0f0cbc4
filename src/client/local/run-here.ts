import { outsideCaller } from '../../batch/async-context.js';
import { decodeValue } from '../../batch/codec.js';
import type { Definition } from '../../batch/definition.js';
import type { Envelope } from '../../batch/envelope.js';
import { asError, OptionError } from '../../batch/errors.js';
import { groupByKey } from '../../batch/group.js';
import type { Report } from '../../batch/handler-call.js';
import type { Logger } from '../../batch/logger.js';
import type { Outcome } from '../../batch/outcome.js';
import type { Trigger } from '../../batch/request.js';
import { BatchRun, type RunHost } from '../../batch/run.js';
import type { Result } from '../../store/results.js';

/** Stands in for a worker and its Redis. It passes each outcome to `report`, and has no limits to wait for. */
export class LocalRun implements RunHost {
  readonly isLimited = false;
  readonly isLate = false;

  constructor(
    private readonly task: Definition,
    readonly logger: Logger,
    readonly report: Report,
    /** Resolves once the outcomes so far have been applied. */
    readonly checkpoint = async (): Promise<void> => {},
  ) {}

  /** Gives the requests of each key. One for which `groupBy` fails is reported as failed, and left out. */
  async group(envelopes: Envelope[]): Promise<Map<string | undefined, Envelope[]>> {
    if (!this.task.groupBy) return new Map([[undefined, envelopes]]);
    return outsideCaller(() => groupByKey(this.task, envelopes, this.report, this.logger));
  }

  /** Makes the run of one batch. Start it with `outsideCaller()`, so that it sees no caller's async context. */
  batchOf(envelopes: readonly Envelope[], key: string | undefined, trigger: Trigger): BatchRun {
    return new BatchRun(this.task, { id: `local.${envelopes[0]?.id}`, key, trigger, envelopes }, this);
  }

  async pace(): Promise<void> {}

  noteStart(): void {}

  async throttle(): Promise<void> {}

  isolate(_: Envelope, work: () => Promise<void>): Promise<void> {
    return work();
  }
}

/** Runs requests in this process, with no Redis: as one batch, or one for each key. Gives their outcomes in order. */
export async function runHere(task: Definition, envelopes: Envelope[], logger: Logger): Promise<Outcome[]> {
  if (!task.handler) throw new OptionError(`${task.where} has no handler in this process. Call handle() first.`);
  const outcomes = new Map<Envelope, Outcome>();
  const local = new LocalRun(task, logger, (envelope, outcome) => outcomes.set(envelope, outcome));
  for (const [key, batch] of await local.group(envelopes))
    await outsideCaller(() => local.batchOf(batch, key, 'manual').run());
  return envelopes.map((envelope) => outcomes.get(envelope) as Outcome);
}

/** The result that an outcome amounts to. */
export function toResult(outcome: Outcome): Result {
  switch (outcome.kind) {
    case 'success':
      if (typeof outcome.encoded === 'object') return { state: 'SUCCESS', error: outcome.encoded };
      return { state: 'SUCCESS', value: outcome.encoded === undefined ? outcome.value : decodeValue(outcome.encoded) };
    case 'failure':
      return { state: 'FAILURE', error: asError(outcome.error) };
    case 'retry':
      return outcome.error === undefined ? { state: 'RETRY' } : { state: 'RETRY', error: asError(outcome.error) };
    case 'revoked':
      return { state: 'REVOKED', error: outcome.error };
    case 'release':
      return { state: 'PENDING' };
  }
}
