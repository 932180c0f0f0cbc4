import { type Command, Option } from 'commander';
import type { CampaignPage, CampaignSummary } from '../../index.js';
import { describeProgress, describeState, hasEnded } from '../campaign/describe.js';
import { type FoundCampaign, noteIfPaused, progressIfKnown, withCampaign } from '../campaign/find.js';
import type { AnswerFlags, AskingFlags, GlobalFlags } from '../command.js';
import { addCommand, jsonFlag, timerSeconds, wholeNumber, withFlags, yesFlag } from '../command.js';
import { CommandError, exitCodeOfSignal, interruptible, stopSignal } from '../exit.js';
import { findTask, noteIfStalled } from '../find-task.js';
import { withApp } from '../open-app.js';
import { answer, type Column, confirm, note, numberColumn, print, printAll, table } from '../output.js';
import { counted, digits, shellWord, timestamp, toJson } from '../text.js';

interface ListFlags extends AnswerFlags {
  limit: number;
  cursor?: string;
}

interface WaitFlags extends AnswerFlags {
  timeout?: number;
}

interface ExportFlags extends GlobalFlags {
  format: 'jsonl' | 'csv';
}

const COLUMNS: Column<CampaignSummary>[] = [
  { title: 'TASK', cell: ({ task }) => task },
  { title: 'CAMPAIGN', cell: ({ name }) => name },
  { title: 'STATE', cell: describeState },
  ...(['total', 'pending', 'succeeded', 'failed', 'revoked'] as const).map((count) =>
    numberColumn(count.toUpperCase(), (campaign: CampaignSummary) => digits(campaign[count])),
  ),
  { title: 'CREATED', cell: ({ createdAt }) => timestamp(createdAt) },
];

/** Declares `sheaf campaign` and its subcommands. */
export function declareCampaign(program: Command): void {
  const parent = addCommand(program, 'campaign', 'follow, steer and export named sets of requests', [
    'campaign list',
    'campaign wait send-email spring',
  ]);
  const addNamed = (action: string, description: string, exampleFlags = ''): Command =>
    addCommand(parent, `${action} <task> <name>`, description, [`campaign ${action} send-email spring${exampleFlags}`]);

  addCommand(parent, 'list [task]', 'list the campaigns of one task or of all, newest first', [
    'campaign list',
    'campaign list send-email --limit 50',
  ])
    .option('--limit <count>', 'how many to print', wholeNumber(1, 1_000), 20)
    .option('--cursor <cursor>', "go on from an earlier page of one task's campaigns")
    .addOption(jsonFlag())
    .action(withFlags(list));
  for (const [action, run, description] of [
    ['show', show, "print a campaign's state and counts"],
    ['pause', pause, "hold back a campaign's requests, and no others"],
    ['resume', resume, 'undo pause'],
    ['seal', seal, 'say that no more will be added, so that the campaign can end'],
  ] as const) {
    addNamed(action, description).addOption(jsonFlag()).action(withFlags(run));
  }
  addNamed('cancel', 'seal a campaign, and end all that has not started as REVOKED', ' --yes')
    .addOption(yesFlag())
    .addOption(jsonFlag())
    .action(withFlags(cancel));
  addNamed('wait', 'follow a campaign to its end, and fail unless all of it succeeds', ' --timeout 600')
    .option('--timeout <seconds>', 'wait no longer than this', timerSeconds)
    .addOption(jsonFlag())
    .action(withFlags(wait));
  addNamed('export', 'print the outcome of each request that has ended', ' --format csv > spring.csv')
    .addOption(new Option('--format <format>', 'JSON Lines or CSV').choices(['jsonl', 'csv']).default('jsonl'))
    .action(withFlags(exportAll));
}

/** Prints a page of one task's campaigns, or the newest of all tasks'. */
function list(flags: ListFlags, taskName: string | undefined): Promise<void> {
  const { limit, cursor } = flags;
  if (taskName === undefined && cursor !== undefined)
    throw new CommandError('--cursor needs the task that it is from.');
  return withApp(flags, async (app) => {
    const tasks =
      taskName === undefined
        ? (await app.taskNames()).map((name) => app.taskNamed(name))
        : [await findTask(app, taskName)];
    const pages: CampaignPage[] = await Promise.all(tasks.map((task) => task.campaigns({ limit, cursor })));
    const found = pages.flatMap((page) => page.items);
    const items = found.sort((one, other) => other.createdAt.getTime() - one.createdAt.getTime()).slice(0, limit);
    const more = found.length > limit || pages.some((page) => page.cursor !== undefined);
    const next = taskName === undefined ? undefined : pages[0]?.cursor;
    if (flags.json) return print(toJson({ items, cursor: next ?? null, more }));
    print(items.length > 0 ? table(COLUMNS, items) : 'No campaigns.');
    if (next) print(`\nThere are more. For the next page, add --cursor ${shellWord(next)}`);
    else if (more) print('\nThere are more. To see them, name a task or raise --limit.');
  });
}

/** Prints a campaign's state and counts. */
function show(flags: AnswerFlags, taskName: string, name: string): Promise<void> {
  return withCampaign(flags, taskName, name, async ({ progress }) => {
    answer(flags, progress, describeProgress(name, progress));
  });
}

/** Holds back a campaign's requests. */
function pause(flags: AnswerFlags, taskName: string, name: string): Promise<void> {
  return steer(flags, taskName, name, async ({ campaign }) => {
    await campaign.pause();
    if (!(await progressIfKnown(campaign))?.paused)
      return `Campaign "${name}" was cancelled or has ended, so it is not paused.`;
    return `Paused campaign "${name}". Running batches finish, and the task's other requests go on.`;
  });
}

/** Undoes `pause`. */
function resume(flags: AnswerFlags, taskName: string, name: string): Promise<void> {
  return steer(flags, taskName, name, async ({ task, campaign, progress }) => {
    await campaign.resume();
    if (!progress.paused) return `Campaign "${name}" was not paused, so nothing was changed.`;
    if (progress.pending > 0) await noteIfStalled(task);
    return `Resumed campaign "${name}".`;
  });
}

/** Says that no more will be added to a campaign. */
function seal(flags: AnswerFlags, taskName: string, name: string): Promise<void> {
  return steer(flags, taskName, name, async ({ campaign }) => {
    await campaign.seal();
    return `Sealed campaign "${name}". It ends once nothing is pending.`;
  });
}

/** Seals a campaign, and revokes all of it that has not started. */
function cancel(flags: AskingFlags, taskName: string, name: string): Promise<void> {
  return steer(flags, taskName, name, async ({ campaign, progress }) => {
    const pending = counted(progress.pending, 'pending request');
    await confirm(flags, `cancel campaign "${name}" of "${taskName}" for good, with ${pending}`);
    await interruptible(() => campaign.cancel(), 'Run the command again to make sure that it is cancelled.');
    return `Cancelled campaign "${name}". Running batches finish, and the rest is revoked.`;
  });
}

/**
 * Changes a campaign, unless it has ended. With --json, the answer is the progress after the change.
 * @param change Gives the sentence that says what it did.
 */
function steer(
  flags: AnswerFlags,
  taskName: string,
  name: string,
  change: (found: FoundCampaign) => Promise<string>,
): Promise<void> {
  return withCampaign(flags, taskName, name, async (found) => {
    const { campaign, progress } = found;
    if (hasEnded(progress)) {
      return answer(flags, progress, `Campaign "${name}" is already ${progress.state}, so nothing was changed.`);
    }
    const sentence = await change(found);
    // Under a very short resultExpires, a campaign that the change ended may be gone already.
    answer(flags, await progressIfKnown(campaign), sentence);
  });
}

/** Follows a campaign to its end. */
function wait(flags: WaitFlags, taskName: string, name: string): Promise<void> {
  return withCampaign(flags, taskName, name, async ({ task, campaign, progress }) => {
    const { concludeWait, followCampaign } = await import('../campaign/follow.js');
    const stop = new AbortController();
    void stopSignal().then((signal) => stop.abort(signal));
    if (flags.timeout !== undefined) setTimeout(() => stop.abort(), flags.timeout * 1000);
    if (progress.state === 'open') note(`campaign "${name}" is open, so it does not finish until it is sealed.`);
    noteIfPaused(campaign, progress);
    if (progress.pending > 0) await noteIfStalled(task);

    const last = hasEnded(progress) ? progress : await followCampaign(campaign, stop.signal);
    answer(flags, last, describeProgress(name, last));
    concludeWait(task, name, last);
    const { reason } = stop.signal;
    if (typeof reason === 'string' && !hasEnded(last)) process.exitCode = exitCodeOfSignal(reason as NodeJS.Signals);
  });
}

/** Prints the outcome of each request that has ended. */
function exportAll(flags: ExportFlags, taskName: string, name: string): Promise<void> {
  return withCampaign(flags, taskName, name, async ({ campaign, progress: { pending } }) => {
    const { asCsv, asJsonLines } = await import('../../export/outcomes.js');
    if (pending > 0)
      note(`${counted(pending, 'request is', 'requests are')} pending. Only those that have ended are exported.`);
    await printAll((flags.format === 'csv' ? asCsv : asJsonLines)(campaign.results()));
  });
}
