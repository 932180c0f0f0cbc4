/** Where Sheaf reports what has no caller to go to. `console` fits. */
export interface Logger {
  /** Something to know of, such as a check that Redis did not allow. */
  warn(message: string, details?: Record<string, unknown>): void;
  /** A fault, such as a listener that threw or a Redis that is away. */
  error(message: string, details?: Record<string, unknown>): void;
}

/** The default: lines on standard error. */
const consoleLogger: Logger = {
  warn: (message) => console.warn(`sheaf: ${message}`),
  error: (message) => console.error(`sheaf: ${message}`),
};

/** What every part of an app logs through. It passes each line to the logger that the app has at that moment. */
export class AppLogger implements Logger {
  /** Used while the app has no logger of its own. */
  fallback = consoleLogger;

  constructor(public own: Logger | undefined) {}

  warn(message: string, details?: Record<string, unknown>): void {
    (this.own ?? this.fallback).warn(message, details);
  }

  error(message: string, details?: Record<string, unknown>): void {
    (this.own ?? this.fallback).error(message, details);
  }
}
