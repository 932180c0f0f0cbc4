import { Console } from 'node:console';
import { recordError, reviveError } from './errors.js';

type Level = 'warn' | 'error';
type Details = Record<string, unknown>;

/** Where Sheaf reports what has no caller to go to. `console`, pino and winston fit. */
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

/** What every part of an app logs through. It hides passwords, and a logger that throws harms nothing. */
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
    try {
      write(this.own ?? this.fallback, level, line, safe);
    } catch {
      standardError[level](line);
    }
  }
}

// Every pino logger has this public symbol, and so do its children, such as Fastify's.
const PINO = Symbol.for('pino.serializers');

/** Calls a logger in the way that makes it keep both the message and the stack. */
function write(logger: Logger, level: Level, message: string, details: Details | undefined): void {
  const call = (...args: unknown[]): void => Reflect.apply(logger[level], logger, args);
  const { error, ...fields } = details ?? {};
  if (!details) {
    call(message);
  } else if (PINO in logger) {
    // pino drops what follows the message, and by default spells out an error only under `err`.
    call({ ...fields, err: error }, message);
  } else if ('transports' in logger && 'exceptions' in logger) {
    // winston writes a nested error as `{}`, and drops the details if the message has something like `%d` in it.
    call({ ...fields, message, ...(error instanceof Error && { stack: error.stack }) });
  } else if (logger instanceof Console) {
    // A `%d` in the message would use up the details.
    call(message.replaceAll('%', '%%'), details);
  } else {
    call(message, details);
  }
}

/** An error's name, message, stack and code. Its other properties may hold secrets, such as an AUTH command. */
function safeCopy(thrown: unknown): Error {
  const record = recordError(thrown);
  const [message, stack] = [withoutPasswords(record.message), record.stack && withoutPasswords(record.stack)];
  return reviveError({ ...record, message, stack });
}

// In a Redis URL, all before the host may be a password. In another, a colon marks one, unless a port follows it. A
// long message ends in `…`, where it may have been cut inside a password.
const CREDENTIALS = /((?:rediss?|valkeys?|unix|socket):\/\/|:\/\/(?=[^\s/:@]*:(?!\d+\/)))\S*([@…])/gi;

function withoutPasswords(text: string): string {
  return text.replace(CREDENTIALS, '$1***$2');
}
