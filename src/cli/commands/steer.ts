import type { Command } from 'commander';
import type { AnswerFlags, AskingFlags, KeyFlags } from '../command.js';
import { addCommand, jsonFlag, keyFlag, withFlags, yesFlag } from '../command.js';
import { CommandError, interruptible } from '../exit.js';
import { noteIfStalled, requireKeys, withTask } from '../find-task.js';
import { answer, confirm, note } from '../output.js';
import { counted, digits } from '../text.js';

const PART_PURGED = 'Some requests may be purged. The rest are still queued.';

/** Declares `sheaf flush`, `sheaf pause`, `sheaf resume` and `sheaf purge`. */
export function declareSteering(program: Command): void {
  for (const [name, run, description] of [
    ['flush', flush, 'run what is waiting now, whatever the flush rule says'],
    ['pause', pause, "stop every worker from starting a task's batches"],
    ['resume', resume, 'undo pause'],
    ['purge', purge, 'end every waiting and delayed request as REVOKED'],
  ] as const) {
    const command = addCommand(program, `${name} <task>`, description, [`${name} send-email`]);
    if (name === 'flush' || name === 'purge') command.addOption(keyFlag('only this key of groupBy'));
    if (name === 'resume') {
      command.option('--throttle', "end the rest that a handler's throttle() asked for, instead of a pause");
      command.addOption(keyFlag('with --throttle, only this key of groupBy'));
    }
    if (name === 'purge') command.addOption(yesFlag());
    command.addOption(jsonFlag()).action(withFlags(run));
  }
}

/** Makes all that a task has waiting due now. */
function flush(flags: AnswerFlags & KeyFlags, name: string): Promise<void> {
  if (flags.key !== undefined) return flushKey(flags, name, flags.key);
  return withTask(flags, name, async (task) => {
    const { waiting, pausedWaiting } = await task.status();
    const flushed = waiting - pausedWaiting;
    await task.flush();
    answer(flags, { task: name, flushed }, `Flushed ${counted(flushed, 'waiting request')} of "${name}".`);
    if (flushed > 0) await noteIfStalled(task);
  });
}

/** Makes all that one key has waiting due now. */
function flushKey(flags: AnswerFlags, name: string, key: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    await requireKeys(task);
    await task.flush({ key });
    answer(flags, { task: name, key }, `Flushed whatever was waiting under the key "${key}" of "${name}".`);
    await noteIfStalled(task);
  });
}

/** Stops every worker from starting a task's batches. */
function pause(flags: AnswerFlags, name: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    await task.pause();
    const sentence = `Paused "${name}". Running batches finish, and requests are still accepted.`;
    answer(flags, { task: name, paused: true }, sentence);
  });
}

/** Undoes `pause`. */
function resume(flags: AnswerFlags & KeyFlags & { throttle?: boolean }, name: string): Promise<void> {
  if (flags.throttle) return endThrottle(flags, name, flags.key);
  if (flags.key !== undefined) throw new CommandError('a key cannot be paused. To end its rest, add --throttle.');
  return withTask(flags, name, async (task) => {
    await task.resume();
    answer(flags, { task: name, paused: false }, `Resumed "${name}".`);
  });
}

/** Ends the rest of a task, or of one of its keys. */
function endThrottle(flags: AnswerFlags, name: string, key: string | undefined): Promise<void> {
  return withTask(flags, name, async (task) => {
    if (key !== undefined) await requireKeys(task);
    await task.endThrottle(key === undefined ? {} : { key });
    const subject = key === undefined ? `"${name}"` : `The key "${key}" of "${name}"`;
    answer(flags, { task: name, key, throttled: false }, `${subject} is not throttled now.`);
  });
}

/** Ends a task's waiting and delayed requests as REVOKED. */
function purge(flags: AskingFlags & KeyFlags, name: string): Promise<void> {
  if (flags.key !== undefined) return purgeKey(flags, name, flags.key);
  return withTask(flags, name, async (task) => {
    const { waiting, delayed } = await task.stats();
    let purged = 0;
    if (waiting + delayed > 0) {
      await confirm(
        flags,
        `discard ${digits(waiting)} waiting and ${counted(delayed, 'delayed request')} of "${name}"`,
      );
      purged = await interruptible(() => task.purge(), PART_PURGED);
    }
    answer(flags, { task: name, purged }, `Purged ${counted(purged, 'request')} of "${name}".`);
  });
}

/** Ends one key's waiting and delayed requests as REVOKED. */
function purgeKey(flags: AskingFlags, name: string, key: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    await requireKeys(task);
    const where = `under the key "${key}" of "${name}"`;
    await confirm(flags, `discard every waiting and delayed request ${where}`);
    const purged = await interruptible(() => task.purge({ key }), PART_PURGED);
    answer(flags, { task: name, key, purged }, `Purged ${counted(purged, 'request')} ${where}.`);
    const { waiting, delayed, paused, workers } = await task.status();
    if (delayed > 0 || (waiting > 0 && (paused || workers.length === 0))) {
      note('the count leaves out requests whose key no worker has computed yet. Any with this key will never run.');
    }
  });
}
