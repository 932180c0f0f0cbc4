import type { Call } from '../../index.js';
import type { SendingFlags } from '../command.js';
import { CommandError } from '../exit.js';
import { shorten } from '../text.js';

/** The flags of `sheaf enqueue`. */
export interface ImportFlags extends SendingFlags {
  format?: 'csv' | 'tsv' | 'jsonl';
  encoding: string;
  delimiter?: string;
  headerLine?: number;
  firstLine?: number;
  lastLine?: number;
  columns?: string[];
  idColumn?: string;
  idPrefix?: string;
  dryRun?: boolean;
}

/** A row of a file, with the line that it starts on. A bad row has a fault in place of a value. */
export interface Row {
  line: number;
  value?: unknown;
  fault?: string;
}

/** Reads a file's rows from the start, as often as it is called. */
export type Rows = () => AsyncGenerator<Row>;

/** The most text that one row may take. A request is smaller still, so this only bounds the memory of a wrong file. */
export const MAX_ROW_LENGTH = 8 * 1024 * 1024;

/** The error for a line past which a file cannot be read. */
export function unreadable(line: number, reason: string): CommandError {
  return new CommandError(`line ${line}: ${reason} Nothing was sent.`);
}

/** A column's name, without the ways in which people vary it: letter case, spaces, hyphens and underscores. */
export function foldName(name: string): string {
  return name.toLowerCase().replace(/[\s_-]/g, '');
}

/** The request for a row. It throws if the row lacks the id that the flags ask for. */
export function toCall(value: unknown, { idColumn, idPrefix = '' }: ImportFlags): Call {
  return idColumn === undefined ? { args: [value] } : { id: idPrefix + idOf(value, idColumn), args: [value] };
}

function idOf(value: unknown, column: string): string {
  const row = (typeof value === 'object' && value !== null ? value : {}) as Record<string, unknown>;
  const name = Object.hasOwn(row, column) ? column : Object.keys(row).find((key) => foldName(key) === foldName(column));
  if (name === undefined) {
    const others = shorten(Object.keys(row).join(', '), 200) || 'none';
    throw new CommandError(`it has no "${column}" for --id-column. Its columns are: ${others}.`);
  }
  const id = row[name];
  if (id === null || String(id).trim() === '') throw new CommandError(`its "${name}" is empty, so it has no id.`);
  if (typeof id === 'string' || typeof id === 'bigint' || Number.isSafeInteger(id)) return String(id);
  throw new CommandError(`its "${name}" must be text or a whole number, to serve as an id.`);
}
