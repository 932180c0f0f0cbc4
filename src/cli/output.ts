// What a command prints, and what it asks.
import { createRequire } from 'node:module';
import { styleText } from 'node:util';
import type { AskingFlags } from './command.js';
import { CommandError, EXIT } from './exit.js';
import { oneLine, printable, toJson } from './text.js';

/** A column of a table. */
export interface Column<Row> {
  title: string;
  cell(row: Row): string;
  isNumber?: boolean;
}

const require = createRequire(import.meta.url);

const WRITE_LENGTH = 64 * 1024;

const BORDERS = ['top', 'top-mid', 'top-left', 'top-right', 'bottom', 'bottom-mid', 'bottom-left', 'bottom-right'];
const RULES = ['left', 'left-mid', 'mid', 'mid-mid', 'right', 'right-mid'];
const NO_LINES = { ...Object.fromEntries([...BORDERS, ...RULES].map((name) => [name, ''])), middle: '  ' };

/** Colours text, if standard output is a terminal that wants colour. */
export function paint(style: Parameters<typeof styleText>[0], text: string): string {
  return process.stdout.isTTY && process.stdout.hasColors() ? styleText(style, text) : text;
}

/** A column of numbers, which is aligned to the right. */
export function numberColumn<Row>(title: string, cell: (row: Row) => string): Column<Row> {
  return { title, cell, isNumber: true };
}

/** Lays out rows under their titles. Every cell is made safe to print. */
export function table<Row>(columns: Column<Row>[], rows: readonly Row[]): string {
  // Loaded on first use, since most commands print no table.
  const Table = require('cli-table3') as typeof import('cli-table3');
  const layout = new Table({
    head: columns.map(({ title }) => paint('bold', title)),
    colAligns: columns.map(({ isNumber }) => (isNumber ? 'right' : 'left')),
    chars: NO_LINES,
    style: { head: [], border: [], 'padding-left': 0, 'padding-right': 0 },
  });
  for (const row of rows) layout.push(columns.map(({ cell }) => printable(cell(row))));
  const lines = layout.toString().split('\n');
  return lines.map((line) => line.trimEnd()).join('\n');
}

/** Prints text that is already safe, and a newline. */
export function print(text: string): void {
  process.stdout.write(`${text}\n`);
}

/** Prints lines that are already safe, no faster than they are read. It stops if the reader leaves or the disk fills. */
export async function printAll(pieces: AsyncIterable<string>): Promise<void> {
  const write = (text: string): Promise<unknown> => new Promise((done) => process.stdout.write(text, done));
  let gathered = '';
  for await (const piece of pieces) {
    if (gathered.length >= WRITE_LENGTH) {
      const failure = await write(gathered);
      if (failure) return;
      gathered = '';
    }
    gathered += piece;
  }
  // Node reports no error for a write that only partly fits on the disk. So the last newline has a write of its own.
  const failure = await write(gathered.slice(0, -1));
  if (!failure) await write(gathered.slice(-1));
}

/** Prints a command's answer: its data with --json, or else one sentence. */
export function answer(flags: { json?: boolean }, data: unknown, sentence: string): void {
  print(flags.json ? toJson(data) : printable(sentence));
}

/** Prints a remark on standard error, so that it stays out of the answer that a script reads. */
export function note(message: string): void {
  process.stderr.write(`sheaf: ${oneLine(message)}\n`);
}

/**
 * Goes on only with --yes, or with a yes from the person at the terminal.
 * @param action What is about to happen, such as `delete 3 dead letters`.
 */
export async function confirm(flags: AskingFlags, action: string): Promise<void> {
  if (flags.yes) return;
  if (!process.stdin.isTTY) throw new CommandError(`this would ${action}. Add --yes to go on.`);
  const { createInterface } = await import('node:readline');
  const terminal = createInterface({ input: process.stdin, output: process.stderr });
  // Ctrl-C and Ctrl-D close the prompt with no answer.
  const reply = await new Promise<string | undefined>((resolve) => {
    terminal.question(`This will ${printable(action)}. Go on? [y/N] `, resolve);
    terminal.on('close', () => resolve(undefined));
  });
  terminal.close();
  if (reply === undefined) process.stderr.write('\n');
  if (!/^\s*y(es)?\s*$/i.test(reply ?? '')) throw new CommandError('nothing was changed.', EXIT.failed);
}
