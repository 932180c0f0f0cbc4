import type { App, DefinedTask, FlushRule, TaskClient } from '../index.js';
import type { GlobalFlags, SendingFlags } from './command.js';
import { CommandError } from './exit.js';
import { withApp } from './open-app.js';
import { note } from './output.js';
import { counted, describeRest, shellWord, shorten, span } from './text.js';

const NOTICEABLE_WAIT_SECONDS = 5;

/** Gives a task that the app defines or Redis knows. */
export async function findTask(app: App, name: string): Promise<TaskClient> {
  const known = await app.taskNames();
  if (!known.includes(name)) throw new CommandError(await noSuchTask(app, name, known));
  return app.taskNamed(name);
}

/** Runs an operator's command on one task. */
export function withTask(flags: GlobalFlags, name: string, use: (task: TaskClient) => Promise<void>): Promise<void> {
  return withApp(flags, async (app) => use(await findTask(app, name)));
}

/**
 * Gives the task to send requests to. Redis may not know it yet, since requests can come before the first worker.
 * A name that looks misspelt, or that the user's own app lacks, needs --new-task: probably no worker would serve it.
 */
export async function findRecipient(app: App, name: string, flags: SendingFlags): Promise<TaskClient> {
  const known = await app.taskNames();
  if (!known.includes(name) && !flags.newTask && (flags.app !== undefined || (await didYouMean(name, known)))) {
    throw new CommandError(`${await noSuchTask(app, name, known)} If the name is right, add --new-task.`);
  }
  return app.taskNamed(name);
}

/** Warns if nothing will run a task's requests for now. */
export async function noteIfStalled(task: TaskClient): Promise<void> {
  const { paused, workers, resting } = await task.status();
  if (paused) note(`task "${task.name}" is paused, so its requests wait until it is resumed.`);
  else if (workers.length === 0) note(`task "${task.name}" has no worker, so its requests wait until one starts.`);
  else if (resting && resting.until.getTime() - Date.now() >= NOTICEABLE_WAIT_SECONDS * 1000) {
    note(`task "${task.name}" is ${describeRest(resting)}.`);
  }
}

/** Explains a wait for a buffer that is not full, which would otherwise look like a hang. */
export async function noteIfBuffered(task: TaskClient): Promise<void> {
  const { paused, workers, resting, restingKeys, waiting, pausedWaiting, flushIn } = await task.status();
  if (paused || workers.length === 0 || resting || waiting === pausedWaiting) return;
  if (flushIn === null || flushIn < NOTICEABLE_WAIT_SECONDS) return;
  // The wait may then be for the end of a rest, which no flush shortens.
  if (restingKeys.count > 0) {
    const keys = counted(restingKeys.count, 'key');
    note(`task "${task.name}" has ${keys} resting. "sheaf status ${shellWord(task.name)}" says until when.`);
  } else note(`task "${task.name}" flushes its buffer in ${span(flushIn)}. "sheaf flush" does so at once.`);
}

/** Refuses to wait for a task that stores no results. Call it before anything is sent. */
export async function requireResults(task: TaskClient): Promise<void> {
  if ((await ruleOf(task))?.ignoreResult)
    throw new CommandError(`task "${task.name}" has ignoreResult, so there is no result to wait for.`);
}

/** Refuses --key for a task that has no keys. */
export async function requireKeys(task: TaskClient): Promise<void> {
  if ((await ruleOf(task))?.keyed === false)
    throw new CommandError(`task "${task.name}" has no groupBy, so --key does not apply to it.`);
}

/** The rule in the user's app, or else that of the task's latest worker. */
async function ruleOf(task: TaskClient): Promise<FlushRule | null> {
  return ('rule' in task ? (task as DefinedTask) : await task.status()).rule;
}

async function noSuchTask(app: App, name: string, known: string[]): Promise<string> {
  const ifNone = `Redis at ${app.brokerLabel} has no tasks under this prefix.`;
  return `no task is named "${name}". ${await suggestOrList(name, known, 'The tasks', ifNone)}`;
}

/**
 * The sentence that follows an unknown name: the nearest known name, or else all of them, or else `ifNone`.
 * @param subject What the known names are, as in "The tasks".
 */
export async function suggestOrList(name: string, known: string[], subject: string, ifNone: string): Promise<string> {
  if (known.length === 0) return ifNone;
  return (await didYouMean(name, known)) ?? `${subject} are: ${shorten(known.join(', '), 300)}.`;
}

/** Suggests the known name that is nearest to a misspelt one, if any is near. */
export async function didYouMean(name: string, known: string[]): Promise<string | undefined> {
  const { suggest } = await import('../index.js');
  return suggest(name, known);
}
