import { COLLAPSES } from '../batch/envelope.js';
import type { Values } from './contract.js';
import type { RUN } from './scripts.js';

/** A request on its way to Redis. */
export interface Outgoing {
  readonly id: string;
  /** The two parts of an id that Sheaf made. */
  readonly block?: string;
  readonly slot?: number;
  readonly flags: string;
  readonly line: string;
  /** When it becomes ready: after a wait, or at a time on Redis's clock. */
  readonly delayMs?: number;
  readonly dueAtMs?: number;
  /** Without it, the request has the priority of its campaign or its task. */
  readonly rank?: number;
}

/** Requests that `admit` takes in one step, and that share a stream entry. */
export type Run = Values<typeof RUN>;

// Sharing entries halves the cost of a take. An entry that straddles two batches is read twice, so entries stay small.
const RUN_COUNT = 50;
const RUN_LENGTH = 16_000;

/** Packs requests into runs, in order. */
export function toRuns(requests: readonly Outgoing[]): Run[] {
  const runs: Run[] = [];
  for (let start = 0; start < requests.length; ) {
    const first = requests[start] as Outgoing;
    const lines = [first.line];
    for (let length = first.line.length; lines.length < RUN_COUNT; ) {
      const next = requests[start + lines.length];
      length += next?.line.length ?? Infinity;
      if (!next || length > RUN_LENGTH || !continues(first, next, lines.length)) break;
      lines.push(next.line);
    }
    const { delayMs, dueAtMs, rank } = first;
    runs.push({ count: lines.length, lines: lines.join('\n'), delayMs, dueAtMs, rank });
    start += lines.length;
  }
  return runs;
}

function continues(first: Outgoing, next: Outgoing, distance: number): boolean {
  if (next.flags !== first.flags || next.delayMs !== first.delayMs || next.dueAtMs !== first.dueAtMs) return false;
  if (next.rank !== first.rank || (first.flags !== '' && first.flags.includes(COLLAPSES))) return false;
  return next.block === first.block && (first.slot === undefined || next.slot === first.slot + distance);
}
