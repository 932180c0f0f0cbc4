// Reads the URLs of Celery's broker and backend. No error quotes a URL: if it is malformed, any part may be the password.
import { readFileSync } from 'node:fs';
import type { ConnectionOptions } from 'node:tls';
import { OptionError } from '../batch/errors.js';
import { type Address, hostAndPort, parseAddress } from '../broker/address.js';

/** The servers of a RabbitMQ broker, to be tried in turn. No `label` holds a password. */
export interface RabbitAddress {
  readonly kind: 'rabbitmq';
  readonly servers: readonly { label: string; options: Record<string, string | number>; tls: ConnectionOptions }[];
}

type Refuse = (reason: string) => never;

// These tune redis-py's own connections.
const PYTHON_PARAMETER = /^(socket_\w+|retry_on_timeout|health_check_interval|max_connections|client_name|protocol)$/;
const TLS_FILES = { ssl_ca_certs: 'ca', ca: 'ca', ssl_certfile: 'cert', ssl_keyfile: 'key' };
const HEARTBEAT_SECONDS = 30;

/** Reads `celery.broker`. */
export function brokerAddress(option: unknown, masterName: string | undefined): Address | RabbitAddress {
  return hasScheme(option, /^(py)?amqps?:/) ? rabbitAddress(option) : redisAddress(option, 'broker', masterName);
}

/** Reads `celery.backend`. */
export function backendAddress(option: unknown, masterName: string | undefined): Address | 'rpc' | undefined {
  if (option === undefined) return undefined;
  return hasScheme(option, /^rpc:/) ? 'rpc' : redisAddress(option, 'backend', masterName);
}

function isUrl(option: unknown): boolean {
  return typeof option === 'string' || option instanceof URL;
}

function hasScheme(option: unknown, scheme: RegExp): boolean {
  return isUrl(option) && scheme.test(String(option).trim());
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
  const address = parseAddress(isUrl(option) ? readRedisUrl(option, what, masterName) : option, `celery.${what}`);
  if (address.kind !== 'cluster') return address;
  throw new OptionError(`celery.${what} cannot be a Cluster. Give one server, or Sentinels.`);
}

/** Gives ioredis options. It handles what only Celery's URLs have, and reads the rest like Sheaf's own `broker`. */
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
