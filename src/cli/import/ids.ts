// Gives a row its id.
import { hash } from 'node:crypto';
import { CommandError } from '../exit.js';
import { shorten } from '../text.js';
import { foldName, type ImportFlags } from './row.js';

/** The id that the flags give a row, if they give it one. It throws if the row lacks the column that they name. */
export function idOf(value: unknown, { idColumn, idPrefix = '', campaign }: ImportFlags): string | undefined {
  if (idColumn !== undefined) return idPrefix + idInColumn(value, idColumn);
  return campaign === undefined ? undefined : contentId(value);
}

/**
 * An id made from what a row holds. It does not depend on the row's place in the file, on the order of the columns, or
 * on how their names are spelt, which a schema may change. An import that is run again relies on getting the same ids,
 * so this must give the same in every version.
 */
export function contentId(value: unknown): string {
  return hash('sha256', canonical(value, foldName)).slice(0, 24);
}

/** A value as JSON, with the fields of each object in order. `spell` applies to the outermost names only. */
function canonical(value: unknown, spell = (name: string): string => name): string {
  if (typeof value !== 'object' || value === null)
    return typeof value === 'bigint' ? String(value) : JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map((item) => canonical(item)).join()}]`;
  const fields = Object.entries(value).map(([name, item]) => `${JSON.stringify(spell(name))}:${canonical(item)}`);
  return `{${fields.sort().join()}}`;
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
