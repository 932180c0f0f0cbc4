// Keeps a second run of an import into a campaign from sending a row again under another id.
import type { Campaign, TaskClient } from '../../index.js';
import { progressIfKnown } from '../campaign/find.js';
import { CommandError } from '../exit.js';
import { ProgressBar } from '../progress-bar.js';
import { counted } from '../text.js';
import { contentId } from './ids.js';
import type { CheckedFile, ImportFlags } from './row.js';

const LOOKUPS_AT_ONCE = 500;

/**
 * Refuses to go on with an open campaign whose requests this file would not be recognised as. A sealed campaign needs
 * no such check, since it refuses any new id by itself.
 */
export async function requireSameImport(
  task: TaskClient,
  campaign: Campaign,
  file: CheckedFile,
  flags: ImportFlags,
): Promise<void> {
  const progress = await progressIfKnown(campaign);
  if (flags.append || progress?.state !== 'open' || progress.total === 0) return;
  const prefix = `${campaign.name.replace(/[%/]/g, encodeURIComponent)}/`;
  const has = async (id: string): Promise<boolean> => (await task.result(prefix + id).peek()).stage !== 'unknown';
  const refuse = (reason: string, advice: string): CommandError =>
    new CommandError(`${reason} Nothing was sent. ${advice}, or add --append to add these rows all the same.`);

  if (flags.idColumn === undefined) {
    const strangers = await countStrangers(progress.total, file, has);
    if (strangers === 0) return;
    throw refuse(
      `campaign "${campaign.name}" has ${counted(strangers, 'request that matches', 'requests that match')} no row of ` +
        'this file. If the file or the flags changed since an earlier run, some rows would run twice.',
      'Run it with the file and the flags that it began with',
    );
  }
  for await (const { call } of file.calls()) {
    if (!(await has(contentId(call.args[0])))) return;
    throw refuse(
      `campaign "${campaign.name}" was begun without --id-column, so the rows that it has would run twice.`,
      'Run it without --id-column',
    );
  }
}

/** How many of a campaign's `total` requests are no row of the file. */
async function countStrangers(
  total: number,
  file: CheckedFile,
  has: (id: string) => Promise<boolean>,
): Promise<number> {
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
