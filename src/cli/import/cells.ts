// How csv-parse is set up to read a table's cells, and what is done to them afterwards.
import { countNewlines } from './source.js';

/** A row of a table that is not empty, with the line that it starts on. */
export interface Cells {
  line: number;
  cells: string[];
  /** A quote that is out of place has swallowed other cells or rows. Inside one cell, as in `5" disk`, it is text. */
  hasRunawayQuote: boolean;
}

/** What csv-parse gives for a row, under `PARSING`. */
interface Parsed {
  record: string[];
  raw: string;
}

/**
 * Makes csv-parse accept malformed rows, so that Sheaf can check them and say what is wrong. It drops the padding
 * before each cell, and `toCells` drops the padding after. Its own `rtrim` cannot be used: that gives up on the whole
 * file at a cell such as `"Big" Al`, and at a no-break space after a closing quote.
 */
export const PARSING = {
  record_delimiter: '\n',
  relax_column_count: true,
  relax_quotes: true,
  skip_empty_lines: true,
  ltrim: true,
  raw: true,
};

/** Whether a cell has nothing in it but space. */
export function isBlank(cell: string): boolean {
  return cell.trim() === '';
}

/** Turns what csv-parse gives to `on_record` into cells that have no padding outside their quotes. */
export function toCells(parsed: unknown, lastLine: number, delimiter: string): Cells {
  const { record, raw } = parsed as Parsed;
  const line = record.reduce((first, cell) => first - countNewlines(cell), lastLine);
  const isPlain = (cell: string): boolean => !cell.startsWith('"') && cell === cell.trimEnd();
  if (record.every(isPlain)) return { line, cells: record, hasRunawayQuote: false };

  const pieces = raw.split(delimiter);
  let hasRunawayQuote = false;
  const cells = record.map((cell) => {
    // `raw` has only the first byte of a delimiter that is not ASCII. The whole row then stands in for the cell.
    const written = delimiter > '\x7f' ? raw : pieces.splice(0, cell.split(delimiter).length).join(delimiter);
    if (written.includes(inQuotes(cell))) return cell;
    // csv-parse leaves a cell in its quotes if anything follows the closing one, even padding.
    const text = cell.trimEnd();
    const inner = text.slice(1, -1);
    if (text === `"${inner}"` && written.includes(inQuotes(inner))) return inner;
    hasRunawayQuote ||= text.includes('\n') || text.includes(delimiter);
    return text;
  });
  return { line, cells, hasRunawayQuote };
}

function inQuotes(text: string): string {
  return `"${text.replaceAll('"', '""')}"`;
}
