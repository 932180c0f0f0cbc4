import calculateSlot from 'cluster-key-slot';
import { Cluster, type Redis } from 'ioredis';
import { ConnectError } from '../batch/errors.js';
import type { Logger } from '../batch/logger.js';
import { type Client, tlsFailureOfMaster } from './client.js';
import { explainRefusal, isFromRedis, isPassing } from './faults.js';

/** Something that a server must allow, and a way to try it that stores nothing. */
export interface Need {
  /** Ends the sentence "Sheaf needs …". */
  readonly what: string;
  /** A more basic need. If the server refuses both, the error names only the basic one. */
  readonly restsOn?: Need;
  /** @param hashTag Puts a key on this server. */
  readonly attempt: (server: Redis, hashTag: string) => Promise<unknown>;
}

// With these flags a script also runs on a Redis that is full, cannot save, or lacks its replicas.
const script = (body: string): string => `#!lua flags=no-writes,allow-oom\n${body}`;

const SCRIPTS: Need = { what: 'Lua scripts (EVAL)', attempt: (server) => server.eval(script('return 1'), 0) };

const TIME_IN_SCRIPTS: Need = {
  what: 'the TIME command inside scripts',
  restsOn: SCRIPTS,
  attempt: (server) => server.eval(script("return redis.call('TIME')"), 0),
};

const WAIT: Need = {
  what: 'the WAIT command for the replicas option',
  // Waiting for no replica returns at once.
  attempt: (server) => server.wait(0, 1),
};

/** What Sheaf's scripts for Celery need of Celery's servers. */
export const CELERY_NEEDS = { broker: [SCRIPTS, TIME_IN_SCRIPTS], backend: [SCRIPTS] } as const;

/** What the server that holds an app's tasks must allow. */
export function sheafNeeds({ prefix, replicas }: { prefix: string; replicas: number }): Need[] {
  const name = (hashTag: string): string => `${prefix}:{${hashTag}}:probe`;
  const onKey = (what: string, body: string, restsOn: Need): Need => ({
    what,
    restsOn,
    attempt: (server, hashTag) => server.eval(script(body), 1, name(hashTag)),
  });
  const keys = onKey(`the keys ${prefix}:*`, "return redis.call('EXISTS', KEYS[1])", SCRIPTS);
  return [
    SCRIPTS,
    // A server that allows the command answers NOSCRIPT.
    { what: 'the EVALSHA command', attempt: (server) => server.evalsha('0'.repeat(40), 0) },
    TIME_IN_SCRIPTS,
    keys,
    onKey('streams', "return redis.call('XLEN', KEYS[1])", keys),
    onKey('scripts to use keys that they did not declare', "return redis.call('EXISTS', KEYS[1] .. '-other')", keys),
    { what: `PUBLISH on the channels ${prefix}:*`, attempt: (server, hashTag) => server.publish(name(hashTag), '') },
    ...(replicas > 0 ? [WAIT] : []),
  ];
}

/**
 * Refuses a server that is too old, that may delete a backlog to free memory, or that does not allow all of `needs`.
 * Every command goes to every master at once, so it takes one round trip.
 */
export async function checkServers(
  client: Client,
  label: string,
  allowEviction: boolean,
  logger: Logger,
  needs: readonly Need[] = [],
): Promise<void> {
  const check = async (server: Redis): Promise<boolean> => {
    const [info, lack] = await Promise.all([
      readInfo(server),
      tryNeeds(server, hashTagOn(client, server), needs, label),
    ]);
    if (info !== undefined) checkInfo(info, client, label, allowEviction);
    if (lack) throw lack;
    return info !== undefined;
  };
  const checks = (client instanceof Cluster ? client.nodes('master') : [client]).map(check);
  await Promise.allSettled(checks);
  const tlsFailure = tlsFailureOfMaster(client);
  if (tlsFailure) throw tlsFailure;
  if ((await Promise.all(checks)).includes(false)) {
    logger.warn(`this Redis user may not run INFO, so the version and eviction policy at ${label} are unchecked.`);
  }
}

function checkInfo(info: string, client: Client, label: string, allowEviction: boolean): void {
  const field = (name: string): string => new RegExp(`^${name}:(\\S*)`, 'm').exec(info)?.[1] ?? '';
  const version = field('redis_version');
  if (Number.parseInt(version, 10) < 7) {
    throw new ConnectError(`Redis at ${label} is version ${version}. Sheaf needs Redis 7.0 or later, or Valkey.`);
  }
  if (field('cluster_enabled') === '1' && !(client instanceof Cluster)) {
    throw new ConnectError(`Redis at ${label} is a Cluster node. Give the broker as { cluster: [...] }.`);
  }
  const policy = field('maxmemory_policy');
  if (policy.startsWith('allkeys') && !allowEviction) {
    throw new ConnectError(
      `Redis at ${label} has maxmemory-policy ${policy}, which can delete a whole backlog. ` +
        'Set it to noeviction, or accept the risk with allowEviction: true.',
    );
  }
}

// Sheaf reads INFO because managed services block CONFIG. An ACL may block INFO too.
async function readInfo(server: Redis): Promise<string | undefined> {
  try {
    return await server.info();
  } catch (error) {
    if ((error as Error).message.startsWith('NOPERM')) return undefined;
    throw error;
  }
}

/** Gives an error that names every need that the server refuses, if there is one. */
async function tryNeeds(
  server: Redis,
  hashTag: string,
  needs: readonly Need[],
  label: string,
): Promise<ConnectError | undefined> {
  const refusals = await Promise.all(needs.map((need) => refusalOf(need.attempt(server, hashTag))));
  const lacks = needs.flatMap((need, index) => {
    const refusal = refusals[index];
    if (!refusal || (need.restsOn && refusals[needs.indexOf(need.restsOn)])) return [];
    const words = explainRefusal(refusal, label).message.replace(/ script: \w+, on @user_script.*|\.$/s, '');
    return [`${words}. Sheaf needs ${need.what}.`];
  });
  return lacks.length > 0 ? new ConnectError(lacks.join('\n')) : undefined;
}

/** The server's lasting refusal of a command, if any. A failover or a moving slot is not one. A lost connection rejects. */
async function refusalOf(reply: Promise<unknown>): Promise<Error | undefined> {
  try {
    await reply;
    return undefined;
  } catch (error) {
    if (!isFromRedis(error)) throw error;
    return isPassing(error) || error.message.includes('WAIT cannot be used with replica') ? undefined : error;
  }
}

/** A hash tag whose slot the server holds. */
function hashTagOn(client: Client, server: Redis): string {
  if (!(client instanceof Cluster)) return 'probe';
  const node = `${server.options.host}:${server.options.port}`;
  // The numbers below 110,000 reach every slot. A node that has no slot answers MOVED to the last.
  let tag = 0;
  while (tag < 110_000 && client.slots[calculateSlot(String(tag))]?.[0] !== node) tag++;
  return String(tag);
}
