import calculateSlot from 'cluster-key-slot';
import { Cluster, Redis, type RedisOptions } from 'ioredis';
import type { Address } from './address.js';
import { type TlsError, UnsentError } from './faults.js';
import { clusterConnector, sentinelConnector, type TlsFailures, withServerName } from './tls.js';

/** A connection to one server, or to a whole Cluster. */
export type Client = Redis | Cluster;

/** The wait before another try. It is well inside half of the shortest lease, so a worker is not taken for dead. */
export const retryDelayMs = (attempts: number): number => Math.min(attempts * 25, 200);

/** How long a socket may owe a reply before it is replaced. */
export interface Patience {
  readonly silenceMs: number;
  /** The same for a socket that has been idle, or whose process was frozen. It may have died unnoticed meanwhile. */
  readonly afterIdleMs: number;
}

const SILENCE_CHECKS = 5;

const tlsFailures = new WeakMap<Client, TlsFailures>();

/**
 * Connects with ioredis's own queueing and resending off. It would run a command twice after a lost reply, or long
 * after its caller gave up. `Connection` resends instead, and only what is safe to.
 */
export function createClient(address: Address, patience: Patience): Client {
  const { silenceMs } = patience;
  const defaults = { connectTimeout: Math.max(silenceMs, 1_000), disconnectTimeout: 200, maxLoadingRetryTime: 100 };
  const required = {
    autoResendUnfulfilledCommands: false,
    maxRetriesPerRequest: 0,
    lazyConnect: false,
    enableAutoPipelining: false,
    stringNumbers: false,
  } satisfies RedisOptions;
  const failures: TlsFailures = new Map();
  if (address.kind === 'server') {
    const { host, tls, sentinels, sentinelTLS } = address.options;
    const server = new Redis({
      ...defaults,
      failoverDetector: true,
      sentinelCommandTimeout: defaults.connectTimeout,
      // Otherwise `tls` is ignored for a master that Sentinels name.
      enableTLSForSentinelMode: Boolean(tls),
      ...(sentinels && (tls || sentinelTLS) && { Connector: sentinelConnector(address.options, failures) }),
      ...address.options,
      ...(tls && { tls: withServerName(tls, sentinels ? undefined : host) }),
      ...required,
      replyMapping: 'legacy',
      enableOfflineQueue: false,
      autoResubscribe: false,
      retryStrategy: retryDelayMs,
      sentinelRetryStrategy: retryDelayMs,
      sentinelReconnectStrategy: () => 1_000,
      reconnectOnError: (error) => error.message.startsWith('READONLY'),
    });
    tlsFailures.set(server, failures);
    return dropWhenSilent(server, patience);
  }
  const { redisOptions, ...options } = address.options;
  const cluster = new Cluster(address.nodes, {
    // A certificate names the host, not the address that it resolves to.
    ...(redisOptions?.tls && { dnsLookup: (host, done) => done(null, host) }),
    ...options,
    redisOptions: {
      ...defaults,
      ...(redisOptions?.tls && { Connector: clusterConnector(address.nodes, failures) }),
      ...redisOptions,
      ...required,
    },
    enableOfflineQueue: false,
    lazyConnect: false,
    // It fails on any node that is still connecting. A Cluster that is not ready answers CLUSTERDOWN anyway.
    enableReadyCheck: false,
    scaleReads: 'master',
    retryDelayOnFailover: 0,
    retryDelayOnClusterDown: 0,
    clusterRetryStrategy: retryDelayMs,
    clusterNodeRetryStrategy: null,
  });
  tlsFailures.set(cluster, failures);
  // Each attempt starts from the listed nodes, so the failures of others no longer explain anything.
  cluster.on('connecting', () => failures.clear());
  return cluster.on('+node', (server: Redis) => dropWhenSilent(server, patience));
}

/** Why TLS to some Cluster node or Sentinel failed, if it did on the latest try. */
export function anyTlsFailure(client: Client): TlsError | undefined {
  return tlsFailures.get(client)?.values().next().value;
}

/** Why TLS to some master of a Cluster failed, if it did on the latest try. */
export function tlsFailureOfMaster(client: Client): TlsError | undefined {
  if (!(client instanceof Cluster)) return undefined;
  const failures = [...(tlsFailures.get(client) ?? [])];
  return failures.find(([node]) => client.slots.some(([master]) => master === node))?.[1];
}

/** The connection to the server that holds `key`. On a Cluster it may be out of date, and answer MOVED. */
export function serverOf(client: Client, key: string): Redis {
  if (!(client instanceof Cluster)) return client;
  const master = client.slots[calculateSlot(key)]?.[0];
  const server = client.nodes().find(({ options }) => `${options.host}:${options.port}` === master);
  if (server?.status === 'ready') return server;
  const cause = master && tlsFailures.get(client)?.get(master);
  if (!server || cause) throw new UnsentError(`the node ${master ?? 'for this task'} is away`, { cause });
  return server;
}

/** The connection to the one server, or to some master of a Cluster. */
export function anyServer(client: Client): Redis {
  const servers = client instanceof Cluster ? client.nodes('master') : [client];
  const server = servers[Math.floor(Math.random() * servers.length)];
  if (!server) throw new UnsentError('every node is away');
  return server;
}

/**
 * Closes a socket that owes a reply and receives nothing. ioredis's `socketTimeout` also fires after a blocked event
 * loop, with the reply there to be read. This counts checks instead, and a block delays only one of them.
 */
function dropWhenSilent(server: Redis, { silenceMs, afterIdleMs }: Patience): Redis {
  const checkMs = afterIdleMs / SILENCE_CHECKS;
  const checksInUse = Math.round(silenceMs / checkMs);
  return server.on('connect', () => {
    let lastBytesRead = 0;
    // The wall clock, since the monotonic one may stand still while a machine is suspended.
    let lastCheckAtMs = Date.now();
    let silentChecks = 0;
    // A new socket has not been idle, so a command that is merely slow gets the longer time when it is sent again.
    let hasIdled = false;
    let hasJustThawed = false;
    const check = (): void => {
      const { stream, commandQueue } = server;
      const [owesReply, hasRead] = [commandQueue.length > 0, stream.bytesRead !== lastBytesRead];
      const wasFrozen = Date.now() - lastCheckAtMs > 2 * checkMs;
      // What is read just after a freeze may have come long before, so it does not show that the socket is alive.
      hasIdled = wasFrozen || hasJustThawed || (!hasRead && (hasIdled || !owesReply));
      hasJustThawed = wasFrozen;
      silentChecks = owesReply && !hasRead ? silentChecks + 1 : 0;
      lastBytesRead = stream.bytesRead;
      lastCheckAtMs = Date.now();
      const allowed = hasIdled ? SILENCE_CHECKS : checksInUse;
      if (silentChecks >= allowed) stream.destroy(new Error('the connection went silent'));
    };
    const checker = setInterval(check, checkMs).unref();
    server.once('close', () => clearInterval(checker));
  });
}
