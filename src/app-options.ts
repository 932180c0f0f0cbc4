import { anything, checkOptions, flag, is, wholeNumber } from './batch/check.js';
import { OptionError } from './batch/errors.js';
import type { Logger } from './batch/logger.js';
import { duration, MAX_TIMER_MS, type Seconds, timeZone } from './batch/time.js';
import { type Address, type BrokerOption, parseAddress } from './broker/address.js';
import { type CeleryOptions, type CelerySettings, celerySettings } from './celery/options.js';
import type { BrokerSettings } from './store/broker.js';

/** The options of an `App`. */
export interface AppOptions {
  /** Where Redis is. Default: the variable `SHEAF_BROKER_URL`, or else `redis://127.0.0.1:6379/0`. */
  broker?: BrokerOption;
  /** The start of every key, which keeps apps on one Redis apart. Default: `'sheaf'`. */
  prefix?: string;
  /** The zone of schedules, and of ISO text with no offset. Default: `'UTC'`. */
  timezone?: string;
  /** How long a result or an ended campaign is kept. Set it on the workers' app. Default: 86400. */
  resultExpires?: Seconds;
  /** How long a call waits for Redis before it rejects. Default: 10. */
  sendTimeout?: Seconds;
  /** How many replicas must have a request before it counts as stored, and a batch before it starts. Default: 0. */
  replicas?: number;
  /** Accepts a Redis whose `allkeys-*` eviction policy may delete a whole backlog. Default: false. */
  allowEviction?: boolean;
  /** For tests: `delay()` runs the handler at once on a batch of one, with no Redis and no waits. Default: false. */
  eager?: boolean;
  /** For tests: calls are checked and kept in `task.recorded`, and run in `app.drain()`, with no Redis. Default: false. */
  record?: boolean;
  /** Where Sheaf reports a fault when there is no caller to raise it to. Default: standard error. */
  logger?: Logger;
  /** Makes workers take the messages of Python's Celery, and give it their results. Default: off. */
  celery?: CeleryOptions;
}

/** What `app.configure()` may change after an app is made. */
export interface ConfigureOptions extends Pick<AppOptions, 'broker' | 'logger'> {
  /** Takes the place of standard error. It is used only while the app has no `logger` of its own. */
  defaultLogger?: Logger;
}

/** An app's options once checked. */
export interface AppSettings extends Omit<BrokerSettings, 'logger'> {
  readonly logger: Logger | undefined;
  readonly address: Address;
  readonly timezone: string;
  /** Where requests go: to Redis, straight to their handler, or into a recording. */
  readonly mode: 'redis' | 'eager' | 'record';
  readonly celery: CelerySettings | undefined;
}

const CHECKS = {
  broker: anything,
  prefix: is<string>(
    'text of 1 to 100 characters, with no braces, spaces or control characters',
    (value) => typeof value === 'string' && /^[^{}\s\p{Cc}\p{Cs}]{1,100}$/u.test(value),
  ),
  timezone: timeZone,
  resultExpires: duration(1),
  sendTimeout: duration(1, MAX_TIMER_MS),
  replicas: wholeNumber(0),
  allowEviction: flag,
  eager: flag,
  record: flag,
  celery: celerySettings,
  logger: is<Logger>('an object with warn() and error()', (value) => {
    const { warn, error } = (value ?? {}) as Partial<Logger>;
    return typeof warn === 'function' && typeof error === 'function';
  }),
};

const NO_BACKEND = "Results live in the broker's Redis, so that they are written in the same atomic step as outcomes.";
const HINTS = { backend: NO_BACKEND, result_backend: NO_BACKEND, connection: 'Did you mean "broker"?' };

/** Checks the options that may be changed after an app is made. */
export function checkConfigure(options: unknown): Omit<ConfigureOptions, 'broker'> & { address: Address | undefined } {
  const checks = { broker: CHECKS.broker, logger: CHECKS.logger, defaultLogger: CHECKS.logger };
  const { broker, ...loggers } = checkOptions('app.configure()', options, checks);
  return { address: broker === undefined ? undefined : parseAddress(broker), ...loggers };
}

/** Checks an app's options. */
export function appSettings(options: AppOptions): AppSettings {
  const checked = checkOptions('App', options, CHECKS, HINTS);
  if (checked.eager && checked.record) throw new OptionError('App: give eager or record, not both.');
  const mode = checked.eager ? 'eager' : checked.record ? 'record' : 'redis';
  const fromEnvironment = checked.broker === undefined && mode === 'redis' ? process.env.SHEAF_BROKER_URL : undefined;
  return {
    address:
      fromEnvironment === undefined
        ? parseAddress(checked.broker === undefined ? {} : checked.broker)
        : parseAddress(fromEnvironment, 'SHEAF_BROKER_URL'),
    prefix: checked.prefix ?? 'sheaf',
    timezone: checked.timezone ?? 'UTC',
    resultExpiresMs: checked.resultExpires ?? 86_400_000,
    sendTimeoutMs: checked.sendTimeout ?? 10_000,
    replicas: checked.replicas ?? 0,
    allowEviction: checked.allowEviction ?? false,
    mode,
    celery: checked.celery,
    logger: checked.logger,
  };
}
