import { type Command, Option } from 'commander';
import type { App, ScheduleOptions, ScheduleStatus } from '../../index.js';
import type { AnswerFlags, ArgumentFlags, AskingFlags, SendingFlags } from '../command.js';
import {
  addCommand,
  argumentsOf,
  jsonFlag,
  seconds,
  secondsOrTime,
  sends,
  takesArguments,
  withFlags,
  yesFlag,
} from '../command.js';
import { CommandError } from '../exit.js';
import { didYouMean, findRecipient } from '../find-task.js';
import { withApp } from '../open-app.js';
import { answer, type Column, confirm, note, print, table } from '../output.js';
import { digits, span, timestamp, toJson } from '../text.js';

interface AddFlags extends SendingFlags, ArgumentFlags {
  cron?: string;
  every?: number;
  timezone?: string;
  flush?: boolean;
  overlap?: ScheduleStatus['overlap'];
  expires?: number | string;
}

const COLUMNS: Column<ScheduleStatus>[] = [
  { title: 'SCHEDULE', cell: ({ name }) => name },
  { title: 'ACTION', cell: ({ action, task }) => `${action} ${task}` },
  { title: 'WHEN', cell: ({ cron, every, timezone }) => (every ? `every ${span(every)}` : `${cron} (${timezone})`) },
  { title: 'NEXT RUN', cell: ({ nextRun }) => timestamp(nextRun) },
  { title: 'LAST RUN', cell: ({ lastRun }) => (lastRun ? timestamp(lastRun) : 'never') },
  { title: 'SOURCE', cell: ({ stored }) => (stored ? 'saved' : 'code') },
  { title: 'SKIPPED', cell: describeSkips },
];

/** Declares `sheaf schedules` and its subcommands. Alone, it lists. */
export function declareSchedules(program: Command): void {
  const parent = addCommand(program, 'schedules', 'list, save and remove schedules', [
    'schedules --json',
    'schedules add poll fetch-feed --every 60',
  ]);
  parent
    .command('list', { isDefault: true })
    .description('list the schedules and their next runs (the default)')
    .addOption(jsonFlag())
    .action(withFlags(list));

  const addOne = addCommand(parent, 'add <name> <task>', 'save a schedule, in place of any saved under its name', [
    `schedules add report-42 send-report 42 --cron '0 9 * * 1-5' --timezone Europe/Berlin`,
    'schedules add poll fetch-feed --every 60 --overlap skip',
    `schedules add morning digest --flush --cron '0 7 * * *'`,
  ]);
  const flush = new Option('--flush', 'flush the task instead of calling it');
  const overlap = new Option('--overlap <overlap>', "skip a tick while the last one's request has not ended, or not");
  takesArguments(addOne)
    .addOption(new Option('--cron <expression>', 'when it ticks: five fields, or six with seconds').conflicts('every'))
    .option('--every <seconds>', 'the time between ticks', seconds)
    .option('--timezone <zone>', "the zone of --cron (default: the app's, or UTC without -A)")
    .addOption(flush.conflicts(['args', 'kwargs', 'overlap', 'expires', 'priority']))
    .addOption(overlap.choices(['allow', 'skip']))
    .option('--expires <when>', "revoke a tick's request unless it starts by then: seconds, or ISO text", secondsOrTime)
    .action(withFlags(add));
  sends(addOne);

  addCommand(parent, 'remove <name>', 'remove a saved schedule', ['schedules remove poll --yes'])
    .addOption(yesFlag())
    .addOption(jsonFlag())
    .action(withFlags(remove));
}

/** Lists the schedules in workers' code and those that are saved. */
function list(flags: AnswerFlags): Promise<void> {
  return withApp(flags, async (app) => {
    const all = await app.schedules();
    if (flags.json) print(toJson(all));
    else print(all.length > 0 ? table(COLUMNS, all) : 'No schedules.');
  });
}

function describeSkips({ overlap, skipped, lastSkip }: ScheduleStatus): string {
  if (lastSkip) return `${digits(skipped)}, last at ${timestamp(lastSkip)}`;
  return overlap === 'skip' ? '0' : '-';
}

/** Saves a schedule, and says when it next runs. */
function add(flags: AddFlags, name: string, taskName: string, given: unknown[]): Promise<void> {
  const { cron, every, timezone, flush, kwargs, overlap, expires, priority, allowEviction } = flags;
  const args = argumentsOf(flags, given);
  if (cron === undefined && every === undefined) throw new CommandError('give --cron or --every.');
  if (flush && args.length > 0) throw new CommandError('--flush takes no arguments, since it calls nothing.');
  const save = async (app: App): Promise<void> => {
    const task = await findRecipient(app, taskName, flags);
    // Otherwise arguments that the schema refuses would give a dead letter at every tick.
    if (!flush) await task.check(args, { kwargs });
    const action = flush ? { flush: task } : { task, args, kwargs, overlap, expires, priority };
    await app.saveSchedule(name, { ...action, cron, every, timezone } as ScheduleOptions);

    const namesakes = (await app.schedules()).filter((schedule) => schedule.name === name);
    const saved = namesakes.find(({ stored }) => stored);
    answer(flags, saved, `Saved schedule "${name}".${saved ? ` It next runs at ${timestamp(saved.nextRun)}.` : ''}`);
    if (namesakes.some(({ stored }) => !stored)) note(`a schedule in code is named "${name}" too. Both fire.`);
    if ((await task.status()).workers.length === 0) {
      note(`task "${taskName}" has no worker, so the schedule does not fire until one starts.`);
    }
  };
  return withApp(flags, save, { allowEviction });
}

/** Removes a saved schedule. It asks first, since nothing can read its arguments back. */
function remove(flags: AskingFlags, name: string): Promise<void> {
  return withApp(flags, async (app) => {
    const all = await app.schedules();
    const saved = all.find((schedule) => schedule.stored && schedule.name === name);
    if (!saved) throw new CommandError(await noSuchSchedule(name, all));
    await confirm(flags, `remove the saved schedule "${name}" of "${saved.task}"`);
    await app.removeSchedule(name);
    answer(flags, { name, removed: true }, `Removed schedule "${name}". Requests that it has sent still run.`);
  });
}

async function noSuchSchedule(name: string, all: ScheduleStatus[]): Promise<string> {
  if (all.some((schedule) => schedule.name === name)) {
    return `schedule "${name}" is in your workers' code, not saved. Remove it there.`;
  }
  const known = all.filter(({ stored }) => stored).map((schedule) => schedule.name);
  return `no saved schedule is named "${name}". ${(await didYouMean(name, known)) ?? '"sheaf schedules" lists them.'}`;
}
