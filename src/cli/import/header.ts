import { note } from '../output.js';
import { shorten } from '../text.js';
import { type Cells, isBlank } from './cells.js';
import { isTableOf, usualWidth } from './delimiter.js';
import { unreadable } from './row.js';

// An email address, a URL, or a number, amount, date or time: what a column may hold, but is seldom called.
const VALUE = /^[^\s@]+@[^\s@]+$|^\w+:\/\/|^[-+($€£]*\d[\d\s.,:/()TZ+%€-]*$/;

const isValue = (cell = ''): boolean => VALUE.test(cell.trim());
const filled = ({ cells }: Cells): string[] => cells.filter((cell) => !isBlank(cell));
const isNames = (row: Cells): boolean => !row.cells.some(isValue);

/**
 * Finds the header among a table's first rows. A title is skipped only if it has one cell, and an empty row lies
 * between it and a wider header. Any other ambiguity stops the import,
 * since a wrong guess would send wrong requests.
 */
export function findHeader(rows: [Cells, ...Cells[]]): Cells {
  const [first] = rows;
  const wider = widerHeader(rows);
  if (wider && isNames(wider) && isSetApart(rows, wider) && filled(first).length === 1) {
    note(`line ${wider.line} is the header. The title above it is skipped.`);
    return wider;
  }
  const rival = wider ?? rivalHeader(rows);
  if (rival) {
    const advice =
      wider && first.cells.length === 1
        ? 'If the file has one column, name a --delimiter that is in none of its cells.'
        : `If line ${first.line} is, add --header-line ${first.line}.`;
    const ambiguity = `${quote(first)} may be a title. If line ${rival.line} (${quote(rival)}) is the header`;
    throw unreadable(first.line, `${ambiguity}, add --header-line ${rival.line}. ${advice}`);
  }
  if (!isNames(first)) {
    const advice = `If the file has none, name its columns with --columns. If this is one, add --header-line ${first.line}.`;
    throw unreadable(first.line, `${quote(first)} looks like a row, not a header. ${advice}`);
  }
  return first;
}

/** The first row that fills the table's width, if the first row of all has too few names to be the header. */
function widerHeader(rows: [Cells, ...Cells[]]): Cells | undefined {
  const { width } = usualWidth(rows.slice(1));
  const [first] = rows;
  const isTableWider = first.cells.length < width && isTableOf(width, rows.slice(1));
  const most = Math.max(...rows.filter(({ cells }) => cells.length === width).map((row) => filled(row).length));
  const isPadded = first.cells.length === width && filled(first).length < most;
  if (!isTableWider && !isPadded) return undefined;
  const wider = rows.find((row) => filled(row).length >= most && row !== first);
  if (!wider || filled(first).length >= filled(wider).length) return undefined;
  // If the wider row holds values and the first row has several names, the first row is a header with a name missing.
  // The check of each row reports that.
  return isNames(wider) || filled(first).length === 1 ? wider : undefined;
}

/** A later row that is as likely to be the header as the first, though it is no wider. */
function rivalHeader(rows: [Cells, ...Cells[]]): Cells | undefined {
  const [first, second, third] = rows;
  const valuesFrom = rows.findIndex((row, at) => at > 0 && !isNames(row));
  const above = rows[valuesFrom - 1];
  if (above && above !== first && filled(above).length >= filled(first).length) {
    const below = rows.slice(valuesFrom);
    const namesValues = (cell: string, at: number): boolean =>
      !isBlank(cell) && below.filter(({ cells }) => isValue(cells[at])).length >= below.length * 0.75;
    if (above.cells.some(namesValues) && below.length >= valuesFrom - 1) return above;
  }
  // An empty row under the first, unless the whole table is spaced like that.
  return second && third && isNames(second) && isSetApart(rows, second) && !isSetApart(rows, third)
    ? second
    : undefined;
}

/** Whether an empty row lies just above this one. */
function isSetApart(rows: Cells[], row: Cells): boolean {
  const above = rows[rows.indexOf(row) - 1];
  return above !== undefined && row.line > above.line + above.cells.join('').split('\n').length;
}

function quote(row: Cells): string {
  return `"${shorten(filled(row).join(', '), 40)}"`;
}
