import { type Command, InvalidArgumentError, Option } from 'commander';
import { addCommand, canWait, names, sends, wholeNumber, withFlags } from '../command.js';
import type { ImportFlags } from '../import/row.js';

/** Declares `sheaf enqueue`. */
export function declareEnqueue(program: Command): void {
  const command = addCommand(
    program,
    'enqueue <task> <file>',
    'send each row of a CSV, TSV or JSON Lines file, or of -',
    [
      '-A tasks.ts enqueue send-email people.csv --dry-run',
      'enqueue send-email people.csv --id-column email --wait',
      'enqueue send-email people.csv --campaign spring --priority low',
      'enqueue send-email - < people.jsonl',
    ],
  )
    .option('--dry-run', 'check the file and show the first requests, but send nothing')
    .option('--campaign <name>', 'add the rows to this campaign and seal it; a second run is safe')
    .option('--append', 'send the rows even if an earlier run may have sent them under other ids')
    .option('--id-column <name>', "take each request's id from this column, so that a second run is safe")
    .option('--id-prefix <text>', 'put this before each id, to keep imports apart')
    .option('--skip-repeats', 'send only the first row that has each id, and count the rest')
    .addOption(new Option('--format <format>', 'by default, found from the file').choices(['csv', 'tsv', 'jsonl']))
    .option('--encoding <name>', "the file's encoding, such as windows-1252 or utf-16le", encoding, 'utf-8')
    .option('--delimiter <character>', 'what separates cells, or "tab" (default: found from the file)', delimiter)
    .option('--header-line <line>', 'the line that names the columns; those above it are skipped', wholeNumber(1))
    .option('--first-line <line>', 'skip the rows that start before this line', wholeNumber(1))
    .option('--last-line <line>', 'skip the rows that start after this line', wholeNumber(1))
    .option('--columns <names>', 'the names of the columns, for a file with no header', names)
    .action(withFlags(enqueue));
  sends(canWait(command, 'follow the requests to their end, and fail if any does'));
}

function encoding(text: string): string {
  try {
    return new TextDecoder(text).encoding;
  } catch {
    throw new InvalidArgumentError('It must be an encoding such as utf-8, utf-16le, windows-1252 or shift_jis.');
  }
}

function delimiter(text: string): string {
  if (/^(tab|\\t)$/i.test(text)) return '\t';
  if (/^[^"\r\n]$/u.test(text)) return text;
  throw new InvalidArgumentError('It must be one character other than a quote, or "tab".');
}

async function enqueue(flags: ImportFlags, name: string, path: string): Promise<void> {
  const { importFile } = await import('../import/import-file.js');
  await importFile(flags, name, path);
}
