import { Console } from 'node:console';
import { withoutPasswords } from '../passwords.js';
import { recordError, reviveError } from './errors.js';

type Level = 'warn' | 'error';
type Details = Record<string, unknown>;

/** Where Sheaf reports a fault when there is no caller to raise it to. `console`, pino and winston all work. */
export interface Logger {
  /** Something to know of, such as a check that Redis did not allow. */
  warn(message: string, details?: Details): void;
  /** A fault, such as a handler that threw or a Redis that is away. What was thrown is in `details.error`. */
  error(message: string, details?: Details): void;
}

/** The default: lines on standard error. */
const standardError: Logger = {
  warn: (message) => console.warn(`sheaf: ${message}`),
  error: (message) => console.error(`sheaf: ${message}`),
};

/** What every part of an app logs through. It hides passwords, and a logger that throws or rejects harms nothing. */
export class AppLogger implements Logger {
  /** Used while the app has no logger of its own. */
  fallback = standardError;

  constructor(public own: Logger | undefined) {}

  warn(message: string, details?: Details): void {
    this.#log('warn', message, details);
  }

  error(message: string, details?: Details): void {
    this.#log('error', message, details);
  }

  #log(level: Level, message: string, details: Details | undefined): void {
    const line = withoutPasswords(message).replace(/\s*[\r\n]\s*/g, ' ');
    const safe = details?.error === undefined ? details : { ...details, error: safeCopy(details.error) };
    const fallBack = (): void => standardError[level](line);
    try {
      // A logger that sends its lines over the network may be async.
      Promise.resolve(write(this.own ?? this.fallback, level, line, safe)).catch(fallBack);
    } catch {
      fallBack();
    }
  }
}

// Every pino logger has this public symbol, and so do its children, such as Fastify's.
const PINO = Symbol.for('pino.serializers');

/** Calls a logger in the way that makes it keep both the message and the stack. */
function write(logger: Logger, level: Level, message: string, details: Details | undefined): unknown {
  const call = (...args: unknown[]): unknown => Reflect.apply(logger[level], logger, args);
  if (!details) return call(message);
  const { error, ...fields } = details;
  // pino drops what follows the message, and by default spells out an error only under `err`.
  if (PINO in logger) return call({ ...fields, err: error }, message);
  // winston writes a nested error as `{}`, and drops the details if the message has something like `%d` in it.
  if ('transports' in logger && 'exceptions' in logger) {
    return call({ ...fields, message, ...(error instanceof Error && { stack: error.stack }) });
  }
  // For a console, a `%d` in the message would use up the details.
  return call(logger instanceof Console ? message.replaceAll('%', '%%') : message, details);
}

/** An error's name, message, stack and code. Its other properties may hold secrets, such as an AUTH command. */
function safeCopy(thrown: unknown): Error {
  const record = recordError(thrown);
  const [message, stack] = [withoutPasswords(record.message), record.stack && withoutPasswords(record.stack)];
  return reviveError({ ...record, message, stack });
}
