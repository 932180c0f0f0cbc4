import { extname } from 'node:path';
import type { TaskClient } from '../../index.js';
import { CommandError, messageOf } from '../exit.js';
import { note } from '../output.js';
import { parseJson } from '../text.js';
import { between, checkMargins } from './margins.js';
import { foldName, type ImportFlags, type Row, type Rows, unreadable } from './row.js';
import type { Source } from './source.js';
import { findLayout, tableRows } from './table.js';

const SAMPLE_LENGTH = 256 * 1024;
const JSON_ENDINGS = ['.jsonl', '.ndjson', '.json'];
const BINARY_ENDINGS = ['.xlsx', '.xls', '.ods', '.numbers', '.gz', '.zip'];
const ONE_VALUE_A_LINE = `JSON Lines has one whole value on each line. To convert a JSON array, use: jq -c '.[]'`;

/** Works out how a file is written, and gives a function that reads its rows. */
export async function openRows(source: Source, path: string, flags: ImportFlags, task: TaskClient): Promise<Rows> {
  const ending = extname(path).toLowerCase();
  if (!flags.format && BINARY_ENDINGS.includes(ending)) {
    throw new CommandError(`a ${ending} file is not text. Save or unpack it as CSV, TSV or JSON Lines.`);
  }
  const sample = await sampleOf(source);
  if (sample.trim() === '') throw new CommandError(`${path === '-' ? 'standard input' : path} is empty.`);
  if (sample.slice(0, 4).includes('\0')) {
    throw unreadable(1, "it has NUL bytes, as UTF-16 does. Name the file's encoding, as in --encoding utf-16le.");
  }
  const looksLikeJson = JSON_ENDINGS.includes(ending) || /^\s*(\{\s*["}]|\[\s*["{[\d])/.test(sample);
  if (flags.format ? flags.format === 'jsonl' : looksLikeJson) {
    if (flags.delimiter || flags.headerLine || flags.columns) {
      throw new CommandError('--delimiter, --header-line and --columns are for CSV and TSV, and this is JSON Lines.');
    }
    return () => between(jsonRows(source, flags.format !== undefined), flags);
  }
  const fields = await fieldsOf(task);
  const layout = findLayout(sample, flags, fields);
  const names = spellAsSchema(layout.names, fields);
  return () => checkMargins(between(tableRows(source, { ...layout, names }), flags), flags);
}

async function sampleOf(source: Source): Promise<string> {
  let sample = '';
  for await (const lines of source.text()) {
    sample += lines;
    if (sample.length >= SAMPLE_LENGTH) break;
  }
  return sample;
}

/** Gives a column such as "First Name" the spelling that the task's schema has for it, such as "firstName". */
function spellAsSchema(names: string[], fields: string[]): string[] {
  const spellings = new Map(fields.map((field) => [foldName(field), field]));
  const taken = new Set(names);
  return names.map((name) => {
    const field = spellings.get(foldName(name));
    if (field === undefined || taken.has(field)) return name;
    taken.add(field);
    note(`the column "${name}" is sent as "${field}", as the task's schema spells it.`);
    return field;
  });
}

/** Finds the schema's field names. A Standard Schema does not list them, so this records what it reads from a row. */
async function fieldsOf(task: TaskClient): Promise<string[]> {
  const sought: (string | symbol)[] = [];
  const spy = new Proxy(
    {},
    {
      get: (row, field) => sought.push(field) && Reflect.get(row, field),
      has: (row, field) => sought.push(field) > 0 && field in row,
    },
  );
  await task.check([spy]).catch(() => {});
  // JavaScript itself reads these from any object.
  const builtIn = (field: string): boolean => field in {} || field === 'then' || field === 'toJSON';
  return sought.filter((field) => typeof field === 'string').filter((field) => !builtIn(field));
}

/**
 * Reads a value from each line that is not empty.
 * @param isDeclared Whether --format was given. Without it, a file that is one array is refused as plain JSON.
 */
async function* jsonRows(source: Source, isDeclared: boolean): AsyncGenerator<Row> {
  let line = 0;
  let first: Row | undefined;
  let count = 0;
  for await (const lines of source.text()) {
    for (const whole of lines.slice(0, -1).split('\n')) {
      line++;
      // This also drops the byte-order mark that is left in the middle when files are concatenated.
      const text = whole.trim();
      if (text === '') continue;
      const row = readRow(line, text);
      first ??= row;
      if (++count === 1 && row.fault && /^\[|^\{$/.test(text)) throw unreadable(line, `${ONE_VALUE_A_LINE}.`);
      yield row;
    }
  }
  if (first && count === 1 && Array.isArray(first.value) && !isDeclared) {
    throw unreadable(
      first.line,
      `the file is one array. ${ONE_VALUE_A_LINE}. To send it as one row, add --format jsonl.`,
    );
  }
}

function readRow(line: number, text: string): Row {
  try {
    return { line, value: parseJson(text) };
  } catch (error) {
    return { line, fault: `it is not JSON: ${messageOf(error)}` };
  }
}
