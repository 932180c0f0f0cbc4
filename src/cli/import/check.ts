import type { Call, TaskClient } from '../../index.js';
import { CommandError, messageOf } from '../exit.js';
import { note } from '../output.js';
import { ProgressBar } from '../progress-bar.js';
import { counted } from '../text.js';
import { idOf } from './ids.js';
import { Repeats } from './repeats.js';
import type { CheckedFile, ImportFlags, RowCall, Rows } from './row.js';

const SHOWN_FAULTS = 10;

/** Checks every row as sending it would. A bad row throws, and so does a repeated id without --skip-repeats. */
export async function checkRows(rows: Rows, task: TaskClient, flags: ImportFlags): Promise<CheckedFile> {
  const ids = new Repeats();
  const count = await checkEach(rows, task, flags, ids);
  ids.finish();
  const repeats = ids.isEmpty || sendsCopies(flags) ? 0 : await countRepeats(rows, flags, ids);
  return { total: count - repeats, repeats, calls: () => callsOf(rows, flags, ids) };
}

/** Whether identical rows are each sent. Their content gives them the same id, so the copies get numbered ones. */
function sendsCopies({ idColumn, skipRepeats }: ImportFlags): boolean {
  return idColumn === undefined && !skipRepeats;
}

/** Checks each row by itself, adds its id to `ids`, and gives the number of rows. */
async function checkEach(rows: Rows, task: TaskClient, flags: ImportFlags, ids: Repeats): Promise<number> {
  const faults: string[] = [];
  let total = 0;
  const bar = new ProgressBar('Checking');
  try {
    for await (const { line, value, fault } of rows()) {
      try {
        if (fault) throw new CommandError(fault);
        const id = idOf(value, flags);
        await task.check([value], id === undefined ? undefined : { id });
        if (id !== undefined) ids.add(id);
      } catch (error) {
        if (faults.push(`line ${line}: ${messageOf(error)}`) === SHOWN_FAULTS) break;
      }
      if (++total % 1_000 === 0) bar.update(total);
    }
  } finally {
    bar.stop();
    for (const fault of faults) note(fault);
  }
  if (faults.length === 0) return total;
  const count =
    faults.length < SHOWN_FAULTS ? counted(faults.length, 'row is', 'rows are') : `${SHOWN_FAULTS} or more rows are`;
  throw new CommandError(`${count} bad. Nothing was sent.`);
}

/** Counts the rows that have the id of an earlier one. Redis would drop them, as if an earlier run had sent them. */
async function countRepeats(rows: Rows, flags: ImportFlags, ids: Repeats): Promise<number> {
  const occurrenceOf = ids.counter();
  let count = 0;
  for await (const { line, value } of rows()) {
    const id = idOf(value, flags) as string;
    const { number, firstLine } = occurrenceOf(id, line);
    if (number > 1 && ++count <= SHOWN_FAULTS && !flags.skipRepeats)
      note(`line ${line}: its id "${id}" is also on line ${firstLine}.`);
  }
  if (count === 0 || flags.skipRepeats) return count;
  const advice = 'To send only the first row that has each id, add --skip-repeats.';
  throw new CommandError(`${counted(count, 'row repeats', 'rows repeat')} an id. Nothing was sent. ${advice}`);
}

async function* callsOf(rows: Rows, flags: ImportFlags, ids: Repeats): AsyncGenerator<RowCall> {
  const occurrenceOf = ids.counter();
  for await (const { line, value, fault } of rows()) {
    if (fault) throw new CommandError('the file changed while it was being sent.');
    const id = idOf(value, flags);
    const number = id === undefined ? 1 : occurrenceOf(id, line).number;
    if (number > 1 && !sendsCopies(flags)) continue;
    const call: Call =
      id === undefined ? { args: [value] } : { id: number > 1 ? `${id}-${number}` : id, args: [value] };
    // A campaign holds the priority for all its requests.
    if (flags.priority && flags.campaign === undefined) call.priority = flags.priority;
    yield { line, call };
  }
}
