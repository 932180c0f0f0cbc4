// Writes the outcomes of a campaign's requests as JSON Lines or CSV.
import { type Options, stringify } from 'csv-stringify/sync';
import type { CampaignResult } from '../index.js';
import { printable, toJson } from './json.js';

// Excel reads a CSV file as UTF-8 only if it starts with a byte-order mark.
const CSV_HEADER = '\ufeffid,state,value,error\n';

// Values and errors may hold what strangers typed. A cell that starts as a formula does gets an apostrophe before it,
// and a cell is quoted if it has a character at which some spreadsheet would start another.
const CSV: Options = { escape_formulas: true, quoted_match: /[;\t\r\n]/ };

/** A line of JSON for each result. */
export async function* asJsonLines(results: AsyncIterable<CampaignResult>): AsyncGenerator<string> {
  for await (const { id, state, value, error } of results) yield `${toJson({ id, state, value, error })}\n`;
}

/** A header, and a row for each result. */
export async function* asCsv(results: AsyncIterable<CampaignResult>): AsyncGenerator<string> {
  yield CSV_HEADER;
  for await (const { id, state, value, error } of results) {
    yield stringify([[id, state, value, error && `${error.name}: ${error.message}`].map(toCell)], CSV);
  }
}

/** Text and numbers stay as they are, and any other value becomes JSON. */
function toCell(value: unknown): string | number | bigint | undefined {
  if (value === undefined || typeof value === 'number' || typeof value === 'bigint') return value;
  if (value instanceof Date) return value.toJSON();
  if (typeof value !== 'string') return toJson(value);
  // Line breaks and tabs are part of a cell. Other control characters are escaped, as in all output.
  return value.replace(/\r(?!\n)|[^\t\r\n]+/g, printable);
}
