// Turns the events of an app's workers into measurements. It loads no Prometheus code, since a child process of the
// command only passes them on to its supervisor.
import type { App, BatchEndEvent } from '../index.js';

/** The ways in which a request's attempt can end, each with the worker event that announces it. */
export const OUTCOME_EVENTS = [
  ['requestSuccess', 'succeeded'],
  ['requestFailure', 'failed'],
  ['requestRetry', 'retried'],
  ['requestRevoked', 'revoked'],
] as const;

/** Something to count. It is plain data. */
export type Measurement =
  | { of: 'outcomes'; task: string; outcome: string; count: number }
  | ({ of: 'batch' } & Pick<BatchEndEvent, 'task' | 'trigger' | 'size' | 'waited' | 'duration'>);

/** Calls `record` for each batch that the app's workers end, and for the outcomes that they store. */
export function measure(app: App, record: (measurement: Measurement) => void): void {
  app.on('batchEnd', ({ task, trigger, size, waited, duration }) => {
    record({ of: 'batch', task, trigger, size, waited, duration });
  });
  // A batch's own counts would miss requests that end outside one: the expired, and those of a lost worker.
  for (const [event, outcome] of OUTCOME_EVENTS) {
    const counts = new Map<string, number>();
    const flush = (): void => {
      for (const [task, count] of counts) record({ of: 'outcomes', task, outcome, count });
      counts.clear();
    };
    app.on(event, ({ task }) => {
      if (counts.size === 0) queueMicrotask(flush);
      counts.set(task, (counts.get(task) ?? 0) + 1);
    });
  }
}
