import { parse } from 'csv-parse/sync';
import { CommandError } from '../exit.js';
import { type Cells, PARSING, toCells } from './cells.js';

const CANDIDATES = [',', ';', '\t', '|'];
const SAMPLE_ROWS = 100;

/** The first rows of a table. The sample may end inside a quoted cell, and that row is left out. */
export function sampleRows(sample: string, delimiter: string, fromLine: number): Cells[] {
  const rows: Cells[] = [];
  parse(sample, {
    ...PARSING,
    delimiter,
    from_line: fromLine,
    to: SAMPLE_ROWS,
    skip_records_with_error: true,
    skip_records_with_empty_values: true,
    on_record: (parsed, { lines }) => {
      rows.push(toCells(parsed, lines, delimiter));
      return parsed;
    },
  });
  return rows;
}

/** The commonest number of cells among rows that have several, and how many rows have it. */
export function usualWidth(rows: Cells[]): { width: number; count: number } {
  const counts = new Map<number, number>();
  for (const { cells } of rows) if (cells.length > 1) counts.set(cells.length, (counts.get(cells.length) ?? 0) + 1);
  const [width, count] = [...counts].sort(([, some], [, others]) => others - some)[0] ?? [1, 0];
  return { width, count };
}

/** Whether this is the table's width: at least half of the rows have it, or the last two do. */
export function isTableOf(width: number, rows: Cells[]): boolean {
  const fits = ({ cells }: Cells): boolean => cells.length === width;
  return rows.filter(fits).length * 2 >= rows.length || rows.slice(-2).every(fits);
}

/**
 * Finds the delimiter that splits the most rows alike. csv-parse's `delimiter_auto` weighs single characters, so it
 * finds one even in a file of one column, and never says that it is unsure. It also throws on text that is not ASCII.
 */
export function findDelimiter(sample: string, fromLine: number): string {
  const tried = CANDIDATES.map((delimiter) => {
    const rows = sampleRows(sample, delimiter, fromLine);
    // Under the wrong delimiter, quotes do not line up with cells, and stay in them.
    const strayQuotes = rows.filter(({ cells }) => cells.some((cell) => cell.includes('"'))).length;
    const splitsFirst = Number(rows[0]?.cells.length) > 1;
    return { delimiter, rows, strayQuotes, splitsFirst, ...usualWidth(rows) };
  });
  // A candidate that splits neither the first row nor the table under it is just a character inside some cells.
  const [best, second] = tried
    .filter(({ splitsFirst, width, rows }) => splitsFirst || isTableOf(width, rows))
    .sort((one, other) => other.count - one.count || one.strayQuotes - other.strayQuotes);
  if (!best || best.count === 0) return ',';
  if (second?.count !== best.count || second.strayQuotes !== best.strayQuotes) return best.delimiter;
  // Nobody types a tab into a cell of every row.
  if (best.delimiter === '\t' || second.delimiter === '\t') return '\t';
  const [one, other] = [best, second].map(({ delimiter }) => `--delimiter '${delimiter}'`);
  throw new CommandError(`"${best.delimiter}" and "${second.delimiter}" both split every row. Add ${one} or ${other}.`);
}
