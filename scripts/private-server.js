// What a private Redis and a private RabbitMQ have in common: a process and a temporary folder, which end with Node.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

const running = new Set();
process.on('exit', () => {
  for (const server of running) server.discard();
});

/** A server's process, with its files in a temporary folder. */
export class PrivateServer {
  dir;
  child;
  #name;

  /** @param {string} name What errors call the server, such as "Redis". */
  constructor(name) {
    this.#name = name;
    this.dir = mkdtempSync(join(tmpdir(), `sheaf-${name.toLowerCase()}-`));
    running.add(this);
  }

  /** Starts the process, and waits until its output matches `ready`. If it ends first, the error has that output. */
  async launch(program, args, ready, options = {}) {
    const child = spawn(program, args, { ...options, stdio: ['ignore', 'pipe', 'pipe'] });
    this.child = child;
    await new Promise((resolve, reject) => {
      let log = '';
      const read = (chunk) => {
        log = log.slice(-4000) + chunk;
        if (ready.test(log)) resolve();
      };
      child.stdout.on('data', read);
      child.stderr.on('data', read);
      child.on('close', () => reject(new Error(`${this.#name} did not start:\n${log}`)));
    });
  }

  /** Ends the process, and keeps its files. */
  async kill(signal = 'SIGKILL') {
    if (this.child.exitCode !== null || this.child.signalCode !== null) return;
    const exited = once(this.child, 'exit');
    this.child.kill(signal);
    await exited;
  }

  /** Ends the process, and removes its files. */
  async stop() {
    await this.kill();
    this.discard();
  }

  /** Does the same as `stop()`, but does not wait for the process to end. */
  discard() {
    running.delete(this);
    this.child?.kill('SIGKILL');
    rmSync(this.dir, { recursive: true, force: true, maxRetries: 3 });
  }
}
