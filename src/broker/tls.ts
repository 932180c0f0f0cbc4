import { isIP, type Socket } from 'node:net';
import { type ConnectionOptions, checkServerIdentity, connect, type PeerCertificate } from 'node:tls';
import { AbstractConnector, type Redis, type RedisOptions, SentinelConnector } from 'ioredis';
import { hostAndPort } from './address.js';
import { explainTls, type TlsError } from './faults.js';

// Hosted services route by the TLS server name (SNI), which Node sends only if it is given one. ioredis gives every
// Cluster node and every Sentinel the same TLS options, and reports a failed handshake as "Connection is closed". The
// connectors here send each server its own name, and keep the reason for a failure.

/** Why TLS failed, for each "host:port" whose latest connection ended that way. */
export type TlsFailures = Map<string, TlsError>;

type ConnectorClass = NonNullable<RedisOptions['Connector']>;

interface Endpoint {
  host?: string;
  port?: number;
}

/** The methods of ioredis's `SentinelConnector` that know which server is next. Its types keep them private. */
interface SentinelSteps extends AbstractConnector {
  connect: SentinelConnector['connect'];
  connectToSentinel(sentinel: Endpoint, options?: RedisOptions): Redis;
  resolve(sentinel: Endpoint, ...rest: unknown[]): Promise<{ address: Endpoint } | null>;
}

/** TLS options that send a host's name, unless they have a `servername` or the host is an IP address. */
export function withServerName(tls: NonNullable<RedisOptions['tls']>, host: string | undefined): ConnectionOptions {
  // ioredis also takes the name of one of its profiles.
  const { servername, ...options } = (typeof tls === 'string' ? { profile: tls } : tls) as ConnectionOptions;
  if (servername !== undefined) return { ...options, servername };
  const name = options.host ?? host;
  return name && !isIP(name) ? { ...options, servername: name } : options;
}

/** Opens the TLS sockets of a Cluster whose listed nodes are `seeds`. */
export function clusterConnector(seeds: readonly { host: string }[], failures: TlsFailures): ConnectorClass {
  const seedNames = seeds.map(({ host }) => host).filter((host) => !isIP(host));
  return class extends AbstractConnector {
    readonly #options: RedisOptions;

    constructor(options: unknown) {
      super((options as RedisOptions).disconnectTimeout ?? 0);
      this.#options = options as RedisOptions;
    }

    async connect(): Promise<Socket> {
      const { host = '127.0.0.1', port = 6379, family, tls = {} } = this.#options;
      const target = { host, port, family, ...nodeTls(withServerName(tls, host), host, seedNames) };
      const note = (error?: Error): void => noteOutcome(failures, 'the Cluster node', { host, port }, error);
      this.connecting = true;
      // As in ioredis's own connector, a client that is closed in the turn that made it opens no socket.
      await new Promise(process.nextTick);
      if (!this.connecting) throw new Error('Connection is closed.');
      try {
        this.stream = connect(target);
      } catch (error) {
        note(error as Error);
        throw error;
      }
      // A server may refuse the client's certificate after the handshake, so only a reply shows that TLS works.
      this.stream.once('data', () => note()).once('error', note);
      return this.stream as Socket;
    }
  };
}

/** Opens the sockets to Sentinels, and to the master that they name. */
export function sentinelConnector({ tls, sentinelTLS }: RedisOptions, failures: TlsFailures): ConnectorClass {
  return class extends (SentinelConnector as unknown as new (options: unknown) => SentinelSteps) {
    override connectToSentinel(sentinel: Endpoint, options?: RedisOptions): Redis {
      if (!sentinelTLS) return super.connectToSentinel(sentinel, options);
      const note = (error?: Error): void => noteOutcome(failures, 'the Sentinel', { port: 26379, ...sentinel }, error);
      const named = { ...options, tls: withServerName(sentinelTLS, sentinel.host) };
      return super
        .connectToSentinel(sentinel, named)
        .on('ready', () => note())
        .on('error', note);
    }

    override async resolve(sentinel: Endpoint, ...rest: unknown[]): Promise<{ address: Endpoint } | null> {
      const master = await super.resolve(sentinel, ...rest);
      if (!master || !tls) return master;
      // ioredis hands the address to Node's tls.connect().
      return { ...master, address: { ...master.address, ...withServerName(tls, master.address.host) } };
    }
  };
}

/**
 * By default a Cluster announces its nodes by IP address, while their certificates hold names. So such a node is sent
 * the first listed name, and its certificate may hold its address or any listed name.
 */
function nodeTls(tls: ConnectionOptions, host: string, seedNames: readonly string[]): ConnectionOptions {
  if (tls.servername !== undefined || seedNames.length === 0) return tls;
  const check = tls.checkServerIdentity ?? checkServerIdentity;
  const checkAnyName = (_sent: string, certificate: PeerCertificate): Error | undefined => {
    const mismatch = check(host, certificate);
    return mismatch && seedNames.every((name) => check(name, certificate)) ? mismatch : undefined;
  };
  return { ...tls, servername: seedNames[0], checkServerIdentity: checkAnyName };
}

function noteOutcome(failures: TlsFailures, role: string, server: Endpoint, error: Error | undefined): void {
  const { host = '127.0.0.1', port = 6379 } = server;
  const failure = error && explainTls(error, `${role} at ${hostAndPort(host, port)}`);
  if (failure) failures.set(`${host}:${port}`, failure);
  else failures.delete(`${host}:${port}`);
}
