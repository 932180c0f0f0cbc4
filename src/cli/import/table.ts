import { Readable } from 'node:stream';
import { CsvError, parse } from 'csv-parse';
import { CommandError } from '../exit.js';
import { counted, shellWord, shorten } from '../text.js';
import { type Cells, isBlank, PARSING, toCells } from './cells.js';
import { findDelimiter, sampleRows } from './delimiter.js';
import { findHeader } from './header.js';
import { type ImportFlags, MAX_ROW_LENGTH, type Row, unreadable } from './row.js';
import { countNewlines, type Source } from './source.js';

/** How a CSV or TSV file is laid out. */
export interface Layout {
  delimiter: string;
  /** The header as the file has it, if it has one. */
  header: Cells | undefined;
  /** The name of each column in a request. One with no name must be empty. */
  names: string[];
  /** Where the rows start. */
  fromLine: number;
}

const QUOTING = 'A cell that starts with a quote must end with one, and have each quote inside it doubled.';

/** Works out a table's layout from the start of its text, the flags, and the fields of the task's schema. */
export function findLayout(sample: string, flags: ImportFlags, fields: string[]): Layout {
  const { headerLine, columns } = flags;
  // Excel's way to name the delimiter.
  const declared = /^"?sep=(.)"?\n/i.exec(sample)?.[1];
  const firstLine = headerLine ?? (declared ? 2 : 1);
  const delimiter = flags.delimiter ?? declared ?? (flags.format === 'tsv' ? '\t' : findDelimiter(sample, firstLine));
  const [first, ...others] = sampleRows(sample, delimiter, firstLine);
  if (headerLine && first?.line !== headerLine)
    throw new CommandError(`--header-line: line ${headerLine} has no header.`);
  const expected = flags.idColumn === undefined ? fields : [...fields, flags.idColumn];
  const header = first && (headerLine ? first : columns ? undefined : findHeader([first, ...others], expected));
  const names = columns ?? header?.cells.map((cell) => cell.trim()) ?? [];
  const twice = firstRepeat(names.filter(Boolean));
  if (twice) throw unreadable(header?.line ?? 1, `two columns are named "${shorten(twice, 40)}". Rename one.`);
  const fromLine = header ? header.line + countNewlines(header.cells.join('')) + 1 : firstLine;
  return { delimiter, header, names, fromLine };
}

/** Reads the rows that are not empty, each as an object of text. */
export async function* tableRows(source: Source, layout: Layout): AsyncGenerator<Row> {
  const { delimiter, fromLine } = layout;
  let last = { lines: fromLine - 1, empty_lines: 0 };
  const parser = parse({
    ...PARSING,
    delimiter,
    from_line: fromLine,
    max_record_size: MAX_ROW_LENGTH,
    on_record: (parsed, info) => {
      last = info;
      return toRow(layout, toCells(parsed, info.lines, delimiter)) as never;
    },
  });
  const text = Readable.from(source.text(), { highWaterMark: 1 });
  try {
    yield* text.on('error', (error) => parser.destroy(error)).pipe(parser);
  } catch (error) {
    if (!(error instanceof CsvError)) throw error;
    // csv-parse names the line at which it gave up, which for an open quote is the last of the file.
    const line = last.lines + 1 + parser.info.empty_lines - last.empty_lines;
    throw unreadable(line, `a quote in this row is not closed where its cell ends. ${QUOTING}`);
  } finally {
    text.destroy();
  }
}

function toRow(layout: Layout, { line, cells, hasRunawayQuote }: Cells): Row | undefined {
  const { names, header, delimiter, fromLine } = layout;
  if (cells.every(isBlank)) return undefined;
  // Files that were joined repeat their header. In a single column, the same text may also be a value.
  if (header?.cells.every((name, at) => name.trim() === cells[at]?.trim())) {
    if (names.length > 1) return undefined;
    const asValue = `--columns ${shellWord(names.join())} --first-line ${fromLine} and no --header-line`;
    return { line, fault: `it repeats the header. If files were joined, delete it. If it is a value, use ${asValue}.` };
  }
  if (hasRunawayQuote) return { line, fault: `a quote is out of place. ${QUOTING}` };

  const stray = cells.findIndex((cell, at) => !names[at] && !isBlank(cell));
  if (stray >= names.length || cells.length <= names.findLastIndex(Boolean)) {
    const advice = stray < 0 ? '' : ` A cell with ${JSON.stringify(delimiter)} in it needs quotes.`;
    return {
      line,
      fault: `it has ${counted(cells.length, 'cell')}, and there are ${counted(names.length, 'column')}.${advice}`,
    };
  }
  if (stray >= 0) return { line, fault: `column ${stray + 1} has a value, but no name in the header.` };
  return { line, value: Object.fromEntries(names.map((name, at) => [name, cells[at]]).filter(([name]) => name)) };
}

function firstRepeat(names: string[]): string | undefined {
  const seen = new Set<string>();
  return names.find((name) => seen.size === seen.add(name).size);
}
