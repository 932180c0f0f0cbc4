// Keeps a second run of an import from sending the same rows under other ids. Redis remembers the ids that were sent,
// but not the files or the flags, so these checks work by looking ids up.
import type { Campaign, TaskClient } from '../../index.js';
import { progressIfKnown } from '../campaign/find.js';
import { CommandError, EXIT, exitCodeOf } from '../exit.js';
import { ProgressBar } from '../progress-bar.js';
import { counted } from '../text.js';
import { contentId, idOf } from './ids.js';
import type { CheckedFile, ImportFlags } from './row.js';

/** Says whether Redis has a request or a result with this id. */
type Has = (id: string) => Promise<boolean>;

const LOOKUPS_AT_ONCE = 500;
// A column can have given the ids only if it has no repeat in this many rows.
const SAMPLE_ROWS = 100;
// An earlier run may have stopped early, so only this many rows are looked up.
const PROBED_ROWS = 5;

/** Throws if an earlier run seems to have sent rows of this file under other ids than they have now. */
export async function requireSameIds(
  task: TaskClient,
  campaign: Campaign | undefined,
  file: CheckedFile,
  flags: ImportFlags,
): Promise<void> {
  const prefix = campaign ? `${campaign.name.replace(/[%/]/g, encodeURIComponent)}/` : '';
  const has: Has = async (id) => (await task.result(prefix + id).peek()).stage !== 'unknown';
  const reason = await (campaign ? compareWithCampaign(campaign, file, flags, has) : findOtherIds(file, flags, has));
  if (reason) throw new CommandError(`${reason}, or add --append to send these rows all the same. Nothing was sent.`);
}

/** If an open campaign has requests that are no rows of the file, says why and what to do. */
async function compareWithCampaign(
  campaign: Campaign,
  file: CheckedFile,
  flags: ImportFlags,
  has: Has,
): Promise<string | undefined> {
  const progress = await progressIfKnown(campaign);
  // A sealed campaign refuses any new id by itself.
  if (progress?.state !== 'open' || progress.total === 0) return undefined;
  const strangers = await countStrangers(progress.total, file, has);
  if (strangers === 0) return undefined;
  const requests = counted(strangers, 'request that matches', 'requests that match');
  const advice =
    (await findOtherIds(file, flags, has)) ??
    'if the file or the flags changed since an earlier run, some rows would run twice. Use those that it began with';
  return `campaign "${campaign.name}" has ${requests} no row of this file: ${advice}`;
}

/** If the file's first rows were sent with other flags than this --id-column, says which, and what to do. */
async function findOtherIds(file: CheckedFile, flags: ImportFlags, has: Has): Promise<string | undefined> {
  if (flags.idColumn === undefined) return undefined;
  const rows: unknown[] = [];
  for await (const { call } of file.calls()) if (rows.push(call.args[0]) === SAMPLE_ROWS) break;
  if (flags.campaign !== undefined && rows.length > 0 && (await has(contentId(rows[0])))) {
    return 'it was begun without --id-column, so its rows would run twice. Run it without --id-column';
  }
  // One row proves nothing: a cell of it may simply refer to an earlier request.
  if (rows.length < 2 || (await gaveIds(rows, flags, has))) return undefined;
  for (const idColumn of Object.keys(rows[0] as object)) {
    if (!(await gaveIds(rows, { ...flags, idColumn }, has))) continue;
    return `the first rows seem to have been sent with "${idColumn}" as their id, and would run twice. Use that --id-column`;
  }
  return undefined;
}

/** Whether these flags give each row an id of its own, and Redis has the ids of the first few. */
async function gaveIds(rows: unknown[], flags: ImportFlags, has: Has): Promise<boolean> {
  try {
    const ids = rows.map((row) => idOf(row, flags) as string);
    return new Set(ids).size === ids.length && (await Promise.all(ids.slice(0, PROBED_ROWS).map(has))).every(Boolean);
  } catch (error) {
    // The column has a value that cannot be an id.
    if (exitCodeOf(error) === EXIT.badInput) return false;
    throw error;
  }
}

/** How many of a campaign's `total` requests are no row of the file. */
async function countStrangers(total: number, file: CheckedFile, has: Has): Promise<number> {
  const bar = new ProgressBar('Comparing', total);
  const ids: string[] = [];
  let matched = 0;
  const lookUp = async (): Promise<void> => {
    matched += (await Promise.all(ids.splice(0).map(has))).filter(Boolean).length;
    bar.update(matched);
  };
  try {
    for await (const { call } of file.calls()) {
      if (ids.push(call.id as string) === LOOKUPS_AT_ONCE) await lookUp();
      if (matched >= total) break;
    }
    await lookUp();
  } finally {
    bar.stop();
  }
  // Another run may be adding the same file right now, so more can match than were counted.
  return Math.max(0, total - matched);
}
