import { parseAddress } from '../../dist/broker/address.js';
import { Connection } from '../../dist/broker/connection.js';
import { TaskStore } from '../../dist/store/task-store.js';
import { testPrefix } from './harness.js';

/** Runs one of Sheaf's scripts on the task named "task", with arguments that no public call would give it. */
export async function runScript(redis, script, args) {
  const connection = new Connection(parseAddress(redis.url), { timeoutMs: 10_000 });
  const store = new TaskStore(connection, { prefix: testPrefix(), resultExpiresMs: 60_000, replicas: 0 }, 'task');
  return store.run(script, args).finally(() => connection.close());
}
