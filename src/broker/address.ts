import { readFileSync } from 'node:fs';
import type { ClusterOptions, RedisOptions } from 'ioredis';
import { OptionError } from '../batch/errors.js';

/** A Redis Cluster: some of its nodes, and any of ioredis's cluster options. */
export interface ClusterBroker extends ClusterOptions {
  cluster: (string | { host: string; port: number })[];
}

/** Where Redis is: a URL, ioredis options (for Sentinel too), or a Cluster. */
export type BrokerOption = string | URL | RedisOptions | ClusterBroker;

/** A checked `BrokerOption`. `label` names the server in messages, and never holds a password. */
export type Address =
  | { kind: 'server'; label: string; options: RedisOptions; endpoint?: Endpoint }
  | {
      kind: 'cluster';
      label: string;
      nodes: { host: string; port: number }[];
      options: ClusterOptions;
      endpoint?: never;
    };

/** The one server that a broker names: a host and its port, or the path of a socket. Sentinels name none. */
interface Endpoint {
  host: string;
  port?: number;
}

const TLS_BY_SCHEME: Record<string, boolean> = { 'redis:': false, 'rediss:': true, 'valkey:': false, 'valkeys:': true };
const SOCKET_SCHEMES = ['unix:', 'redis+unix:', 'redis+socket:'];

/**
 * Checks where Redis is. URLs are read here because ioredis reads a doubtful one as some other server or database,
 * or without TLS, and puts the password in its errors.
 * @param what The name of the option, for messages.
 */
export function parseAddress(broker: unknown, what = 'broker'): Address {
  if (typeof broker === 'string' || broker instanceof URL) return serverAddress(parseUrl(String(broker), what), what);
  if (typeof broker !== 'object' || broker === null || Array.isArray(broker) || 'sendCommand' in broker) {
    throw new OptionError(
      `${what} must be a URL, ioredis options or { cluster: [...] }. Sheaf opens its own connections.`,
    );
  }
  return 'cluster' in broker ? clusterAddress(broker as ClusterBroker, what) : serverAddress(broker, what);
}

function serverAddress(options: RedisOptions, what: string): Address {
  checkRedisOptions(options, what);
  const { host = '127.0.0.1', port = 6379, path, sentinels, name, db } = options;
  if (sentinels && !name) throw new OptionError(`${what}: with sentinels, give the master's name too.`);
  const server = sentinels ? `the Sentinel master "${name}"` : (path ?? hostAndPort(host, port));
  const label = db ? `${server} (database ${db})` : server;
  const endpoint = path ? { host: path } : { host, port };
  return { kind: 'server', label, options: { ...options, host, port }, ...(!sentinels && { endpoint }) };
}

function clusterAddress({ cluster, ...options }: ClusterBroker, what: string): Address {
  if (!Array.isArray(cluster) || cluster.length === 0)
    throw new OptionError(`${what}.cluster must list a node or more.`);
  const seeds = cluster.map((node): RedisOptions => (typeof node === 'string' ? parseUrl(node, what) : { ...node }));
  for (const seed of seeds) {
    if (!seed.host) throw new OptionError(`${what}.cluster: each node must be a URL or { host, port }.`);
    checkRedisOptions(seed, what);
  }
  // Nodes that are found later must be reached in the same way as the first.
  const { host: _host, port: _port, ...access } = seeds[0] ?? {};
  const redisOptions: RedisOptions = { ...access, ...options.redisOptions };
  checkRedisOptions({ ...options, ...redisOptions } as RedisOptions, what);
  if (redisOptions.db) throw new OptionError(`${what}: a Cluster has only database 0.`);
  const nodes = seeds.map(({ host = '127.0.0.1', port = 6379 }) => ({ host, port }));
  const label = `the Cluster of ${nodes.map(({ host, port }) => hostAndPort(host, port)).join(', ')}`;
  return { kind: 'cluster', label, nodes, options: { ...options, redisOptions } };
}

function checkRedisOptions(options: RedisOptions, what: string): void {
  if ('url' in options) throw new OptionError(`${what}: ioredis has no "url" option. Give the URL itself.`);
  // It would be quoted in messages, password and all.
  if (/[@/]/.test(options.host ?? '') || options.path?.includes('://')) {
    throw new OptionError(`${what}: host and path cannot hold a URL. Give the URL itself.`);
  }
  if (options.keyPrefix) {
    throw new OptionError(`${what}: keyPrefix does not reach keys that scripts name. Use the app's prefix option.`);
  }
}

function parseUrl(text: string, what: string): RedisOptions {
  // No part of the text is ever quoted: in a malformed URL, any part may be the password.
  const refuse = (reason: string): never => {
    throw new OptionError(`${what}: the URL ${reason}.`);
  };
  if (text.trim() === '') refuse('is empty. It should look like redis://127.0.0.1:6379/0');
  const url = URL.parse(text.trim());
  if (!url || url.hash || /@/.test(url.pathname + url.search)) {
    return refuse(
      'is malformed. It should look like redis://127.0.0.1:6379/0, with any # / ? or % in a password percent-encoded',
    );
  }
  const isSocket = SOCKET_SCHEMES.includes(url.protocol);
  const usesTls = TLS_BY_SCHEME[url.protocol];
  if (!isSocket && usesTls === undefined)
    refuse('must start with redis://, rediss://, valkey://, valkeys:// or unix://');
  if (isSocket ? url.hostname || !url.pathname : !url.hostname) {
    refuse(isSocket ? 'needs a full path, as in unix:///run/redis.sock' : 'has no host');
  }
  const {
    db = isSocket ? '' : url.pathname.slice(1),
    family,
    ca,
    servername,
    ...others
  } = Object.fromEntries(url.searchParams);
  if (Object.keys(others).length > 0)
    refuse('may have only the parameters db, family, ca and servername. Give ioredis options for more');
  if (!/^\d{0,9}$/.test(db)) refuse('must end in a database number, such as /0');
  if (family !== undefined && !/^[046]$/.test(family)) refuse('must have a family of 0, 4 or 6');
  if (!usesTls && (ca ?? servername) !== undefined) refuse('has ca or servername, so it must start with rediss://');
  if (servername === '') refuse('has an empty servername');

  const decode = (part: string): string => {
    try {
      return decodeURIComponent(part);
    } catch {
      return refuse('has a stray %. Write it as %25');
    }
  };
  const host = url.hostname.replace(/^\[|\]$/g, '');
  const options: RedisOptions = isSocket ? { path: decode(url.pathname) } : { host, port: Number(url.port || 6379) };
  options.db = Number(db);
  if (url.username) options.username = decode(url.username);
  if (url.password) options.password = decode(url.password);
  if (family) options.family = Number(family);
  if (usesTls) {
    options.tls = { ...(ca !== undefined && { ca: readAuthority(ca, refuse) }), ...(servername && { servername }) };
  }
  return options;
}

/** Reads the certificates in a file. Node would take any other text too, and then trust nobody without saying why. */
function readAuthority(path: string, refuse: (reason: string) => never): string {
  let text: string;
  try {
    text = readFileSync(path, 'utf8');
  } catch (error) {
    return refuse(`names a ca file that cannot be read (${(error as NodeJS.ErrnoException).code})`);
  }
  const certificates = text.match(/-----BEGIN ([A-Z0-9]+ )?CERTIFICATE-----[^-]+-----END [A-Z0-9 ]+-----/g);
  return certificates?.join('\n') ?? refuse('names a ca file that holds no certificate in PEM format');
}

/** Spells a server's address for a message. */
export function hostAndPort(host: string, port: number): string {
  return host.includes(':') ? `[${host}]:${port}` : `${host}:${port}`;
}
