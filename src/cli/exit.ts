// How a command ends: exit codes, failures and signals.
import { constants } from 'node:os';
import { oneLine } from './text.js';

/** What the command's exit code means. */
export const EXIT = {
  done: 0,
  /** A request failed, or the command could not do all that was asked. */
  failed: 1,
  /** The command line, the module or the file is wrong. */
  badInput: 2,
  /** Redis is away, unfit or full. */
  redis: 3,
  /** There is no result: the request has not ended yet, or its result has expired. */
  pending: 4,
} as const;

/** Ends a command with one line for the user. */
export class CommandError extends Error {
  override name = 'CommandError';

  constructor(
    message: string,
    readonly exitCode: number = EXIT.badInput,
  ) {
    super(message);
  }
}

// Errors are matched by name, since the user's app may come from another copy of the library.
const EXIT_BY_ERROR = new Map<string, number>([
  ['OptionError', EXIT.badInput],
  ['EncodeError', EXIT.badInput],
  ['SchemaError', EXIT.badInput],
  ['CampaignError', EXIT.badInput],
  ['ConnectError', EXIT.redis],
  ['SendError', EXIT.redis],
  ['RedisFullError', EXIT.redis],
  ['FormatError', EXIT.redis],
  ['TimeoutError', EXIT.pending],
  ['ResultExpiredError', EXIT.pending],
]);

/** The message of anything that was thrown. */
export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** The exit code that an error stands for. */
export function exitCodeOf(error: unknown): number {
  if (error instanceof CommandError) return error.exitCode;
  return (error instanceof Error && EXIT_BY_ERROR.get(error.name)) || EXIT.failed;
}

/** Prints why a command failed, and gives its exit code. */
export function reportFailure(error: unknown): number {
  process.stderr.write(`sheaf: ${oneLine(messageOf(error))}\n`);
  return exitCodeOf(error);
}

/** Exits once the output is written. A pool or a timer in the user's module would otherwise keep the process alive. */
export async function exit(): Promise<never> {
  await Promise.all([process.stdout, process.stderr].map((stream) => new Promise((done) => stream.write('', done))));
  process.exit();
}

/**
 * Listens for failures to write standard output or standard error, as on a full disk. A reader that leaves early, as
 * `head` does, is no failure: it must not stop a worker or an import half-way.
 */
export function onOutputError(listener: (error: Error) => void): void {
  for (const stream of [process.stdout, process.stderr]) {
    stream.on('error', (error: NodeJS.ErrnoException) => {
      if (error.code !== 'EPIPE') listener(error);
    });
  }
}

/** Makes the command fail, with one line, if its output cannot be written. */
export function failOnOutputError(): void {
  let hasReported = false;
  onOutputError((error) => {
    process.exitCode = EXIT.failed;
    // Every later write fails too, and this line may be one of them.
    if (!hasReported) reportFailure(`the output could not be written: ${error.message}`);
    hasReported = true;
  });
}

/** The exit code that shells give to a process that a signal ended: 130 for SIGINT, and 143 for SIGTERM. */
export function exitCodeOfSignal(signal: NodeJS.Signals): number {
  return 128 + constants.signals[signal];
}

// npx and `npm run` pass on a Ctrl-C that the terminal has already sent here, so one press arrives twice.
const SAME_PRESS_MS = 250;

/** Resolves at the first SIGINT or SIGTERM. A second one ends the process at once. */
export function stopSignal(): Promise<NodeJS.Signals> {
  return new Promise((resolve) => {
    let firstAtMs: number | undefined;
    const onSignal = (signal: NodeJS.Signals): void => {
      firstAtMs ??= performance.now();
      if (performance.now() - firstAtMs > SAME_PRESS_MS) process.exit(exitCodeOfSignal(signal));
      resolve(signal);
    };
    process.on('SIGINT', onSignal).on('SIGTERM', onSignal);
  });
}

/**
 * Runs a change that takes Redis many steps, such as a purge. SIGINT or SIGTERM ends the process at once, which is safe
 * because each step is atomic. It must not close the app first: `app.close()` would wait for the remaining steps.
 * @param whatIsLeft Tells the user the state of things after an interruption.
 */
export async function interruptible<T>(change: () => Promise<T>, whatIsLeft: string): Promise<T> {
  const onSignal = (signal: NodeJS.Signals): void => {
    const message = `stopped part-way by ${signal}. ${whatIsLeft}`;
    process.exit(reportFailure(new CommandError(message, exitCodeOfSignal(signal))));
  };
  // This goes before any listener of the user's module, which might close the app or exit with 0.
  process.prependListener('SIGINT', onSignal).prependListener('SIGTERM', onSignal);
  try {
    return await change();
  } finally {
    process.off('SIGINT', onSignal).off('SIGTERM', onSignal);
  }
}
