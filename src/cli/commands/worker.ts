import { type Command, InvalidArgumentError, Option } from 'commander';
import { addCommand, names, port, seconds, wholeNumber, withFlags } from '../command.js';
import { CommandError } from '../exit.js';
import type { WorkerFlags } from '../serve/lifecycle.js';

/** Declares `sheaf worker`. */
export function declareWorker(program: Command): void {
  addCommand(program, 'worker', "run the app's tasks", [
    '-A tasks.ts worker',
    '-A tasks.ts worker --tasks send-email,digest --concurrency 2',
    '-A tasks.ts worker --processes 4 --metrics-port 9464',
    '-A tasks.ts worker --burst',
    '-A tasks.ts worker --watch',
  ])
    .option('-c, --concurrency <batches>', 'how many batches a process runs at once (default: 8)', wholeNumber(1))
    .option('--tasks <names>', 'serve only these tasks, with commas between', names)
    .option('-l, --loglevel <level>', 'debug, info, warn or error', logLevel, 'info')
    .option('--lease <seconds>', 'how long it may be out of contact before it is taken for dead (default: 15)', seconds)
    .option('--shutdown-timeout <seconds>', 'how long running batches get to finish', seconds, 25)
    .option('--processes <count>', 'supervise this many worker processes', wholeNumber(1, 1_024))
    .option('--metrics-port <port>', 'serve /metrics and /healthz on this port', port)
    .option('--metrics-host <address>', 'the address to serve them on', '127.0.0.1')
    .option('--burst', 'flush and run all that is ready, and then exit')
    .addOption(new Option('--watch', 'restart gracefully when your files change').conflicts('burst'))
    .action(withFlags(worker));
}

async function worker(flags: WorkerFlags): Promise<void> {
  if (flags.app === undefined) throw new CommandError('a worker needs its tasks, as in: sheaf -A tasks.ts worker');
  const { runWorker } = await import('../serve/run-worker.js');
  await runWorker(flags.app, flags);
}

/** Reads a log level. Celery's spellings, such as INFO and warning, work too. */
function logLevel(text: string): string {
  const level = text.toLowerCase().replace('warning', 'warn');
  if (['debug', 'info', 'warn', 'error'].includes(level)) return level;
  throw new InvalidArgumentError('It must be debug, info, warn or error.');
}
