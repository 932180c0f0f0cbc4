import { openSync, readdirSync, readFileSync, writeSync } from 'node:fs';
import { join } from 'node:path';

/** The time on a clock that all processes of this machine share. */
export const nowMs = (): number => Number(process.hrtime.bigint()) / 1e6;

/** A stretch of time on that clock. */
export interface Span {
  readonly fromMs: number;
  readonly toMs: number;
}

/** Whether two stretches of time overlap. */
export function meets(a: Span, b: Span): boolean {
  return a.fromMs <= b.toMs && b.fromMs <= a.toMs;
}

/** Whether Redis may have lost a write that was made in this span, and come back without it by `atMs`. */
export function mayBeUndoneBy(atMs: number, span: Span, rollbacks: readonly Span[]): boolean {
  return rollbacks.some((rollback) => rollback.toMs < atMs && meets(span, rollback));
}

/** What a worker process notes, outside Redis. Requests go by their numbers. */
interface Entries {
  /** A handler, called at `atMs`, was given these requests. The last attempt of a request is the one that succeeds. */
  ran: { atMs: number; requests: [number: number, attempt: number | 'last'][] };
  /** A handler was given these requests of a campaign. That of a plain task is not told the id of its batch. */
  held: { atMs: number; campaign: string; batch: string | undefined; requests: [number: number, id: string][] };
  /** The handler of a task with a limit or with collapse keys was called. */
  started: { atMs: number; task: string; batch: string; key: string | undefined; numbers: number[] };
  /** A call of `throttle()` that resolved, for a task or one key. The rest cannot end before `untilMs`. */
  throttled: Span & { task: string; key: string | undefined; untilMs: number };
  /** The worker stored `WorkerLostError` for a request. */
  declaredLost: { id: string };
  /** A checkpoint confirmed that these have succeeded. */
  checkpointed: Span & { numbers: number[] };
  /**
   * A batch that must run alone began. `lock` names the task and the key, and `batch` is a count of this process.
   * A schedule's tick also has the id of its request.
   */
  locked: { atMs: number; batch: number; lock: string; tickId?: string };
  unlocked: { atMs: number; batch: number };
  /** A schedule's tick ran. */
  tick: { schedule: string; scheduledAt: number };
  /** Redis refused a command, which no fault here should cause. */
  refusal: { message: string };
  /** The worker logged that Redis lost writes. */
  lostWrites: { message: string };
}

/** The entries of every process, by kind. */
export type Journal = { [Kind in keyof Entries]: (Entries[Kind] & { pid: number })[] };

/** Notes an entry before it returns, so that a kill -9 cannot lose it. */
export type Note = <Kind extends keyof Entries>(kind: Kind, entry: Entries[Kind]) => void;

/** Opens this process's own file in the journal's folder. */
export function openJournal(folder: string): Note {
  const file = openSync(join(folder, `${process.pid}.jsonl`), 'a');
  // A write that a kill cuts short is the file's last, and has no newline.
  return (kind, entry) => void writeSync(file, `${JSON.stringify({ kind, ...entry })}\n`);
}

/** Reads what every process noted. */
export function readJournal(folder: string): Journal {
  const journal: Journal = {
    ran: [],
    held: [],
    started: [],
    throttled: [],
    declaredLost: [],
    checkpointed: [],
    locked: [],
    unlocked: [],
    tick: [],
    refusal: [],
    lostWrites: [],
  };
  for (const name of readdirSync(folder)) {
    for (const line of readFileSync(join(folder, name), 'utf8').split('\n').slice(0, -1)) {
      const { kind, ...entry } = JSON.parse(line);
      journal[kind as keyof Journal].push({ ...entry, pid: Number.parseInt(name, 10) });
    }
  }
  return journal;
}
