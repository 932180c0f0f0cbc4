import type { Command } from 'commander';
import type { AnswerFlags, AskingFlags } from '../command.js';
import { addCommand, jsonFlag, withFlags, yesFlag } from '../command.js';
import { interruptible } from '../exit.js';
import { noteIfStalled, withTask } from '../find-task.js';
import { answer, confirm } from '../output.js';
import { counted, digits } from '../text.js';

/** Declares `sheaf flush`, `sheaf pause`, `sheaf resume` and `sheaf purge`. */
export function declareSteering(program: Command): void {
  for (const [name, run, description] of [
    ['flush', flush, 'run what is waiting now, whatever the flush rule says'],
    ['pause', pause, "stop every worker from starting a task's batches"],
    ['resume', resume, 'undo pause'],
    ['purge', purge, 'end every waiting and delayed request as REVOKED'],
  ] as const) {
    const command = addCommand(program, `${name} <task>`, description, [`${name} send-email`]);
    if (name === 'purge') command.addOption(yesFlag());
    command.addOption(jsonFlag()).action(withFlags(run));
  }
}

/** Makes all that a task has waiting due now. */
function flush(flags: AnswerFlags, name: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    const { waiting } = await task.stats();
    await task.flush();
    answer(flags, { task: name, flushed: waiting }, `Flushed ${counted(waiting, 'waiting request')} of "${name}".`);
    if (waiting > 0) await noteIfStalled(task);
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
function resume(flags: AnswerFlags, name: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    await task.resume();
    answer(flags, { task: name, paused: false }, `Resumed "${name}".`);
  });
}

/** Ends a task's waiting and delayed requests as REVOKED. */
function purge(flags: AskingFlags, name: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    const { waiting, delayed } = await task.stats();
    let purged = 0;
    if (waiting + delayed > 0) {
      await confirm(
        flags,
        `discard ${digits(waiting)} waiting and ${counted(delayed, 'delayed request')} of "${name}"`,
      );
      purged = await interruptible(() => task.purge(), 'Some requests may be purged. The rest are still queued.');
    }
    answer(flags, { task: name, purged }, `Purged ${counted(purged, 'request')} of "${name}".`);
  });
}
