import type { ImportFlags, Row } from './row.js';

const NUMBER = /^-?\d[\d.,]*$/;
const UNIT = /^\D{1,10}$/;
const TOTAL = /^(grand |sub)?(totals?|sum)(:|$)/i;

/** Keeps the rows from --first-line to --last-line. */
export async function* between(rows: AsyncGenerator<Row>, flags: ImportFlags): AsyncGenerator<Row> {
  const { firstLine = 1, lastLine = Infinity } = flags;
  for await (const row of rows) {
    if (row.line > lastLine) return;
    if (row.line >= firstLine) yield row;
  }
}

/**
 * Marks as bad a first row that looks like units, and a last row that looks like totals, as spreadsheets often have.
 * Either may be real data, so the user must decide with --first-line or --last-line.
 */
export async function* checkMargins(rows: AsyncGenerator<Row>, flags: ImportFlags): AsyncGenerator<Row> {
  let held: Row | undefined;
  let mayBeUnits = !flags.firstLine;
  for await (const row of rows) {
    if (held) {
      yield mayBeUnits && isUnits(held, row) ? markAmbiguous(held, 'units', '--first-line', held.line + 1) : held;
      mayBeUnits = false;
    }
    held = row;
  }
  if (held)
    yield !flags.lastLine && isTotals(held) ? markAmbiguous(held, 'totals', '--last-line', held.line - 1) : held;
}

/** Whether each filled cell of a row is a short word or sign, such as "kg", with a number under it in the next row. */
function isUnits(row: Row, next: Row): boolean {
  const below = cellsOf(next);
  return (
    !row.fault && cellsOf(row).every((cell, at) => cell === '' || (UNIT.test(cell) && NUMBER.test(below[at] ?? '')))
  );
}

function isTotals(row: Row): boolean {
  return TOTAL.test(cellsOf(row).find(Boolean) ?? '');
}

function cellsOf({ value }: Row): string[] {
  return Object.values((value ?? {}) as Record<string, string>).map((cell) => cell.trim());
}

function markAmbiguous({ line }: Row, what: string, flag: string, lineThatSkips: number): Row {
  return {
    line,
    fault: `it looks like a row of ${what}. Add ${flag} ${lineThatSkips} to skip it, or ${flag} ${line} to send it.`,
  };
}
