import { setFlagsFromString } from 'node:v8';
import type { Command } from 'commander';
import { InvalidArgumentError, Option } from 'commander';
import type { App, Call, Campaign, TaskClient } from '../../index.js';
import { describeProgress } from '../campaign/describe.js';
import { progressIfKnown } from '../campaign/find.js';
import { addCommand, canWait, names, sends, wholeNumber, withFlags } from '../command.js';
import { CommandError, EXIT, stopSignal } from '../exit.js';
import { findRecipient, noteIfBuffered, noteIfStalled, requireResults } from '../find-task.js';
import type { Counts } from '../import/follow.js';
import type { CheckedFile, ImportFlags } from '../import/row.js';
import type { Sender } from '../import/send.js';
import { Source } from '../import/source.js';
import { openApp } from '../open-app.js';
import { answer, note, print } from '../output.js';
import { counted, digits, printable, toJson } from '../text.js';

const SHOWN_CALLS = 10;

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
    .option('--append', 'add the rows even if the open campaign has requests that are not in the file')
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

/** Checks a whole file, and then sends a request for each of its rows. */
async function enqueue(flags: ImportFlags, name: string, path: string): Promise<void> {
  checkFlags(flags);
  // An import makes much garbage and keeps little. Left alone, V8 lets its heap grow to several times what is live.
  setFlagsFromString('--optimize-for-size');
  // These bring in the CSV parser and the progress bar, which no other command needs.
  const { openRows } = await import('../import/open-rows.js');
  const { checkRows } = await import('../import/check.js');
  const app = await openApp(flags, { allowEviction: flags.allowEviction });
  let source: Source | undefined;
  try {
    const task = await recipient(app, name, flags);
    const { campaign: campaignName, priority } = flags;
    const campaign = campaignName === undefined ? undefined : task.campaign(campaignName, { priority });
    source = await Source.open(path, flags.encoding);
    const rows = await openRows(source, path, flags, task);
    const file = await checkRows(rows, task, flags);
    await source.requireUnchanged();
    if (flags.dryRun) await preview(name, file, flags);
    else await send(task, campaign, file, flags);
  } finally {
    await source?.close();
    await app.close();
  }
}

function checkFlags({ idColumn, idPrefix, skipRepeats, campaign, append }: ImportFlags): void {
  if (idPrefix !== undefined && idColumn === undefined) throw new CommandError('--id-prefix needs --id-column.');
  if (append && campaign === undefined) throw new CommandError('--append needs --campaign.');
  if (skipRepeats && idColumn === undefined && campaign === undefined)
    throw new CommandError('--skip-repeats needs --id-column or --campaign.');
}

async function recipient(app: App, name: string, flags: ImportFlags): Promise<TaskClient> {
  // A dry run needs no Redis. But if the user's app lacks the task, the name is checked as for a real run. Otherwise a
  // misspelt name would pass, with no schema checked.
  const isLacking = flags.app !== undefined && !('rule' in app.taskNamed(name));
  if (flags.dryRun && !isLacking) return app.taskNamed(name);
  await app.connect();
  const task = await findRecipient(app, name, flags);
  // A campaign counts its outcomes even if the task stores no results.
  if (flags.wait && flags.campaign === undefined) await requireResults(task);
  return task;
}

async function preview(name: string, file: CheckedFile, flags: ImportFlags): Promise<void> {
  const first: Call[] = [];
  for await (const { call } of file.calls()) if (first.push(call) === SHOWN_CALLS) break;
  if (!flags.json) for (const call of first) print(toJson(call));
  const shown = file.total > first.length ? ` These are the first ${first.length}.` : '';
  const repeats = file.repeats > 0 ? ` Would skip ${counted(file.repeats, 'repeated row')}.` : '';
  const sentence = `Would send ${counted(file.total, 'request')} to ${describeRecipient(name, flags)}.${shown}${repeats}`;
  answer(flags, { ...describeFile(name, file, flags), requests: first }, sentence);
}

/** The fields with which each JSON answer starts. */
function describeFile(task: string, { total, repeats }: CheckedFile, flags: ImportFlags): object {
  return { task, campaign: flags.campaign, rows: total + repeats, repeats: flags.skipRepeats ? repeats : undefined };
}

function describeRecipient(task: string, { campaign }: ImportFlags): string {
  return campaign === undefined ? `"${task}"` : `campaign "${campaign}" of "${task}"`;
}

async function send(
  task: TaskClient,
  campaign: Campaign | undefined,
  file: CheckedFile,
  flags: ImportFlags,
): Promise<void> {
  const { Sender } = await import('../import/send.js');
  const { requireSameImport } = await import('../import/rerun.js');
  if (campaign) {
    await requireSameImport(task, campaign, file, flags);
    // This creates the campaign, or refuses a --priority that is not the one it has.
    await campaign.add([], () => ({ args: [] }));
  }
  if (file.total > 0) await noteIfStalled(task);
  const interrupt = new AbortController();
  void stopSignal().then((signal) => {
    note('stopping, once Redis has answered. A second signal ends it at once.');
    interrupt.abort(signal);
  });
  const sender = new Sender(task, campaign, file, flags);
  await sender.send(interrupt.signal);
  if (campaign) await noteIfHeld(campaign);

  const { accepted, duplicates } = sender;
  const summary = { ...describeFile(task.name, file, flags), accepted, duplicates };
  const sentences = [
    `Sent ${counted(accepted, 'request')} to ${describeRecipient(task.name, flags)}.`,
    file.repeats > 0 && `Skipped ${counted(file.repeats, 'repeated row')}.`,
    duplicates > 0 && `Skipped ${digits(duplicates)} ${campaign ? 'that the campaign' : 'whose id Redis'} already had.`,
  ];
  if (!flags.json) print(printable(sentences.filter(Boolean).join(' ')));
  if (!flags.wait) return flags.json ? print(toJson(summary)) : undefined;

  if (flags.timeout !== undefined) setTimeout(() => interrupt.abort(), flags.timeout * 1000);
  if (campaign) await waitForCampaign(task, campaign, summary, interrupt.signal, flags);
  else await waitForRequests(task, sender, summary, interrupt.signal, flags);
}

/** Warns if a campaign's requests will not run, for now or ever. */
async function noteIfHeld(campaign: Campaign): Promise<void> {
  const progress = await progressIfKnown(campaign);
  if (progress?.paused) note(`campaign "${campaign.name}" is paused, so its requests wait until it is resumed.`);
  if (progress?.state === 'cancelled' || progress?.state === 'abandoned') {
    note(`campaign "${campaign.name}" was ${progress.state}, and stays so.`);
  }
}

async function waitForCampaign(
  task: TaskClient,
  campaign: Campaign,
  summary: object,
  stop: AbortSignal,
  flags: ImportFlags,
): Promise<void> {
  const { concludeWait, followCampaign } = await import('../campaign/follow.js');
  const progress = await followCampaign(campaign, stop);
  answer(flags, { ...summary, ...progress }, describeProgress(campaign.name, progress));
  concludeWait(task, campaign.name, progress);
}

async function waitForRequests(
  task: TaskClient,
  sender: Sender,
  summary: object,
  stop: AbortSignal,
  flags: ImportFlags,
): Promise<void> {
  const { follow } = await import('../import/follow.js');
  await noteIfBuffered(task);
  const { total: _total, ...ended } = await follow(task, sender.groups, stop);
  answer(flags, { ...summary, ...ended }, describeEnd(ended));
  if (ended.pending > 0 && !stop.aborted) note('the task is empty, so the missing results expired or were not stored.');
  if (ended.expired > 0) note('some results expired before they were read. To keep them longer, raise resultExpires.');
  if (ended.failed > 0) note(`to see why, run: sheaf dead list ${task.name}`);
  if (ended.pending + ended.expired > 0) process.exitCode = EXIT.pending;
  if (ended.failed + ended.revoked > 0) process.exitCode = EXIT.failed;
}

function describeEnd({ succeeded, failed, revoked, expired, pending }: Omit<Counts, 'total'>): string {
  const parts = [
    `${digits(succeeded)} succeeded`,
    `${digits(failed)} failed`,
    revoked > 0 && `${digits(revoked)} revoked`,
    expired > 0 && `${digits(expired)} ended with an expired result`,
    pending > 0 && `${digits(pending)} with no result`,
  ];
  return `${parts.filter(Boolean).join(', ')}.`;
}
