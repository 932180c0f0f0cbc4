import { note } from '../output.js';
import { shorten } from '../text.js';
import { type Cells, isBlank } from './cells.js';
import { isTableOf, usualWidth } from './delimiter.js';
import { foldName, unreadable } from './row.js';

// An email address, a URL, or a number, amount, date or time: what a column may hold, but is seldom called.
const VALUE = /^[^\s@]+@[^\s@]+$|^\w+:\/\/|^[-+($€£]*\d[\d\s.,:/()TZ+%€-]*$/;

// What columns are often called, as `foldName` spells it.
const COMMON_NAMES = new Set(
  `id key code sku name firstname lastname surname fullname username user customer contact company email emailaddress
  phone address street city town state region country zip postcode language department team role title subject message
  description note notes comment status type category product item plan group tag tags`.split(/\s+/),
);
// As in "Exported by: Ada".
const CAPTION = /:\s/;
// Ways to spell a name that set it apart from ordinary words: first_name or firstName, and FIRST NAME.
const NAME_STYLES = [/^\p{Ll}[\p{L}\d_-]*$/u, /^\p{Lu}[\p{Lu}\d _-]+$/u];
const MOST_TITLE_ROWS = 10;

const isValue = (cell = ''): boolean => VALUE.test(cell.trim());
const filled = ({ cells }: Cells): string[] => cells.filter((cell) => !isBlank(cell));
const isNames = (row: Cells): boolean => !row.cells.some(isValue);

/**
 * Finds the header among a table's first rows. A title is skipped only if it has one cell, and an empty row lies
 * between it and a wider header. Any other ambiguity stops the import, since a wrong guess would send wrong requests.
 * @param expected The names that the task's schema and --id-column lead it to expect.
 */
export function findHeader(rows: [Cells, ...Cells[]], expected: string[]): Cells {
  const [first] = rows;
  const wider = widerHeader(rows);
  if (wider && isNames(wider) && isSetApart(rows, wider) && filled(first).length === 1) {
    note(`line ${wider.line} is the header. The title above it is skipped.`);
    return wider;
  }
  const rival = wider ?? rivalHeader(rows) ?? headerAmongWords(rows, expected);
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
  const isConfirmed = !rows.every(isNames) || countIn(first, new Set([...COMMON_NAMES, ...expected.map(foldName)])) > 0;
  if (!isConfirmed && rows.length > 1) {
    note(`line ${first.line} (${quote(first)}) is taken for the header. If it is a title, add --header-line.`);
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

/** A later row that reads more like a header than the first, for tables in which no values show where the rows start. */
function headerAmongWords(rows: [Cells, ...Cells[]], expected: string[]): Cells | undefined {
  const [first] = rows;
  const end = rows.findIndex((row, at) => at > MOST_TITLE_ROWS || !isNames(row));
  const later = rows.slice(1, end < 0 ? undefined : end);
  const wanted = new Set(expected.map(foldName));
  if (countIn(first, wanted) > 0) return undefined;
  const common = (row: Cells): number => countIn(row, COMMON_NAMES);
  const isMostlyCommon = (row: Cells): boolean => common(row) * 2 >= filled(row).length;
  // One common name proves little in a row of several cells: "user" may be somebody's role.
  const least = Math.max(common(first) + 1, Math.min(2, first.cells.length));
  const named =
    later.find((row) => countIn(row, wanted) > 0) ?? later.find((row) => isMostlyCommon(row) && common(row) >= least);
  if (named || isMostlyCommon(first)) return named;

  const hasOwnStyle = (row: Cells): boolean =>
    row !== rows.at(-1) &&
    filled(row).length > 1 &&
    NAME_STYLES.some((style) =>
      rows.every((other) => filled(other).every((cell) => style.test(cell)) === (other === row)),
    );
  const hasCaption = (row: Cells): boolean => row.cells.some((cell) => CAPTION.test(cell));
  // A merged cell is sometimes saved once for each column that it covers.
  const isMerged = filled(first).length > 1 && new Set(filled(first)).size === 1;
  const underTitle = hasCaption(first) || isMerged ? later.find((row) => !hasCaption(row)) : undefined;
  return later.find(hasOwnStyle) ?? underTitle;
}

function countIn(row: Cells, names: Set<string>): number {
  return filled(row).filter((cell) => names.has(foldName(cell))).length;
}

/** Whether an empty row lies just above this one. */
function isSetApart(rows: Cells[], row: Cells): boolean {
  const above = rows[rows.indexOf(row) - 1];
  return above !== undefined && row.line > above.line + above.cells.join('').split('\n').length;
}

function quote(row: Cells): string {
  return `"${shorten(filled(row).join(', '), 40)}"`;
}
