// Every run loads all the files in commands/, even `sheaf --help`. So they import the library, and any other large
// module, only inside the action that needs it.
import { createRequire } from 'node:module';
import { Command, CommanderError } from 'commander';
import { declareCampaign } from './commands/campaign.js';
import { declareDashboard } from './commands/dashboard.js';
import { declareDead } from './commands/dead.js';
import { declareEnqueue } from './commands/enqueue.js';
import { declareForget } from './commands/forget.js';
import { declareLimit } from './commands/limit.js';
import { declareRequests } from './commands/requests.js';
import { declareSchedules } from './commands/schedules.js';
import { declareStatus } from './commands/status.js';
import { declareSteering } from './commands/steer.js';
import { declareWorker } from './commands/worker.js';
import { EXIT, reportFailure } from './exit.js';
import { oneLine } from './text.js';

const { version } = createRequire(import.meta.url)('../../package.json') as { version: string };

const EPILOGUE = `
Examples:
  sheaf -A tasks.ts worker
  sheaf -b redis://127.0.0.1:6379/0 status
  sheaf enqueue send-email people.csv --dry-run

Exit codes:
  0 done, 1 the work failed, 2 bad input, 3 Redis is away or unfit, 4 no result yet, or it expired`;

/** Declares the `sheaf` command. Nothing runs until it parses a command line. A wrong command line throws. */
export function createProgram(): Command {
  const program = new Command('sheaf')
    .description('Run and steer Sheaf, a batching task queue on Redis.')
    .version(version)
    .option('-A, --app <module>', 'the .ts or .js module that exports your App')
    .option('-b, --broker <url>', "the Redis URL (default: the app's, SHEAF_BROKER_URL, or local Redis)")
    .option('--prefix <prefix>', 'the key prefix, for use without -A (default: "sheaf")')
    .configureHelp({ showGlobalOptions: true })
    .configureOutput({ outputError: (text, write) => write(`sheaf: ${oneLine(text.replace(/^error: /, ''))}\n`) })
    .addHelpText('after', EPILOGUE)
    .exitOverride();
  declareWorker(program);
  declareDashboard(program);
  declareRequests(program);
  declareEnqueue(program);
  declareCampaign(program);
  declareStatus(program);
  declareSteering(program);
  declareForget(program);
  declareLimit(program);
  declareDead(program);
  declareSchedules(program);
  return program;
}

/** Runs a command line. If the command fails, this prints why and sets the exit code. */
export async function runProgram(args: string[]): Promise<void> {
  try {
    await createProgram().parseAsync(args, { from: 'user' });
  } catch (error) {
    // Commander has already printed its own errors, and its help.
    const code = error instanceof CommanderError ? error.exitCode && EXIT.badInput : reportFailure(error);
    if (code !== EXIT.done) process.exitCode = code;
  }
}
