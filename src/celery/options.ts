import { anything, type Check, checkOptions, flag, is } from '../batch/check.js';
import { OptionError } from '../batch/errors.js';
import type { Address, BrokerOption, ClusterBroker } from '../broker/address.js';
import { backendAddress, brokerAddress, type RabbitAddress } from './address.js';

/** Where Python's Celery sends its messages, and where it looks for results. */
export interface CeleryOptions {
  /** Celery's `broker_url`, for Redis or RabbitMQ; or ioredis options. RabbitMQ needs the package amqplib. */
  broker: Exclude<BrokerOption, ClusterBroker>;
  /** Celery's `result_backend`, for Redis or `rpc://`; or ioredis options. Without one, Python callers get no results. */
  backend?: Exclude<BrokerOption, ClusterBroker>;
  /** The queues that are given over to Sheaf. It takes every message in them. */
  queues: readonly string[];
  /** The queue for a step that follows a Sheaf task, by its task's name or a pattern with `*`. Default: none. */
  routes?: Readonly<Record<string, string>>;
  /** Celery's `task_default_queue`, for a step that has no route and is not one of this app's tasks. Default: "celery". */
  defaultQueue?: string;
  /** Celery's `task_default_priority`. What Celery serves before it is high, and what it serves after is low. Default: 0. */
  defaultPriority?: number;
  /** Celery's `result_extended`. Each request then passes through Redis once more. Default: false. */
  resultExtended?: boolean;
  /** Celery's `control_exchange`, by which revokes come. Default: "celery". */
  controlExchange?: string;
  /** Celery's `broker_transport_options`, for Redis. */
  transportOptions?: {
    /** `priority_steps`. Default: 0, 3, 6 and 9. */
    prioritySteps?: readonly number[];
    /** What stands between a queue's name and a priority. Default: kombu's. */
    sep?: string;
    /** `master_name`, for a `sentinel://` broker or backend. */
    masterName?: string;
  };
  /** The `global_keyprefix` of Celery's `broker_transport_options`. Default: none. */
  keyPrefix?: string;
  /** What Celery puts before `celery-task-meta-`. It gains a `_` unless it ends in one of `:_-.`. Default: none. */
  backendKeyPrefix?: string;
}

/** The `celery` option once checked. */
export interface CelerySettings {
  readonly broker: Address | RabbitAddress;
  readonly backend: Address | 'rpc' | undefined;
  readonly queues: readonly string[];
  /** The first that matches is used. */
  readonly routes: readonly { pattern: RegExp; queue: string }[];
  readonly defaultQueue: string;
  readonly defaultPriority: number;
  readonly resultExtended: boolean;
  readonly controlExchange: string;
  /** In rising order. */
  readonly prioritySteps: readonly number[];
  readonly sep: string;
  readonly keyPrefix: string;
  readonly backendKeyPrefix: string;
}

const WHERE = 'App: celery';

const isName = (value: unknown): boolean => typeof value === 'string' && value !== '';
const isUpTo = (most: number, value: unknown): boolean =>
  Number.isInteger(value) && Number(value) >= 0 && Number(value) <= most;
const isListOf = (value: unknown, test: (item: unknown) => boolean): boolean =>
  Array.isArray(value) && value.length > 0 && value.every(test);

const text = is<string>('text', (value) => typeof value === 'string');
const name = is<string>('a name', isName);

const TRANSPORT_CHECKS = {
  prioritySteps: is<number[]>('a list of whole numbers from 0 to 9', (value) => isListOf(value, (n) => isUpTo(9, n))),
  sep: text,
  masterName: name,
};

const routes: Check<CelerySettings['routes']> = (value, refuse) => {
  const isPlain = Object.prototype.toString.call(value) === '[object Object]';
  if (!isPlain || !Object.values(value as object).every(isName))
    refuse('an object that maps task names to queue names');
  const toPattern = (glob: string): RegExp => new RegExp(`^${glob.replace(/[^\w*]/g, '\\$&').replaceAll('*', '.*')}$`);
  // As in Celery, a full name goes before any pattern.
  return Object.entries(value as Record<string, string>)
    .sort(([first], [second]) => Number(first.includes('*')) - Number(second.includes('*')))
    .map(([glob, queue]) => ({ pattern: toPattern(glob), queue }));
};

const CHECKS = {
  broker: anything,
  backend: anything,
  queues: is<string[]>('a list of one queue name or more', (value) => isListOf(value, isName)),
  routes,
  defaultQueue: name,
  defaultPriority: is<number>('a whole number from 0 to 255', (value) => isUpTo(255, value)),
  resultExtended: flag,
  controlExchange: name,
  transportOptions: (value: unknown) => checkOptions(`${WHERE}.transportOptions`, value, TRANSPORT_CHECKS),
  keyPrefix: text,
  backendKeyPrefix: text,
};

const HINTS = {
  broker_url: 'Did you mean "broker"?',
  result_backend: 'Did you mean "backend"?',
  global_keyprefix: 'Did you mean "keyPrefix"?',
  task_routes: 'Did you mean "routes"?',
  broker_transport_options: 'Did you mean "transportOptions"?',
};

/** Checks an app's `celery` option. */
export function celerySettings(options: unknown): CelerySettings {
  // It is not quoted, since it may hold a password.
  if (typeof options === 'string') throw new OptionError(`${WHERE} must be an object, as in { broker, queues }.`);
  const checked = checkOptions(WHERE, options, CHECKS, HINTS);
  const { broker, backend, queues, backendKeyPrefix = '' } = checked;
  const { prioritySteps = [0, 3, 6, 9], sep = '\x06\x16', masterName } = checked.transportOptions ?? {};
  if (broker === undefined) throw new OptionError(`${WHERE}: give broker, which is Celery's broker_url.`);
  // A default would take the messages of tasks that still belong to Python.
  if (queues === undefined) throw new OptionError(`${WHERE}: give queues, the Celery queues that Sheaf takes over.`);
  return {
    broker: brokerAddress(broker, masterName),
    backend: backendAddress(backend, masterName),
    queues: [...new Set(queues)],
    routes: checked.routes ?? [],
    defaultQueue: checked.defaultQueue ?? 'celery',
    defaultPriority: checked.defaultPriority ?? 0,
    resultExtended: checked.resultExtended ?? false,
    controlExchange: checked.controlExchange ?? 'celery',
    prioritySteps: [...new Set(prioritySteps)].sort(),
    sep,
    keyPrefix: checked.keyPrefix ?? '',
    // Celery adds this separator to the backend's prefix, and none to the broker's.
    backendKeyPrefix: /[^:_.-]$/.test(backendKeyPrefix) ? `${backendKeyPrefix}_` : backendKeyPrefix,
  };
}
