import { readFileSync } from 'node:fs';
import type { ConnectionOptions } from 'node:tls';
import { anything, type Check, checkOptions, is } from '../batch/check.js';
import { OptionError } from '../batch/errors.js';
import { type Address, type BrokerOption, type ClusterBroker, hostAndPort, parseAddress } from '../broker/address.js';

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

/** The servers of a RabbitMQ broker, to be tried in turn. No `label` holds a password. */
export interface RabbitAddress {
  readonly kind: 'rabbitmq';
  readonly servers: readonly { label: string; options: Record<string, string | number>; tls: ConnectionOptions }[];
}

/** The `celery` option once checked. */
export interface CelerySettings {
  readonly broker: Address | RabbitAddress;
  readonly backend: Address | 'rpc' | undefined;
  readonly queues: readonly string[];
  /** The first that matches stands. */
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
  resultExtended: is<boolean>('true or false', (value) => typeof value === 'boolean'),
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
    broker: hasScheme(broker, /^(py)?amqps?:/) ? rabbitAddress(broker) : redisAddress(broker, 'broker', masterName),
    backend: hasScheme(backend, /^rpc:/)
      ? 'rpc'
      : backend === undefined
        ? backend
        : redisAddress(backend, 'backend', masterName),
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

// Celery's URLs. No part of one is ever quoted: in a malformed URL, any part may be the password.

type Refuse = (reason: string) => never;

// These tune redis-py's own connections.
const PYTHON_PARAMETER = /^(socket_\w+|retry_on_timeout|health_check_interval|max_connections|client_name|protocol)$/;
const TLS_FILES = { ssl_ca_certs: 'ca', ca: 'ca', ssl_certfile: 'cert', ssl_keyfile: 'key' };
const HEARTBEAT_SECONDS = 30;

function hasScheme(option: unknown, scheme: RegExp): boolean {
  return (typeof option === 'string' || option instanceof URL) && scheme.test(String(option).trim());
}

function refuser(option: string): Refuse {
  return (reason) => {
    throw new OptionError(`celery.${option}: the URL ${reason}.`);
  };
}

/** Celery separates several servers by semicolons, and takes one with no host to be on localhost. */
function readUrls(option: unknown, refuse: Refuse): [URL, ...URL[]] {
  const read = (text: string): URL => {
    const url = URL.parse(
      text.replace(/^((?:py)?amqps?|rediss?|sentinel):\/\/([^/]*@)?(?=[/:?][^@]*$|$)/, '$1://$2localhost'),
    );
    if (url && !url.hash && !/@/.test(url.pathname + url.search)) return url;
    return refuse('is malformed. Any # / ? or % in a password must be percent-encoded');
  };
  return String(option)
    .trim()
    .split(/;(?=[a-z+]+:\/\/)|;$/)
    .filter(Boolean)
    .map(read) as [URL];
}

function decode(part: string, refuse: Refuse): string {
  try {
    return decodeURIComponent(part);
  } catch {
    return refuse('has a stray %. Write it as %25');
  }
}

function hostOf(url: URL): string {
  return url.hostname.replace(/^\[|\]$/g, '');
}

/** Takes the parameters about TLS out of a URL. */
function takeTls({ searchParams: parameters }: URL, isTls: boolean, refuse: Refuse): ConnectionOptions {
  const take = (parameter: string): string | undefined => {
    const value = parameters.get(parameter) ?? undefined;
    parameters.delete(parameter);
    return value === undefined || isTls
      ? value
      : refuse(`has ${parameter}, so it must start with rediss:// or amqps://`);
  };
  const tls: Record<string, unknown> = {};
  for (const [parameter, option] of Object.entries(TLS_FILES)) {
    const path = take(parameter);
    try {
      if (path !== undefined) tls[option] = readFileSync(path, 'utf8');
    } catch (error) {
      refuse(`names a file in ${parameter} that cannot be read (${(error as NodeJS.ErrnoException).code})`);
    }
  }
  const [demand = 'required', checksHost = '', servername] = ['ssl_cert_reqs', 'ssl_check_hostname', 'servername'].map(
    take,
  );
  if (!/^(cert_)?(required|optional|none)$/i.test(demand))
    refuse('must have ssl_cert_reqs of required, optional or none');
  if (/none/i.test(demand)) tls.rejectUnauthorized = false;
  if (/^(false|no|0)$/i.test(checksHost)) tls.checkServerIdentity = () => undefined;
  if (servername) tls.servername = servername;
  return tls;
}

function rabbitAddress(option: unknown): RabbitAddress {
  const refuse = refuser('broker');
  const servers = readUrls(option, refuse).map((url) => {
    const protocol = /^(?:py)?(amqps?):$/.exec(url.protocol)?.[1] ?? refuse('must name RabbitMQ servers only');
    const tls = takeTls(url, protocol === 'amqps', refuse);
    const { heartbeat = String(HEARTBEAT_SECONDS), ...others } = Object.fromEntries(url.searchParams);
    if (Object.keys(others).length > 0) refuse('may have only heartbeat, and the parameters for TLS');
    if (!/^\d{1,4}$/.test(heartbeat)) refuse('must have a heartbeat in whole seconds');
    const [hostname, port] = [hostOf(url), Number(url.port || (protocol === 'amqps' ? 5671 : 5672))];
    const vhost = decode(url.pathname.slice(1), refuse) || '/';
    const [username, password] = [decode(url.username, refuse) || 'guest', decode(url.password, refuse) || 'guest'];
    return {
      label: `${hostAndPort(hostname, port)} (virtual host ${JSON.stringify(vhost)})`,
      // amqplib decodes the virtual host, and nothing else.
      options: {
        protocol,
        hostname,
        port,
        username,
        password,
        vhost: encodeURIComponent(vhost),
        heartbeat: Number(heartbeat),
      },
      tls,
    };
  });
  return { kind: 'rabbitmq', servers };
}

function redisAddress(option: unknown, what: 'broker' | 'backend', masterName: string | undefined): Address {
  const isUrl = typeof option === 'string' || option instanceof URL;
  const address = parseAddress(isUrl ? readRedisUrl(option, what, masterName) : option, `celery.${what}`);
  if (address.kind !== 'cluster') return address;
  throw new OptionError(`celery.${what} cannot be a Cluster. Give one server, or Sentinels.`);
}

/** Takes out what only Celery's URLs have, and leaves the rest to be read as Sheaf's own. Gives ioredis options. */
function readRedisUrl(option: unknown, what: 'broker' | 'backend', masterName: string | undefined): object {
  const refuse = refuser(what);
  if (!hasScheme(option, /^(rediss?|valkeys?|sentinel|unix|socket|redis\+(socket|unix)):/)) {
    refuse(
      `must start with redis://, rediss://, redis+socket://, sentinel:// or ${what === 'broker' ? 'amqp' : 'rpc'}://`,
    );
  }
  const urls = readUrls(option, refuse);
  const [url] = urls;
  const isSentinel = url.protocol === 'sentinel:';
  if (urls.length > 1 && !isSentinel) refuse('may name several servers only if they are Sentinels');
  if (isSentinel && !masterName) refuse('names Sentinels, so give transportOptions.masterName too');
  const isTls = /^(redis|valkey)s:/.test(url.protocol);
  const tls = takeTls(url, isTls, refuse);
  for (const parameter of [...url.searchParams.keys()]) {
    if (PYTHON_PARAMETER.test(parameter)) url.searchParams.delete(parameter);
  }
  const own = url.href
    .replace(/^sentinel:/, 'redis:')
    .replace(/^socket:/, 'unix:')
    .replace(/(?<=[?&])virtual_host=/, 'db=');
  const { options } = parseAddress(own, `celery.${what}`);
  // As in Celery, the password and the database of the first URL are the master's.
  const sentinels = urls.map((sentinel) => ({ host: hostOf(sentinel), port: Number(sentinel.port || 26379) }));
  return { ...options, ...(isTls && { tls }), ...(isSentinel && { sentinels, name: masterName }) };
}
