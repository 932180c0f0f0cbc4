// Gives a row its id.
import { CommandError } from '../exit.js';
import { shorten } from '../text.js';
import { foldName, type ImportFlags } from './row.js';

/** The id that the flags give a row, if they give it one. It throws if the row lacks the column that they name. */
export function idOf(value: unknown, { idColumn, idPrefix = '' }: ImportFlags): string | undefined {
  return idColumn === undefined ? undefined : idPrefix + idInColumn(value, idColumn);
}

function idInColumn(value: unknown, column: string): string {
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
