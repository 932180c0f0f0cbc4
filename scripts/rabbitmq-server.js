// Starts a private RabbitMQ node for tests, examples and benchmarks.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { PrivateServer } from './private-server.js';
import { freePort } from './redis-server.js';

// Debian's program on PATH is a wrapper that runs the system's node, as another user.
const PROGRAM = process.env.SHEAF_RABBITMQ_SERVER ?? '/usr/lib/rabbitmq/bin/rabbitmq-server';

/** Why no node can be started, if none can. */
export const rabbitIsMissing = existsSync(PROGRAM)
  ? undefined
  : "this needs RabbitMQ: Debian's rabbitmq-server, or the path of that program in SHEAF_RABBITMQ_SERVER";

/** A node with its own port mapper, on free loopback ports, with its files in a temporary folder. */
class RabbitNode extends PrivateServer {
  port = 0;
  /** Another free port, for TLS. */
  sparePort = 0;
  #env = {};
  #epmd;

  constructor() {
    super('RabbitMQ');
  }

  get url() {
    return `amqp://127.0.0.1:${this.port}`;
  }

  async prepare(configure) {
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
    await this.launch(PROGRAM, [], /Server startup complete/, { cwd: this.dir, env: this.#env });
  }

  discard() {
    this.#epmd?.kill('SIGKILL');
    super.discard();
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
