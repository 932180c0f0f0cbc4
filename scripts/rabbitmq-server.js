// Starts a private RabbitMQ node for tests, examples and benchmarks.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { freePort } from './redis-server.js';

// Debian's program on PATH is a wrapper that runs the system's node, as another user.
const PROGRAM = process.env.SHEAF_RABBITMQ_SERVER ?? '/usr/lib/rabbitmq/bin/rabbitmq-server';

/** Why no node can be started, if none can. */
export const rabbitIsMissing = existsSync(PROGRAM)
  ? undefined
  : "this needs RabbitMQ: Debian's rabbitmq-server, or the path of that program in SHEAF_RABBITMQ_SERVER";

const running = new Set();
process.on('exit', () => {
  for (const node of running) node.discard();
});

/** A node with its own port mapper, on free loopback ports, with its files in a temporary folder. */
class RabbitNode {
  dir = mkdtempSync(join(tmpdir(), 'sheaf-rabbitmq-'));
  port = 0;
  /** Another free port, for TLS. */
  sparePort = 0;
  #env = {};
  #epmd;
  #child;

  get url() {
    return `amqp://127.0.0.1:${this.port}`;
  }

  async prepare(configure) {
    running.add(this);
    const [port, sparePort, distPort, epmdPort] = await Promise.all([freePort(), freePort(), freePort(), freePort()]);
    Object.assign(this, { port, sparePort });
    const file = (name, text) => {
      writeFileSync(join(this.dir, name), text);
      return join(this.dir, name);
    };
    const settings = [`listeners.tcp.1 = 127.0.0.1:${port}`, 'log.console = true', ...configure(this)];
    this.#env = {
      PATH: process.env.PATH,
      HOME: this.dir,
      LANG: 'C.UTF-8',
      ERL_EPMD_PORT: String(epmdPort),
      RABBITMQ_NODENAME: 'sheaf@localhost',
      RABBITMQ_DIST_PORT: String(distPort),
      RABBITMQ_MNESIA_BASE: this.dir,
      RABBITMQ_LOG_BASE: this.dir,
      RABBITMQ_CONF_ENV_FILE: file('env.conf', ''),
      RABBITMQ_CONFIG_FILE: file('rabbitmq.conf', `${settings.join('\n')}\n`),
      RABBITMQ_ADVANCED_CONFIG_FILE: file('advanced.config', '[].'),
      RABBITMQ_ENABLED_PLUGINS_FILE: file('plugins', '[].'),
      // With this the script becomes the node, instead of starting it as a child.
      RABBITMQ_ALLOW_INPUT: 'true',
      RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS:
        '-noinput -start_epmd false -kernel inet_dist_use_interface {127,0,0,1} +sbwt none +sbwtdcpu none +sbwtdio none',
    };
    this.#epmd = spawn('epmd', ['-address', '127.0.0.1', '-port', String(epmdPort)], { stdio: 'ignore' });
    await once(this.#epmd, 'spawn');
  }

  /** Starts it, or starts it again with the same ports and files. */
  async start() {
    const child = spawn(PROGRAM, [], { cwd: this.dir, env: this.#env, stdio: ['ignore', 'pipe', 'pipe'] });
    this.#child = child;
    await new Promise((resolve, reject) => {
      let log = '';
      const read = (chunk) => {
        log = log.slice(-4000) + chunk;
        if (log.includes('Server startup complete')) resolve();
      };
      child.stdout.on('data', read);
      child.stderr.on('data', read);
      child.on('close', () => reject(new Error(`RabbitMQ did not start:\n${log}`)));
    });
  }

  /** Ends the node, and keeps its files. */
  async kill(signal = 'SIGKILL') {
    if (this.#child.exitCode !== null || this.#child.signalCode !== null) return;
    const exited = once(this.#child, 'exit');
    this.#child.kill(signal);
    await exited;
  }

  /** Ends the node, and removes its files. */
  async stop() {
    await this.kill();
    this.discard();
  }

  discard() {
    running.delete(this);
    this.#child?.kill('SIGKILL');
    this.#epmd?.kill('SIGKILL');
    rmSync(this.dir, { recursive: true, force: true, maxRetries: 3 });
  }
}

/** Starts a node. `configure` is given it, and gives more lines for its rabbitmq.conf. */
export async function startRabbit(configure = (_node) => []) {
  if (rabbitIsMissing) throw new Error(rabbitIsMissing);
  const node = new RabbitNode();
  try {
    await node.prepare(configure);
    await node.start();
    return node;
  } catch (error) {
    node.discard();
    throw error;
  }
}
