import { hash } from 'node:crypto';
import type { Call, TaskClient } from '../../index.js';
import { CommandError, messageOf } from '../exit.js';
import { note } from '../output.js';
import { counted } from '../text.js';
import { ProgressBar } from './progress.js';
import type { ImportFlags, Rows } from './row.js';
import { toCall } from './row.js';

const SHOWN_CALLS = 10;
const SHOWN_FAULTS = 10;

/** Checks every row as sending it would, and gives their number and the first requests. A bad row throws. */
export async function checkRows(
  rows: Rows,
  task: TaskClient,
  flags: ImportFlags,
): Promise<{ total: number; first: Call[] }> {
  const first: Call[] = [];
  const faults: string[] = [];
  // Repeated ids are found by fingerprint: a million fingerprints take 8 MB, and the ids would take far more.
  const fingerprints: number[] = [];
  let total = 0;
  const bar = new ProgressBar('Checking');
  try {
    for await (const { line, value, fault } of rows()) {
      try {
        if (fault) throw new CommandError(fault);
        const call = toCall(value, flags);
        await task.check(call.args, call.id === undefined ? undefined : { id: call.id });
        if (call.id !== undefined) fingerprints.push(fingerprint(call.id));
        if (first.length < SHOWN_CALLS) first.push(call);
      } catch (error) {
        if (faults.push(`line ${line}: ${messageOf(error)}`) === SHOWN_FAULTS) break;
      }
      if (++total % 1_000 === 0) bar.update(total);
    }
    if (faults.length === 0) faults.push(...(await repeatedIds(rows, flags, repeats(fingerprints))));
  } finally {
    bar.stop();
    for (const fault of faults) note(fault);
  }
  if (faults.length === 0) return { total, first };
  const count =
    faults.length < SHOWN_FAULTS ? counted(faults.length, 'row is', 'rows are') : `${SHOWN_FAULTS} or more rows are`;
  throw new CommandError(`${count} bad. Nothing was sent.`);
}

/** Finds rows that have the id of an earlier one. Redis would drop them, as if an earlier run had sent them. */
async function repeatedIds(rows: Rows, flags: ImportFlags, repeated: Set<number>): Promise<string[]> {
  const faults: string[] = [];
  const lineOf = new Map<string, number>();
  if (repeated.size === 0) return faults;
  for await (const { line, value } of rows()) {
    const id = toCall(value, flags).id as string;
    if (!repeated.has(fingerprint(id))) continue;
    if (!lineOf.has(id)) lineOf.set(id, line);
    else if (faults.push(`line ${line}: its id "${id}" is also on line ${lineOf.get(id)}.`) === SHOWN_FAULTS) break;
  }
  return faults;
}

function fingerprint(id: string): number {
  return Number.parseInt(hash('sha1', id).slice(0, 13), 16);
}

/** Up to 10,000 numbers that occur more than once. That is enough to find true repeats among any hash collisions. */
function repeats(numbers: number[]): Set<number> {
  const sorted = new Float64Array(numbers).sort();
  return new Set(sorted.filter((number, at) => number === sorted[at - 1]).slice(0, 10_000));
}
