import type { LetterSummary } from '../wire.js';
import { ask, notify, notifyFault } from './dialogs.js';
import { h, type View } from './dom.js';
import { counted, figure } from './format.js';
import { refresh } from './refresh.js';
import { post, type Query } from './server.js';

/** Some dead letters of a task: one, those of one error, or all. */
export type Target = { task: string } & ({ letter: LetterSummary } | { group?: string; count: number });

/** What `mayHaveRun` means. */
export const MAY_HAVE_RUN = 'A lost worker, a time limit or a shutdown ended it, so its work may already be done.';

const DONE = { flush: 'Flushed', pause: 'Paused', resume: 'Resumed' };

/** Flushes, pauses or resumes a task. */
export function steer(task: string, action: keyof typeof DONE): Promise<boolean> {
  return perform(async () => {
    await post(action, { task });
    return `${DONE[action]} ${task}.`;
  });
}

/** Replays dead letters, and gives whether it did. One that may have run goes back only if the reader says so. */
export async function replay(target: Target): Promise<boolean> {
  const includeMayHaveRun = await askToReplay(target);
  if (includeMayHaveRun === undefined) return false;
  return perform(async () => {
    const query = { ...queryOf(target), includeMayHaveRun: String(includeMayHaveRun) };
    const { retried, skipped } = await post('replay', query);
    const reason = `${includeMayHaveRun ? '' : 'may have run or '}${skipped === 1 ? 'was' : 'were'} superseded`;
    const left = skipped > 0 ? ` Skipped ${figure(skipped)} that ${reason}.` : '';
    return `Replayed ${counted(retried, 'dead letter')}.${left}`;
  });
}

/** Removes dead letters after asking, and gives whether it did. */
export async function remove(target: Target): Promise<boolean> {
  const scope = 'letter' in target ? '' : ' Any that fail before you answer are removed too.';
  const body = [subjectOf(target), h('p', `A removed request cannot be replayed or brought back.${scope}`)];
  if (!(await ask({ title: `Remove ${nameOf(target)}?`, body, verb: 'Remove', isDangerous: true }))) return false;
  return perform(async () => `Removed ${counted((await post('remove', queryOf(target))).removed, 'dead letter')}.`);
}

// Gives whether to include those that may have run, or undefined not to replay.
async function askToReplay(target: Target): Promise<boolean | undefined> {
  const title = `Replay ${nameOf(target)}?`;
  if ('letter' in target) {
    if (!target.letter.mayHaveRun) return false;
    const body = [subjectOf(target), h('p.caution', h('strong', 'This request may have run. '), MAY_HAVE_RUN)];
    return (await ask({ title, body, verb: 'Replay anyway', isDangerous: true })) && true;
  }
  const choice = h(
    'label.caution',
    h('input', { type: 'checkbox', name: 'include' }),
    h('span', h('strong', 'Include any that may have run. '), 'Their work could be done twice.'),
  );
  const body = [subjectOf(target), h('p', 'Each goes back to the buffer with all its retries.'), choice];
  return (await ask({ title, body, verb: 'Replay' }))?.has('include');
}

async function perform(action: () => Promise<string>): Promise<boolean> {
  try {
    notify('Working…');
    const outcome = await action();
    await refresh();
    notify(outcome);
    return true;
  } catch (error) {
    notifyFault(error);
    return false;
  }
}

function nameOf(target: Target): string {
  return 'letter' in target ? 'this dead letter' : counted(target.count, 'dead letter');
}

function subjectOf(target: Target): View {
  const detail = 'letter' in target ? target.letter.id : (target.group ?? 'Every kind of error');
  return h('p.subject', h('strong', target.task), h('code', detail));
}

function queryOf(target: Target): Query {
  const { task } = target;
  if ('letter' in target) return { task, id: target.letter.id };
  return target.group === undefined ? { task, all: 'true' } : { task, group: target.group };
}
