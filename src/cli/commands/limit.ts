import { type Command, Option } from 'commander';
import type { App, Limit, LimitStatus, RateOptions, WindowStatus } from '../../index.js';
import type { AnswerFlags, KeyFlags } from '../command.js';
import { addCommand, jsonFlag, keyFlag, names, withFlags } from '../command.js';
import { CommandError } from '../exit.js';
import { requireKeys, suggestOrList, withTask } from '../find-task.js';
import { withApp } from '../open-app.js';
import { answer, type Column, note, numberColumn, print, table } from '../output.js';
import { describeRates, describeWindow, digits, shorten, timestamp, toJson } from '../text.js';

interface SetFlags extends AnswerFlags, KeyFlags {
  requests?: string[];
  batches?: string[];
  newLimit?: boolean;
}

/** A row of the list. A limit that has no rates still gets one. */
interface Row {
  limit: LimitStatus;
  window?: WindowStatus;
}

const COLUMNS: Column<Row>[] = [
  { title: 'LIMIT', cell: ({ limit }) => limit.name },
  { title: 'RATE', cell: ({ window }) => (window ? describeWindow(window) : 'none') },
  numberColumn('USED', ({ window }) => (window ? digits(window.used) : '-')),
  { title: 'MORE FREE AT', cell: ({ window }) => (window?.freeAt ? timestamp(window.freeAt) : '-') },
  numberColumn('RESERVE', ({ limit }) => (limit.reserve ? `${digits(limit.reserve * 100)}%` : '-')),
  { title: 'STATE', cell: ({ limit }) => describeState(limit) },
  { title: 'TASKS WAITING', cell: ({ limit }) => shorten(limit.waiting.join(', '), 80) || '-' },
];

/** Declares `sheaf limit` and its subcommands. */
export function declareLimit(program: Command): void {
  const parent = addCommand(program, 'limit', 'see how much of each shared limit is used, and override rates', [
    'limit list',
    'limit set provider --requests 5/s 50000/d',
  ]);
  const ofKey = 'act on the limit of this key of groupBy; <name> is then the name of its task';

  addCommand(parent, 'list [names...]', 'show what is used of each window, and when more is free', [
    'limit list',
    'limit list provider --json',
  ])
    .addOption(jsonFlag())
    .action(withFlags(list));
  addCommand(parent, 'set <name>', "override the code's rates on every worker, in place of any earlier override", [
    'limit set provider --requests 5/s 50000/d',
    'limit set webhook --key example.com --requests 100/10s',
  ])
    .option('--requests <rates...>', "replace all of the code's rates for requests", names)
    .option('--batches <rates...>', "replace all of the code's rates for batches", names)
    .addOption(keyFlag(ofKey))
    .addOption(new Option('--new-limit', 'set it even if no worker has used a limit of this name').conflicts('key'))
    .addOption(jsonFlag())
    .action(withFlags(set));
  addCommand(parent, 'clear <name>', "end an override, so that the code's rates hold again", [
    'limit clear provider',
    'limit clear webhook --key example.com',
  ])
    .addOption(keyFlag(ofKey))
    .addOption(jsonFlag())
    .action(withFlags(clear));
}

/** Prints each window of every shared limit, or of some. */
function list(flags: AnswerFlags, given: string[]): Promise<void> {
  return withApp(flags, async (app) => {
    for (const name of given) await findLimit(app, name);
    const shown = given.length > 0 ? given : await app.limitNames();
    const limits = await Promise.all(shown.map((name) => app.limitNamed(name).status()));
    if (flags.json) return print(toJson(limits));
    const rows = limits.flatMap((limit): Row[] =>
      limit.windows.length > 0 ? limit.windows.map((window) => ({ limit, window })) : [{ limit }],
    );
    print(rows.length > 0 ? table(COLUMNS, rows) : 'No shared limits.');
  });
}

/** Overrides the rates of a shared limit, or of one key of a task. */
function set(flags: SetFlags, name: string): Promise<void> {
  const { requests, batches, key } = flags;
  if (!requests && !batches) throw new CommandError('give --requests or --batches, as in: --requests 14/s 50000/d');
  // The library checks each rate.
  const rates = { requests, batches } as RateOptions;
  if (key !== undefined) {
    const allowed = describeRates({ requests: requests?.join(', '), batches: batches?.join(', ') });
    return overrideKey(flags, name, key, rates, `Key "${key}" of "${name}" is now limited to ${allowed}.`);
  }
  return withApp(flags, async (app) => {
    const limit = flags.newLimit
      ? app.limitNamed(name)
      : await findLimit(app, name, ' If the name is right, add --new-limit.');
    const before = await limit.status();
    await limit.set(rates);
    const after = await limit.status();
    answer(flags, after, `Limit "${name}" now allows ${describeWindows(after.windows)}.`);
    // Someone who lowers the rate for a second seldom means to lift the one for a day.
    const kept = new Set(after.windows.map(periodOf));
    const lifted = before.windows.filter((window) => !kept.has(periodOf(window)));
    if (lifted.length > 0) note(`it is no longer held to ${describeWindows(lifted)}. Give every rate that is to hold.`);
  });
}

/** Ends the override of a shared limit, or of one key of a task. */
function clear(flags: AnswerFlags & KeyFlags, name: string): Promise<void> {
  const { key } = flags;
  if (key !== undefined) return overrideKey(flags, name, key, null, `Key "${key}" of "${name}" now has no override.`);
  return withApp(flags, async (app) => {
    const limit = await findLimit(app, name);
    const before = await limit.status();
    if (!before.overridden) return answer(flags, before, `Limit "${name}" has no override, so nothing was changed.`);
    await limit.set(null);
    const after = await limit.status();
    const rates =
      after.windows.length > 0 ? `It allows ${describeWindows(after.windows)}.` : 'No worker has given it rates.';
    answer(flags, after, `Ended the override of limit "${name}". ${rates}`);
  });
}

function overrideKey(
  flags: AnswerFlags,
  taskName: string,
  key: string,
  override: RateOptions | null,
  sentence: string,
): Promise<void> {
  return withTask(flags, taskName, async (task) => {
    await requireKeys(task);
    await task.setKeyLimit(key, override);
    answer(flags, { task: taskName, key, override }, sentence);
  });
}

/** Gives a shared limit that the app defines or Redis knows. Without this check, `set()` would create a misspelt one. */
async function findLimit(app: App, name: string, advice = ''): Promise<Limit> {
  const known = await app.limitNames();
  if (known.includes(name)) return app.limitNamed(name);
  if ((await app.taskNames()).includes(name)) {
    throw new CommandError(
      `"${name}" is a task, not a shared limit. To set or clear the limit of one of its keys, add --key.${advice}`,
    );
  }
  const hint = await suggestOrList(
    name,
    known,
    'The limits',
    `Redis at ${app.brokerLabel} has none under this prefix.`,
  );
  throw new CommandError(`no shared limit is named "${name}". ${hint}${advice}`);
}

/** A window without its count, as in "requests/10s". */
function periodOf({ of, rate }: WindowStatus): string {
  return rate.replace(/^\d+/, of);
}

function describeWindows(windows: WindowStatus[]): string {
  return windows.map(describeWindow).join(' and ');
}

function describeState({ overridden, throttledUntil }: LimitStatus): string {
  const parts = [overridden && 'overridden', throttledUntil && `throttled until ${timestamp(throttledUntil)}`];
  return parts.filter(Boolean).join(', ') || '-';
}
