import { once } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Command } from 'commander';
import type { AnswerFlags } from '../command.js';
import { addCommand, jsonFlag, timerSeconds, withFlags } from '../command.js';
import { EXIT, exitCodeOf, messageOf, stopSignal } from '../exit.js';
import { findTask } from '../find-task.js';
import { withApp } from '../open-app.js';
import { note, paint, print } from '../output.js';
import { oneLine, printable, timestamp, toJson } from '../text.js';

interface StatusFlags extends AnswerFlags {
  watch?: boolean;
  interval: number;
}

const CLEAR_SCREEN = '\x1b[H\x1b[J';
const MIN_INTERVAL_MS = 100;

/** Declares `sheaf status`. */
export function declareStatus(program: Command): void {
  addCommand(program, 'status [tasks...]', "show each task's backlog, pace, campaigns and limits", [
    '-b redis://127.0.0.1:6379/0 status',
    'status --watch',
    'status send-email --json',
  ])
    .option('-w, --watch', 'keep it up to date, until Ctrl-C')
    .option('--interval <seconds>', 'the time between looks, with --watch', timerSeconds, 1)
    .addOption(jsonFlag())
    .action(withFlags(status));
}

/** Prints the counts of every task, or of some tasks with their rules, keys and workers. */
function status(flags: StatusFlags, names: string[]): Promise<void> {
  return withApp(flags, async (app) => {
    const { readLimits, readTask, render } = await import('../status-report.js');
    for (const name of names) await findTask(app, name);
    const look = async (): Promise<string> => {
      const shown = names.length > 0 ? names : await app.taskNames();
      const tasks = await Promise.all(shown.map((name) => readTask(app.taskNamed(name))));
      if (flags.json) return toJson(tasks);
      if (tasks.length === 0) return `Redis at ${printable(app.brokerLabel)} has no tasks under this prefix.`;
      return render(tasks, await readLimits(app, tasks), names.length > 0);
    };
    // An error on standard output means that its reader has left.
    if (flags.watch) await Promise.race([stopSignal(), once(process.stdout, 'error'), watch(look, flags)]);
    else print(await look());
  });
}

async function watch(look: () => Promise<string>, { json, interval }: StatusFlags): Promise<void> {
  const isScreen = process.stdout.isTTY && !json;
  for (;;) {
    try {
      const view = await look();
      print(json ? view : `${isScreen ? CLEAR_SCREEN : ''}${paint('dim', timestamp(new Date()))}\n${view}\n`);
    } catch (error) {
      if (exitCodeOf(error) !== EXIT.redis) throw error;
      // Old counts must not stay on the screen as if they were true.
      if (isScreen) print(CLEAR_SCREEN + paint('red', oneLine(messageOf(error))));
      else note(messageOf(error));
    }
    await sleep(Math.max(MIN_INTERVAL_MS, interval * 1000));
  }
}
