// Starts a private Redis for tests, examples and benchmarks.
import { spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { PrivateServer } from './private-server.js';

/** The server program on PATH, or the one that SHEAF_REDIS_SERVER names. */
export function findRedisServer() {
  const chosen = process.env.SHEAF_REDIS_SERVER;
  for (const program of chosen ? [chosen] : ['redis-server', 'valkey-server']) {
    const { stdout } = spawnSync(program, ['--version'], { encoding: 'utf8' });
    const version = /v=([\d.]+)/.exec(stdout ?? '')?.[1];
    if (version) return { program, version };
  }
  return undefined;
}

/** A loopback port that was free a moment ago. */
export async function freePort() {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const { port } = server.address();
  await new Promise((resolve) => server.close(resolve));
  return port;
}

let found;

/** A Redis on a free loopback port, with its files in a temporary folder. */
class RedisServer extends PrivateServer {
  port;
  /** Another free port, for a Cluster's bus. */
  sparePort;

  constructor(argsFor) {
    super('Redis');
    this.argsFor = argsFor;
  }

  get url() {
    return `redis://127.0.0.1:${this.port}`;
  }

  /** Starts it, or starts it again with the same port and files. */
  async start() {
    found ??= findRedisServer();
    if (!found) throw new Error('no redis-server or valkey-server is on PATH. Run `npm run setup`.');
    const args = this.argsFor(this);
    // A configuration file, which a Sentinel needs, must come first.
    const file = args[0]?.startsWith('--') === false ? args.splice(0, 1) : [];
    const defaults = ['--port', this.port, '--bind', '127.0.0.1', '--dir', this.dir];
    if (!args.includes('--sentinel')) defaults.push('--save', '');
    const ready = /ready to accept connections|Sentinel ID is/i;
    await this.launch(found.program, [...file, ...defaults, ...args].map(String), ready);
  }
}

/** Starts a Redis. `args` are more options for it, or a function of the server that gives them. */
export async function startRedis(args = []) {
  const server = new RedisServer(typeof args === 'function' ? args : () => [...args]);
  for (let attempt = 1; ; attempt++) {
    [server.port, server.sparePort] = await Promise.all([freePort(), freePort()]);
    try {
      await server.start();
      return server;
    } catch (error) {
      // Another process may take the port first.
      if (attempt < 5 && /Address already in use/.test(error.message)) continue;
      server.discard();
      throw error;
    }
  }
}
