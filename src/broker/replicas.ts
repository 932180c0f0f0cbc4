import type { Redis } from 'ioredis';
import { ReplicationError } from './faults.js';

// WAIT holds up the whole connection, so it must time out well before the connection would be taken for dead.
const REPLICA_WAIT_MS = 1_000;

// From Redis 7.2, WAIT passes at once on a socket that has written nothing, as when a resend finds its work done.
// This write leaves nothing behind, and reaches a replica only after all earlier ones.
const MARK = "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], '') redis.call('DEL', KEYS[1])";

/** The WAIT that each connection is about to send. */
const upcoming = new WeakMap<Redis, Promise<void>>();

/**
 * Resolves once `count` replicas have all that `server` has done so far. WAIT covers only the writes of its own socket,
 * so call this in the turn in which a reply arrives, before that socket can be replaced. Calls in one turn share a WAIT.
 * @param spareKey An unused key that belongs on this server.
 */
export function waitForReplicas(server: Redis, spareKey: string, count: number): Promise<void> {
  const waiting =
    upcoming.get(server) ??
    new Promise(process.nextTick).then(() => {
      upcoming.delete(server);
      return wait(server, spareKey, count);
    });
  upcoming.set(server, waiting);
  return waiting;
}

async function wait(server: Redis, spareKey: string, count: number): Promise<void> {
  const replies = Promise.all([server.eval(MARK, 1, spareKey), server.wait(count, REPLICA_WAIT_MS)]);
  const [, copies] = await replies.catch((error: Error) => {
    throw new ReplicationError(`WAIT failed: ${error.message}`);
  });
  if (copies < count) throw new ReplicationError(`only ${copies} of ${count} replicas have the write`);
}
