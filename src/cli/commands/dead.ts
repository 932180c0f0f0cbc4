import type { Command } from 'commander';
import type { DeadLetter, DeadLetterSelection, TaskClient } from '../../index.js';
import type { AnswerFlags, AskingFlags, GlobalFlags } from '../command.js';
import { addCommand, jsonFlag, wholeNumber, withFlags, yesFlag } from '../command.js';
import { CommandError, EXIT, interruptible } from '../exit.js';
import { withTask } from '../find-task.js';
import { answer, type Column, confirm, note, numberColumn, print, printAll, table } from '../output.js';
import { counted, digits, printable, shorten, timestamp, toJson } from '../text.js';

/** The flags that narrow a command to some of a task's letters. */
interface Filter {
  group?: string;
  campaign?: string;
}

interface ListFlags extends AnswerFlags, Filter {
  limit: number;
  cursor?: string;
}

interface SelectingFlags extends AskingFlags, Filter {
  all?: boolean;
  includeMayHaveRun?: boolean;
}

const RETRY_SKIPS =
  '"sheaf dead retry" skips letters that may have run, unless told to include them. It always skips superseded ones,\n' +
  'whose id has been sent again.';

// The error and the arguments share what the other columns leave of the terminal.
const TEXT_WIDTH = Math.max(20, Math.floor(((process.stdout.columns || 180) - 76) / 2));

const LETTER_COLUMNS: Column<DeadLetter>[] = [
  { title: 'ID', cell: ({ id }) => id },
  { title: 'FAILED', cell: ({ failedAt }) => timestamp(failedAt) },
  { title: 'MAY HAVE RUN', cell: ({ mayHaveRun }) => (mayHaveRun ? 'yes' : 'no') },
  { title: 'SUPERSEDED', cell: ({ superseded }) => (superseded ? 'yes' : 'no') },
  { title: 'ERROR', cell: ({ error }) => shorten(printable(`${error.name}: ${error.message}`), TEXT_WIDTH) },
  { title: 'ARGS', cell: ({ args, raw }) => shorten(raw ?? toJson(args), TEXT_WIDTH) },
];

const GROUP_COLUMNS: Column<{ group: string; count: number }>[] = [
  numberColumn('COUNT', ({ count }) => digits(count)),
  { title: 'GROUP', cell: ({ group }) => group },
];

/** Declares `sheaf dead` and its subcommands. */
export function declareDead(program: Command): void {
  const parent = addCommand(program, 'dead', 'look at failed requests, run them again or delete them', [
    'dead list send-email',
    'dead retry send-email --all',
  ]);
  const limit = ['--limit <count>', 'how many to print', wholeNumber(1, 1_000), 20] as const;
  const group = ['--group <group>', 'only those with this kind of error'] as const;
  const campaign = ['--campaign <name>', 'only those of this campaign'] as const;
  const addSelecting = (name: 'retry' | 'remove', description: string): Command =>
    addCommand(parent, `${name} <task> [ids...]`, description, [
      `dead ${name} send-email invoice-1042`,
      `dead ${name} send-email --all --yes`,
      `dead ${name} send-email --campaign spring`,
    ])
      .option('--all', 'every dead letter of the task')
      .option(...group)
      .option(...campaign)
      .addOption(yesFlag())
      .addOption(jsonFlag())
      .action(withFlags({ retry, remove }[name]));

  addCommand(parent, 'list <task>', 'list dead letters, newest first', ['dead list send-email --limit 50'])
    .option(...limit)
    .option('--cursor <cursor>', 'go on from an earlier page')
    .option(...group)
    .option(...campaign)
    .addOption(jsonFlag())
    .action(withFlags(list));
  addCommand(parent, 'groups <task>', 'count dead letters by kind of error', ['dead groups send-email'])
    .option(...limit)
    .option(...campaign)
    .addOption(jsonFlag())
    .action(withFlags(groups));
  addCommand(parent, 'show <task> <id>', 'print one, with its arguments and stack', [
    'dead show send-email invoice-1042',
  ])
    .addOption(jsonFlag())
    .action(withFlags(show));
  addSelecting('retry', 'send dead letters back to the buffer').option(
    '--include-may-have-run',
    'also those whose work may already be done',
  );
  addSelecting('remove', 'delete dead letters');
  addCommand(parent, 'export <task>', 'print every dead letter as JSON Lines', ['dead export send-email > dead.jsonl'])
    .option(...group)
    .option(...campaign)
    .action(withFlags(exportAll));
}

/** Prints a page of dead letters, newest first. */
function list(flags: ListFlags, name: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    const { limit, cursor, group, campaign } = flags;
    const page = await task.deadLetters.list({ limit, cursor, group, campaign });
    if (flags.json) return print(toJson({ items: page.items, cursor: page.cursor ?? null }));
    print(page.items.length > 0 ? table(LETTER_COLUMNS, page.items) : describeNone(flags));
    if (page.items.some((letter) => letter.mayHaveRun || letter.superseded)) print(`\n${RETRY_SKIPS}`);
    if (page.cursor) print(`\nThere are more. For the next page, add --cursor ${page.cursor}`);
  });
}

/** Counts dead letters by kind of error. */
function groups(flags: ListFlags, name: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    const found = await task.deadLetters.groups({ limit: flags.limit, campaign: flags.campaign });
    if (flags.json) print(toJson(found));
    else print(found.length > 0 ? table(GROUP_COLUMNS, found) : describeNone(flags));
  });
}

/** Prints one dead letter in full. */
function show(flags: AnswerFlags, name: string, id: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    const letter = await task.deadLetters.get(id);
    if (!letter) throw new CommandError(`task "${name}" has no dead letter with the id "${id}".`, EXIT.failed);
    print(flags.json ? toJson(letter) : describe(letter));
  });
}

/** Prints every dead letter as JSON Lines. */
function exportAll(flags: GlobalFlags & Filter, name: string): Promise<void> {
  async function* lines(task: TaskClient): AsyncGenerator<string> {
    let cursor: string | undefined;
    do {
      const page = await task.deadLetters.list({ cursor, group: flags.group, campaign: flags.campaign });
      for (const letter of page.items) yield `${toJson(letter)}\n`;
      cursor = page.cursor;
    } while (cursor);
  }
  return withTask(flags, name, (task) => printAll(lines(task)));
}

/** Sends dead letters back to the buffer. */
function retry(flags: SelectingFlags, name: string, ids: string[]): Promise<void> {
  const { includeMayHaveRun } = flags;
  const which = selection(flags, ids);
  return withTask(flags, name, async (task) => {
    const risk = includeMayHaveRun ? ', even those whose work may already be done' : '';
    await confirm(flags, `run ${await describeSelection(task, which)} again${risk}`);
    const { retried, skipped } = await interruptible(
      () => task.deadLetters.retry(which, { includeMayHaveRun }),
      'Some may have been sent back. The rest are still dead letters.',
    );
    answer(flags, { task: name, retried, skipped }, `Sent ${counted(retried, 'dead letter')} back to "${name}".`);
    if (skipped > 0) note(describeSkipped(skipped, includeMayHaveRun));
    noteMissing(ids, retried + skipped);
    if (skipped > 0 && ids.length > 0) process.exitCode = EXIT.failed;
  });
}

/** Deletes dead letters. */
function remove(flags: SelectingFlags, name: string, ids: string[]): Promise<void> {
  const which = selection(flags, ids);
  return withTask(flags, name, async (task) => {
    await confirm(flags, `delete ${await describeSelection(task, which)} for good`);
    const removed = await interruptible(
      () => task.deadLetters.remove(which),
      'Some may be removed. The rest are still dead letters.',
    );
    answer(flags, { task: name, removed }, `Removed ${counted(removed, 'dead letter')} of "${name}".`);
    noteMissing(ids, removed);
  });
}

function selection({ all, group, campaign }: SelectingFlags, ids: string[]): DeadLetterSelection {
  const ways = [ids.length > 0, all, group !== undefined || campaign !== undefined].filter(Boolean);
  if (ways.length !== 1)
    throw new CommandError(
      'say which dead letters, in one way: their ids, --all, or --group and --campaign, alone or together.',
    );
  if (campaign !== undefined) return { campaign, group };
  if (group !== undefined) return { group };
  return all ? 'all' : [...new Set(ids)];
}

async function describeSelection(task: TaskClient, which: DeadLetterSelection): Promise<string> {
  if (which === 'all') return `${counted((await task.stats()).dead, 'dead letter')} of "${task.name}"`;
  if ('length' in which) return `${counted(which.length, 'dead letter')} of "${task.name}"`;
  const { group, campaign }: Filter = which;
  const where = [group !== undefined && `the group "${group}"`, campaign !== undefined && `campaign "${campaign}"`]
    .filter(Boolean)
    .join(' of ');
  const { items } = await task.deadLetters.list({ group, campaign, limit: 1 });
  if (items.length > 0) return `the dead letters of "${task.name}" in ${where}`;
  const lister = group === undefined ? 'sheaf campaign list' : 'sheaf dead groups';
  throw new CommandError(`no dead letter is in ${where}. "${lister}" lists them.`, EXIT.failed);
}

/** Says that nothing was found, in such a way that a mistyped filter does not pass for a task with no letters. */
function describeNone({ group, campaign }: Filter): string {
  if (group !== undefined) return 'None in that group. "sheaf dead groups" lists the groups.';
  if (campaign !== undefined) return 'None in that campaign. "sheaf campaign list" lists the campaigns.';
  return 'No dead letters.';
}

function describeSkipped(count: number, includeMayHaveRun = false): string {
  const were = count === 1 ? 'was' : 'were';
  const forGood = `${were} superseded (the id has been sent again) or in a cancelled campaign`;
  if (includeMayHaveRun) return `skipped ${digits(count)} that ${forGood}.`;
  const advice = 'To run those that may have run, add --include-may-have-run.';
  return `skipped ${digits(count)} that may have run or ${forGood}. ${advice}`;
}

function noteMissing(ids: string[], found: number): void {
  const missing = new Set(ids).size - found;
  if (missing <= 0) return;
  note(`${counted(missing, 'id has', 'ids have')} no dead letter.`);
  process.exitCode = EXIT.failed;
}

function describe(letter: DeadLetter): string {
  const { error, raw } = letter;
  const fields = {
    id: letter.id,
    ...(letter.campaign !== undefined && { campaign: letter.campaign }),
    enqueued: timestamp(letter.enqueuedAt),
    failed: timestamp(letter.failedAt),
    retries: String(letter.retries),
    'may have run': letter.mayHaveRun ? 'yes' : 'no',
    superseded: letter.superseded ? 'yes: its id has been sent again, so a retry skips it' : 'no',
    ...(raw === undefined
      ? { args: toJson(letter.args), kwargs: toJson(letter.kwargs), headers: toJson(letter.headers) }
      : { raw }),
    error: `${error.name}: ${error.message}`,
    group: letter.group,
  };
  const lines = Object.entries(fields).map(([label, value]) => `${label.padEnd(13)} ${value}`);
  const stack = error.stack ? ['', ...error.stack.split('\n').map((line) => `  ${line}`)] : [];
  return [...lines, ...stack].map(printable).join('\n');
}
