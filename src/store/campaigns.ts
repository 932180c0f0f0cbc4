// The typed calls on a task's campaigns. lua/campaigns.lua has their records, and lua/outcomes.lua their outcomes.
import { createHash, randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { decodeValue, encodeValue } from '../batch/codec.js';
import { formatLine, OWN_ID, readCampaignName } from '../batch/envelope.js';
import { aboutTask, CampaignError, recordError } from '../batch/errors.js';
import type { Broker } from './broker.js';
import { inPairs } from './contract.js';
import { BLOCK_MARK, REPORTS_POLL_MS } from './format.js';
import { parseOutcome, type Result } from './results.js';
import { callBack, campaignChores, campaignOutcomes, outboxPage, steerCampaign } from './scripts.js';
import type { TaskStore } from './task-store.js';

/** A campaign is open until it is sealed, and has ended in any of the other states. */
export type CampaignState = 'open' | 'sealed' | 'finished' | 'cancelled' | 'abandoned';

/** How far a campaign has got. `total` is the sum of the four counts. */
export interface CampaignProgress {
  state: CampaignState;
  total: number;
  /** Waiting, delayed, running or to be retried. */
  pending: number;
  succeeded: number;
  failed: number;
  revoked: number;
  paused: boolean;
}

/** How a campaign ended. */
export interface CampaignEnding extends CampaignProgress {
  task: string;
  name: string;
  /**
   * It is 1 at first, and goes up when a campaign that has ended opens again: for a replay, or for a running request
   * that Redis had lost.
   */
  round: number;
}

/** How one request of a campaign ended. */
export interface CampaignResult<Value = unknown> extends Pick<Result<Value>, 'state' | 'value' | 'error'> {
  /** Its full id, which starts with the campaign's name. */
  id: string;
}

/** A campaign as a caller names it, with the options that it gave. */
export interface CampaignSpec {
  /** As it starts an id. */
  readonly name: string;
  readonly rank?: number;
  readonly abandonMs?: number;
  /** The JSON of an `OnEnd`. */
  readonly onEnd?: string;
  /** The task's priority, if the caller knows it. */
  readonly defaultRank?: number;
  /** How long it is kept if it ends before any worker has said. */
  readonly resultMs: number;
}

/** A campaign's callback. */
export interface OnEnd {
  task: string;
  /** Encoded by `encodeValue`. */
  args: string;
}

/** A campaign as `describe` in lua/campaigns.lua gives it. */
export interface StoredCampaign extends CampaignProgress {
  name: string;
  number: string;
  round: number;
  rank: number;
  createdAtMs: number;
  endedAtMs?: number;
  isCancelled?: boolean;
  /** Redis lost it, and it has only the requests that were running then. */
  isRemnant?: boolean;
  /** How many requests succeeded or failed in the last so many milliseconds. It is absent while the task is held up. */
  lately?: { count: number; ms: number };
  /** When time alone may change it. */
  choreInMs?: number;
}

/** What can be done to a campaign. */
export type CampaignAction = 'seal' | 'pause' | 'resume' | 'cancel';

/**
 * Why a call on a campaign is refused: it is unknown or lost, an option differs, it is closed and ends in that state,
 * or a request outside it has one of the ids.
 */
export type Refusal =
  'unknown' | 'lost' | 'priority' | 'abandonAfter' | 'onEnd' | 'finished' | 'cancelled' | 'abandoned' | 'idTaken';

/** The start of every message about one campaign. */
export function aboutCampaign(task: string, storedName: string): string {
  return `${aboutTask(task)}: campaign ${JSON.stringify(readCampaignName(storedName))}`;
}

/** @param id That of the first request which was refused, if any was. */
export function refusalError(task: string, storedName: string, refusal: Refusal, id?: string): CampaignError {
  const takesNothing = 'so it takes no new requests. Use another name for those.';
  const reasons: Partial<Record<Refusal, string>> = {
    unknown: 'does not exist. It has had no add() or seal() yet, or it ended longer ago than resultExpires.',
    lost:
      'was lost when Redis went back in time, and has only the requests that were running then. ' +
      'Add its values again before you seal it, or cancel it.',
    finished: `is sealed, ${takesNothing}`,
    cancelled: `was cancelled, ${takesNothing}`,
    abandoned: `was abandoned after nobody added to it for abandonAfter, ${takesNothing}`,
    idTaken: `cannot take ${JSON.stringify(id)}, since a request outside it has that id. Add it once that has ended.`,
  };
  const reason =
    reasons[refusal] ?? `exists with another ${refusal}. Give the one that it was created with, or leave it out.`;
  return new CampaignError(`${aboutCampaign(task, storedName)} ${reason}`);
}

/** The part of a stored campaign that `progress()` gives. */
export function toProgress(campaign: StoredCampaign): CampaignProgress {
  const { state, total, pending, succeeded, failed, revoked, paused } = campaign;
  return { state, total, pending, succeeded, failed, revoked, paused };
}

/** The part of a stored campaign that `wait()` and its callback get. */
export function toEnding(task: string, campaign: StoredCampaign): CampaignEnding {
  return { task, name: readCampaignName(campaign.name), round: campaign.round, ...toProgress(campaign) };
}

/**
 * The request that tells of an ending. Its id is the same if the campaign's Redis goes back in time and the round ends
 * again, so a task on another node of a Cluster takes it only once.
 */
export function callbackOf(task: string, campaign: StoredCampaign, onEnd: OnEnd): { id: string; line: string } {
  const id = `end-${createHash('sha1').update(task).digest('hex').slice(0, 8)}-${campaign.number}-${campaign.round}`;
  const args = [toEnding(task, campaign), ...(decodeValue(onEnd.args) as unknown[])];
  return { id, line: formatLine(id, OWN_ID, encodeValue(args, `${aboutCampaign(task, campaign.name)}: onEnd.args`)) };
}

/** Acts on a campaign, and resolves once all its lanes follow. Gives true if callbacks are waiting in the outbox. */
export async function steer(
  store: TaskStore,
  action: CampaignAction | 'sweep',
  campaign: Pick<CampaignSpec, 'name'>,
): Promise<boolean> {
  let reply = await store.run(steerCampaign, { action, campaign }, { replicated: true });
  if (reply.refusal && action !== 'sweep') throw refusalError(store.name, campaign.name, reply.refusal);
  while (reply.isSweeping) {
    if (reply.mustWait) await sleep(REPORTS_POLL_MS);
    reply = await store.run(steerCampaign, { action: 'sweep', campaign: { name: campaign.name } });
  }
  return reply.hasCallback;
}

/** Empties a task's outbox of callbacks, unless someone else is doing so. */
async function deliverCallbacks(broker: Broker, store: TaskStore): Promise<void> {
  const worker = randomUUID();
  for (let delivered: string | undefined; ; ) {
    const { stamp, messages = [] } = await store.run(outboxPage, { ofCallbacks: true, worker, delivered });
    if (!stamp) return;
    const byTask = new Map<string, { serial: number; line: string }[]>();
    for (const message of messages) {
      const [serial, campaign, onEndJson] = message.split('\t') as [string, string, string];
      const onEnd: OnEnd = JSON.parse(onEndJson);
      const callback = { serial: Number(serial), line: callbackOf(store.name, JSON.parse(campaign), onEnd).line };
      if (!byTask.get(onEnd.task)?.push(callback)) byTask.set(onEnd.task, [callback]);
    }
    for (const [task, callbacks] of byTask) {
      await broker.store(task).run(callBack, { source: store.name, callbacks }, { replicated: true });
      await broker.listTask(task);
    }
    delivered = stamp;
  }
}

/** For a caller that has ended a campaign, since the task may have no worker just now. It never rejects. */
export async function callBackNow(broker: Broker, store: TaskStore): Promise<void> {
  await deliverCallbacks(broker, store).catch((error) => {
    const message = `a campaign's callback waits for a worker of its task to send it: ${recordError(error).message}`;
    broker.settings.logger.warn(message, { task: store.name });
  });
}

/** Does what is due for a task's campaigns, and delivers their callbacks. */
export async function tendCampaigns(broker: Broker, store: TaskStore): Promise<void> {
  for (let hasMore = true; hasMore; ) {
    const reply = await store.run(campaignChores, {});
    if (reply.hasCallback) await deliverCallbacks(broker, store);
    if (reply.sweeping) await steer(store, 'sweep', { name: reply.sweeping });
    hasMore = reply.hasMore;
  }
}

/** Reads the outcomes of a campaign's requests, a page at a time. */
export async function* readOutcomes(store: TaskStore, name: string): AsyncGenerator<CampaignResult> {
  let [cursor, firstScan]: [string, string?] = ['0'];
  do {
    const page = await store.run(campaignOutcomes, { name, cursor });
    if (!page.scan) throw refusalError(store.name, name, 'unknown');
    firstScan ??= page.scan;
    if (page.scan !== firstScan) {
      throw new CampaignError(
        `${aboutCampaign(store.name, name)} expired, or Redis restarted, while its results were read. Read them again.`,
      );
    }
    const errors = new Map(inPairs(page.errors ?? []));
    for (const [field, outcome] of inPairs(page.fields ?? [])) {
      if (field[0] === BLOCK_MARK) yield* outcomesIn(`${name}/${field.slice(1)}`, outcome, errors);
      else yield { id: `${name}/${field}`, ...parseOutcome(outcome[0], outcome.slice(1), errors) };
    }
    cursor = page.cursor as string;
  } while (cursor !== '0');
}

function* outcomesIn(block: string, lines: string, errors: Map<string, string>): Generator<CampaignResult> {
  for (const [, from = '', length = '', code, body = ''] of lines.matchAll(/(..)(..)(.)([^\n]*)\n/g)) {
    const first = Number.parseInt(from, 16);
    for (let slot = first; slot < first + Number.parseInt(length, 16); slot++) {
      yield { id: `${block}.${slot.toString(16).padStart(2, '0')}`, ...parseOutcome(code, body, errors) };
    }
  }
}
