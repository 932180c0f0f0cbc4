import type { Command } from 'commander';
import type { AskingFlags } from '../command.js';
import { addCommand, jsonFlag, withFlags, yesFlag } from '../command.js';
import { withTask } from '../find-task.js';
import { answer, confirm } from '../output.js';

/** Declares `sheaf forget`. */
export function declareForget(program: Command): void {
  addCommand(program, 'forget <task>', 'remove an empty task that no worker serves', ['forget old-report --yes'])
    .addOption(yesFlag())
    .addOption(jsonFlag())
    .action(withFlags(forget));
}

/** Removes a task from Redis, and so from every list. */
function forget(flags: AskingFlags, name: string): Promise<void> {
  return withTask(flags, name, async (task) => {
    await confirm(flags, `forget "${name}" and its ended campaigns, so that ids that have run can be sent again`);
    await task.forget();
    answer(flags, { task: name, forgotten: true }, `Forgot "${name}". It comes back if it is called or served again.`);
  });
}
