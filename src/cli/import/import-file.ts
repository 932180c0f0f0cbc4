// The steps of `sheaf enqueue`, in order: read the file, check it, send it, and wait.
import { setFlagsFromString } from 'node:v8';
import type { App, Call, Campaign, TaskClient } from '../../index.js';
import { noteIfPaused, progressIfKnown } from '../campaign/find.js';
import { CommandError, stopSignal } from '../exit.js';
import { findRecipient, noteIfStalled, requireResults } from '../find-task.js';
import { openApp } from '../open-app.js';
import { answer, note, print } from '../output.js';
import { counted, digits, printable, toJson } from '../text.js';
import { checkRows } from './check.js';
import { openRows } from './open-rows.js';
import { requireSameIds } from './rerun.js';
import type { CheckedFile, ImportFlags } from './row.js';
import { Sender } from './send.js';
import { Source } from './source.js';
import { waitForCampaign, waitForRequests } from './wait.js';

const SHOWN_CALLS = 10;

/** Checks a whole file, and then sends a request for each of its rows. */
export async function importFile(flags: ImportFlags, name: string, path: string): Promise<void> {
  checkFlags(flags);
  // An import makes much garbage and keeps little. Left alone, V8 lets its heap grow to several times what is live.
  setFlagsFromString('--optimize-for-size');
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
  if (idColumn !== undefined || campaign !== undefined) return;
  if (append) throw new CommandError('--append needs --id-column or --campaign.');
  if (skipRepeats) throw new CommandError('--skip-repeats needs --id-column or --campaign.');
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
  if (!flags.append) await requireSameIds(task, campaign, file, flags);
  // This creates the campaign, or refuses a --priority that is not the one it has.
  await campaign?.add([], () => ({ args: [] }));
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
  if (duplicates > 0 && flags.idColumn !== undefined) {
    const advice = campaign ? 'to a campaign with another name' : 'with a new --id-prefix';
    note(`rows are skipped by id alone. If one has changed, its new values were not sent: send it ${advice}.`);
  }
  if (!flags.wait) return flags.json ? print(toJson(summary)) : undefined;

  if (flags.timeout !== undefined) setTimeout(() => interrupt.abort(), flags.timeout * 1000);
  if (campaign) await waitForCampaign(task, campaign, summary, interrupt.signal, flags);
  else await waitForRequests(task, sender.groups, summary, interrupt.signal, flags);
}

/** Warns if a campaign's requests will not run, for now or ever. */
async function noteIfHeld(campaign: Campaign): Promise<void> {
  const progress = await progressIfKnown(campaign);
  noteIfPaused(campaign, progress);
  if (progress?.state === 'cancelled' || progress?.state === 'abandoned') {
    note(`campaign "${campaign.name}" was ${progress.state}, and stays so.`);
  }
}
