import { randomUUID } from 'node:crypto';
import type { BatchesOptions } from 'sheaf';
import { DAY_SECONDS, type Payload } from './load.js';
import { fail, type Outcome, type Stage, succeed } from './stage.js';

// What the cost table measures: each operation in each situation that it suits. `costs.ts` does the measuring.

/** What a situation has that only some operations need. */
type Trait =
  /** Its crowd is waiting or delayed. */
  | 'queued'
  /** Its crowd is dead letters. */
  | 'dead'
  /** None of its crowd is waiting, so the buffer can be empty. */
  | 'empty buffer'
  /** A flush makes one batch of its whole crowd. */
  | 'one batch'
  /** Small batches can run while its crowd stays the same size. */
  | 'small batches';

/** A task that holds a crowd of requests. The table compares a small crowd with one of ten times the size. */
export interface Situation {
  name: string;
  options(size: number): BatchesOptions<[Payload]>;
  traits: Trait[];
  /** The worker's slots. Default: 1. */
  concurrency?: number;
  /** Multiplies the crowd's size for flat operations. */
  scale?: number;
  /** The crowd is delayed by this many seconds. */
  countdown?: number;
  /** The crowd makes this many batches, which run throughout. */
  runningBatches?: number;
}

/** A situation that has been set up. */
export interface Scene {
  stage: Stage;
  situation: Situation;
  size: number;
  /** Sends the crowd, and gives its ids. */
  sendCrowd(): Promise<string[]>;
  /** Gives another id from the middle of the crowd, where a search from either end is slowest. */
  pick(): string;
  /** Waits until Redis has run another script. */
  nextScript(): Promise<void>;
}

/** The part of an operation that is timed. */
type Timed = () => Promise<unknown>;

/** Something that a user does. */
export interface Operation {
  name: string;
  /** A flat operation touches a fixed number of requests. A linear one touches the whole crowd. */
  expected: 'flat' | 'linear';
  needs?: Trait;
  /** It sends the crowd itself. */
  startsEmpty?: boolean;
  /** Does what must come first, which is not timed. */
  prepare(scene: Scene): Timed | Promise<Timed>;
}

const BATCH = 100;
/** The number of the requests that operations send. It is under the deep key, or else under a key of its own. */
const PROBE = -1;

const counted = { flushEvery: BATCH };
const endless = { flushEvery: Infinity };
const fewBytes = { ...endless, flushBytes: 16_384 };
const oneKey = { groupBy: (): string => 'deep' };
const ordinary: Trait[] = ['queued', 'small batches'];
const delayed: Pick<Situation, 'traits' | 'countdown'> = {
  traits: [...ordinary, 'empty buffer'],
  countdown: DAY_SECONDS,
};

export const SITUATIONS: Situation[] = [
  { name: 'waiting, flushEvery 100', options: () => counted, traits: ordinary },
  { name: 'waiting, flushEvery Infinity', options: () => endless, traits: ['queued', 'one batch'] },
  { name: 'waiting, flushBytes 16 KiB', options: () => fewBytes, traits: ordinary },
  {
    name: 'each under its own key',
    options: () => ({ ...counted, groupBy: ({ args }) => String(args[0].n) }),
    traits: ordinary,
  },
  {
    // The key's lock lets one batch run, which leaves a slot free to file the rest.
    name: 'under one key, flushEvery 100',
    options: () => ({ ...counted, ...oneKey, exclusive: true }),
    traits: ordinary,
    concurrency: 2,
  },
  {
    name: 'under one key, flushEvery Infinity',
    options: () => ({ ...endless, ...oneKey }),
    traits: ['queued', 'one batch'],
  },
  { name: 'delayed a day, flushEvery 100', options: () => counted, ...delayed },
  {
    // At the default `--count`, the large crowd outweighs the default `flushBytes` and the small one does not.
    name: 'delayed a day, flushEvery Infinity',
    options: () => endless,
    ...delayed,
    scale: 2.5,
  },
  { name: 'delayed a day, flushBytes 16 KiB', options: () => fewBytes, ...delayed },
  {
    name: 'running in 8 batches',
    options: (size) => ({ flushEvery: size / 8 }),
    traits: ['empty buffer', 'small batches'],
    concurrency: 9,
    runningBatches: 8,
  },
  { name: 'dead letters', options: () => counted, traits: ['dead', 'empty buffer', 'small batches'] },
];

const OUTCOMES: Record<string, Outcome> = {
  settle: succeed,
  retry: (request) => request.retry({ countdown: DAY_SECONDS }),
  fail,
  release: (request) => request.release(),
};

type Scope = Pick<Operation, 'needs' | 'startsEmpty'>;

/** An operation that is timed whole. */
function call(name: string, act: (scene: Scene) => Promise<unknown>, scope: Scope = {}): Omit<Operation, 'expected'> {
  return { name, ...scope, prepare: (scene) => () => act(scene) };
}

function sendOne({ stage }: Scene, options?: { id?: string; countdown?: number }) {
  return stage.task.applyAsync([stage.payload(PROBE)], options);
}

function revokeNew(name: string, optionsOf: () => Parameters<typeof sendOne>[1]): Omit<Operation, 'expected'> {
  return {
    name,
    async prepare(scene) {
      const request = await sendOne(scene, optionsOf());
      return () => request.revoke();
    },
  };
}

/** Makes one more small batch due. */
async function sendBatch({ stage }: Scene): Promise<void> {
  await stage.send(BATCH, undefined, () => PROBE);
  if (stage.options.flushEvery !== BATCH) await stage.task.flush();
}

/** Gives a running batch that is small, and starts one if there is none. */
async function smallBatch(scene: Scene) {
  const place = (scene.situation.runningBatches ?? 0) + 1;
  if (scene.stage.held.length < place) await sendBatch(scene);
  return scene.stage.untilHeld(place);
}

// These share one scene, in this order. Those that want an idle worker come before those that leave it busy.
const FLAT: Omit<Operation, 'expected'>[] = [
  {
    // The first request starts the flush timer, which the others need not do.
    name: 'delay() into an empty buffer',
    needs: 'empty buffer',
    async prepare(scene) {
      const { stage, situation } = scene;
      // This flush takes the request of the last try too.
      await sendOne(scene);
      await stage.task.flush();
      await stage.endBatch(await stage.untilHeld((situation.runningBatches ?? 0) + 1), succeed);
      return () => sendOne(scene);
    },
  },
  call('delay()', (scene) => sendOne(scene)),
  call('send with an own id', (scene) => sendOne(scene, { id: randomUUID() })),
  call('send with a countdown', (scene) => sendOne(scene, { countdown: DAY_SECONDS / 2 })),
  call('stats()', ({ stage }) => stage.task.stats()),
  call('status()', ({ stage }) => stage.task.status()),
  call('heartbeat', ({ nextScript }) => nextScript()),
  call('pause() and resume()', ({ stage }) => stage.task.pause().then(() => stage.task.resume())),
  call('peek() at one of them', ({ stage, pick }) => stage.task.result(pick()).peek()),
  call('peek() at an unknown id', ({ stage }) => stage.task.result(randomUUID()).peek()),
  call('revoke() one of them', ({ stage, pick }) => stage.task.result(pick()).revoke()),
  call('revoke() an unknown id', ({ stage }) => stage.task.result(randomUUID()).revoke()),
  revokeNew('revoke() a new waiting id', () => ({})),
  revokeNew('revoke() a new own id', () => ({ id: randomUUID() })),
  revokeNew('revoke() a new delayed id', () => ({ countdown: DAY_SECONDS / 2 })),
  call('deadLetters.list()', ({ stage }) => stage.task.deadLetters.list({ limit: 20 }), { needs: 'dead' }),
  call('deadLetters.get()', ({ stage, pick }) => stage.task.deadLetters.get(pick()), { needs: 'dead' }),
  call('deadLetters.groups()', ({ stage }) => stage.task.deadLetters.groups(), { needs: 'dead' }),
  call('replay one of them', ({ stage, pick }) => stage.task.deadLetters.retry([pick()]), { needs: 'dead' }),
  call('remove one of them', ({ stage, pick }) => stage.task.deadLetters.remove([pick()]), { needs: 'dead' }),
  ...Object.entries(OUTCOMES).map(([verb, outcome]) => ({
    name: `${verb} a small batch and take the next`,
    needs: 'small batches' as const,
    async prepare(scene: Scene) {
      const batch = await smallBatch(scene);
      const { stage } = scene;
      const heldCount = stage.held.length;
      await sendBatch(scene);
      return () => stage.endBatch(batch, outcome).then(() => stage.untilHeld(heldCount));
    },
  })),
  {
    name: 'revoke() a running id',
    needs: 'small batches',
    async prepare(scene) {
      const { requests } = await smallBatch(scene);
      const { id = '' } = requests[Math.floor(Math.random() * requests.length)] ?? {};
      return () => scene.stage.task.result(id).revoke();
    },
  },
  {
    name: 'flush()',
    async prepare(scene) {
      // Otherwise the worker would take what is flushed, and that would be timed too.
      await scene.stage.task.pause();
      await sendOne(scene);
      return () => scene.stage.task.flush();
    },
  },
];

// Each try of these has a scene of its own.
const LINEAR: Omit<Operation, 'expected'>[] = [
  call('send them all', ({ sendCrowd }) => sendCrowd(), { needs: 'queued', startsEmpty: true }),
  ...Object.entries(OUTCOMES).map(([verb, outcome]) =>
    call(
      `take and ${verb} them as one batch`,
      async ({ stage, size }) => {
        await stage.task.flush();
        const batch = await stage.untilHeld(1);
        if (batch.requests.length !== size) {
          throw new Error(`one batch held only ${batch.requests.length} of them. Lower --count or --payload-bytes.`);
        }
        // Otherwise the worker would take a released batch again.
        await stage.task.pause();
        await stage.endBatch(batch, outcome);
      },
      { needs: 'one batch' },
    ),
  ),
  call('purge()', ({ stage }) => stage.task.purge(), { needs: 'queued' }),
  call('replay them all', ({ stage }) => stage.task.deadLetters.retry('all'), { needs: 'dead' }),
  call('remove them all', ({ stage }) => stage.task.deadLetters.remove('all'), { needs: 'dead' }),
];

export const OPERATIONS: Operation[] = [
  ...FLAT.map((operation) => ({ ...operation, expected: 'flat' as const })),
  ...LINEAR.map((operation) => ({ ...operation, expected: 'linear' as const })),
];
