import type { Call } from '../../index.js';
import type { SendingFlags } from '../command.js';
import { CommandError } from '../exit.js';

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
  skipRepeats?: boolean;
  campaign?: string;
  append?: boolean;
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

/** A row as the request that it is sent as. */
export interface RowCall {
  line: number;
  call: Call;
}

/** A file in which every row is good. */
export interface CheckedFile {
  /** How many requests it makes. */
  total: number;
  /** How many more rows it has, which --skip-repeats leaves out. */
  repeats: number;
  /** Reads the requests from the start, as often as it is called. */
  calls(): AsyncGenerator<RowCall>;
}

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
