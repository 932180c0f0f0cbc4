import type { Envelope } from '../batch/envelope.js';
import { recordError } from '../batch/errors.js';
import { keepsResult, type Outcome } from '../batch/outcome.js';
import { FOREVER } from '../broker/deadlines.js';
import {
  type BlockLeft,
  Blocks,
  formatRanges,
  isInBlock,
  type SentSuccesses,
  Successes,
  unlessEmpty,
} from './bulk-outcomes.js';
import { MAIN_BUFFER } from './format.js';
import type { StateCode } from './results.js';
import type { Copies } from './rollback.js';
import { settle } from './scripts.js';
import { parkedMember, type Take } from './take.js';
import type { TaskStore } from './task-store.js';

/** The outcomes of some requests of one take, which are stored in one step. */
export interface Settlement {
  readonly take: Take;
  /** Goes up by `NUMBER_GAP` within the take, so that a copy is known. */
  readonly number: number;
  /** It comes from a worker that is ending a lost take, not from the take's owner. */
  readonly isRecovery: boolean;
  readonly envelopes: Envelope[];
  /** One for each envelope. */
  readonly outcomes: Outcome[];
  /** The ids to mark as STARTED. */
  readonly started: string[];
  /** Its task has `trackStarted`. */
  readonly isTracked: boolean;
  /** Added to the task's history. */
  readonly counts: Record<string, number>;
  /** The index of the request that is running alone. */
  alone: number | undefined;
  /** Nothing of the take is left, so its record and its lock can go. */
  closes: boolean;
}

/** An error as it is stored, with the name of its kind. */
export interface StoredError {
  readonly json: string;
  readonly group: string;
  /** A long error's name and the start of its message, for the outbox. */
  readonly brief?: string;
}

/** A settlement as lua/settle.lua reads it. Nearly all outcomes go in bulk, and need no step of their own. */
export interface SentSettlement extends Pick<Settlement, 'number' | 'counts' | 'alone' | 'closes'> {
  take: string;
  serial: number;
  started?: string[];
  isRecovery?: true;
  isPartition?: true;
  /** Every outcome is in `steps`. */
  isInSteps?: true;
  /** How many outcomes it has, and the ranges of their indexes. */
  count: number;
  ranges: string;
  successes?: SentSuccesses;
  /** The `count` requests that go back to a lane are among the script's `members`. */
  returning?: {
    count: number;
    lanes: LaneColumns;
    blocksLeft: BlockLeft[];
  };
  steps?: Step[];
}

/** A copy of some settlements that got no reply. */
export interface EarlierCopy {
  /** It was sent at most this long ago. */
  agoMs: number;
  /** It was sent after the last of their takes, which was made at this time. */
  takenAtMs: number;
}

/** One request, as lua/parked.lua has them, with its ending as lua/finish.lua has it. With no code, it goes back. */
interface Step {
  index: number;
  line: string;
  lane: string;
  serial: number;
  readyAt: number;
  age: number;
  offset: number;
  wait?: number;
  code?: StateCode;
  value?: string;
  /** Its position among the script's `errors`, from 1. */
  error?: number;
  keepsResult?: boolean;
  mayHaveRun?: boolean;
  lostIn?: string;
  /** It goes to the buffer of its key, not back to where it was. */
  isMoved?: boolean;
}

/** The requests of a settlement that go back to one lane. */
interface ReturningLane {
  buffer: string;
  tag: string;
  members: string[];
  ageFromMs: number;
}

/** Some of those lanes, as lua/lanes.lua reads them. */
interface LaneColumns {
  buffers: string[];
  tags: string[];
  counts: number[];
  ages: number[];
}

/** The gap between the numbers of a take's settlements, which leaves room for their parts. */
export const NUMBER_GAP = 100;

const STEPS_PER_CALL = 500;
const BRIEF_LENGTH = 300;
const MAX_GROUP_LENGTH = 120;

/** What Redis said to some settlements. */
export interface Settled {
  /** Those whose take had been lost. They are stored as far as they still can be. */
  lost: Settlement[];
  /** They ended a campaign that has a callback. */
  hasCallback: boolean;
  progress: { era: number; serial: number };
}

/**
 * Stores settlements, in order. It is safe to call again with the same ones and the same `copies`.
 * @param earlier A call that is still in flight. Nothing is sent in steps until it has ended.
 */
export async function storeSettlements(
  store: TaskStore,
  settlements: readonly Settlement[],
  earlier: Promise<void> | undefined,
  copies: Copies,
): Promise<Settled> {
  const send = async (some: readonly Settlement[], isInSteps: boolean) => {
    const call = new SettleCall(store.settings.resultExpiresMs, copies, some, isInSteps);
    const reply = await store.run(settle, call, { deadline: FOREVER, replicated: true });
    copies.noteReply();
    return reply;
  };
  const firstRecovery = settlements.findIndex(({ isRecovery }) => isRecovery);
  const whole = firstRecovery < 0 ? settlements : settlements.slice(0, firstRecovery);
  let { refused, hasCallback, progress } = await send(whole, false);
  const lost: Settlement[] = [];
  for (const settlement of settlements.slice(refused ?? whole.length)) {
    await earlier;
    for (const part of inParts(settlement)) {
      const reply = await send([part], true);
      if (reply.isLost) lost.push(settlement);
      hasCallback ||= reply.hasCallback;
      progress = reply.progress;
    }
  }
  return { lost, hasCallback, progress };
}

/**
 * Cuts a settlement into parts that Redis applies quickly in steps. The last has its number, and all but the outcomes.
 */
function inParts(settlement: Settlement): Settlement[] {
  const { envelopes, outcomes, number } = settlement;
  const count = Math.max(1, Math.ceil(envelopes.length / STEPS_PER_CALL));
  return Array.from({ length: count }, (_, at) => {
    const [from, to] = [at * STEPS_PER_CALL, (at + 1) * STEPS_PER_CALL];
    const part = { ...settlement, envelopes: envelopes.slice(from, to), outcomes: outcomes.slice(from, to) };
    return at === count - 1
      ? part
      : { ...part, number: number - count + 1 + at, started: [], counts: {}, closes: false };
  });
}

/** The arguments of one call of the settle script. */
class SettleCall {
  readonly settlements: SentSettlement[];
  readonly errors: StoredError[] = [];
  readonly members: string[] = [];
  /** By what was thrown, so that an error which fails a whole batch is read and sent once. */
  readonly #errorPositions = new Map<unknown, number>();

  constructor(
    readonly resultMs: number,
    private readonly copies: Copies,
    private readonly unencoded: readonly Settlement[],
    isInSteps: boolean,
  ) {
    this.settlements = unencoded.map((settlement) => this.#encode(settlement, isInSteps));
  }

  /** It is read as each copy goes out. */
  get resent(): EarlierCopy | undefined {
    const agoMs = this.copies.noteSend();
    if (agoMs === undefined) return undefined;
    return { agoMs, takenAtMs: Math.max(0, ...this.unencoded.map(({ take }) => take.nowMs)) };
  }

  #encode(settlement: Settlement, isInSteps: boolean): SentSettlement {
    const { take, number, isRecovery, envelopes, outcomes, started, counts, alone, closes } = settlement;
    const successes = new Successes(settlement.isTracked);
    const lanes = new Map<string, ReturningLane>();
    let lane: ReturningLane | undefined;
    const blocksLeft = new Blocks();
    const steps: Step[] = [];
    envelopes.forEach((envelope, position) => {
      const outcome = outcomes[position] as Outcome;
      if (!isInSteps && outcome.kind === 'success' && typeof outcome.encoded !== 'object') {
        successes.add(envelope, outcome.encoded ?? '', keepsResult(take, envelope));
      } else if (!isInSteps && outcome.kind === 'release' && (take.isPartition || !envelope.collapses)) {
        const [buffer, { tag }] = [bufferAfter(envelope, outcome), envelope.origin];
        // Requests come one key after another, so most are for the lane of the one before.
        if (lane?.buffer !== buffer || lane.tag !== tag) {
          lane = lanes.get(buffer + tag) ?? { buffer, tag, members: [], ageFromMs: Infinity };
          if (lane.members.length === 0) lanes.set(buffer + tag, lane);
        }
        lane.members.push(parkedMember(buffer, envelope, lineAfter(envelope, outcome)));
        lane.ageFromMs = Math.min(lane.ageFromMs, envelope.origin.ageFromMs);
        if (isInBlock(envelope)) blocksLeft.add(envelope.id);
      } else {
        steps.push(this.#step(take, envelope, outcome));
      }
    });
    const membersBefore = this.members.length;
    for (const { members } of lanes.values()) for (const member of members) this.members.push(member);
    return {
      take: take.id,
      serial: take.serial,
      number,
      isRecovery: isRecovery || undefined,
      isPartition: take.isPartition || undefined,
      isInSteps: isInSteps || undefined,
      started: unlessEmpty(started),
      counts,
      alone,
      closes,
      count: envelopes.length,
      // The only settlement of a take needs no record of what it ended.
      ranges: closes && number === NUMBER_GAP ? '' : formatRanges(envelopes),
      successes: successes.encode(),
      returning: lane && {
        count: this.members.length - membersBefore,
        lanes: inColumns([...lanes.values()]),
        blocksLeft: blocksLeft.encode(),
      },
      steps: unlessEmpty(steps),
    };
  }

  #step(take: Take, envelope: Envelope, outcome: Outcome): Step {
    const { index, serial, origin } = envelope;
    const step: Step = {
      index,
      line: envelope.lineToFinish,
      lane: (origin.parkedIn ?? MAIN_BUFFER) + origin.tag,
      serial,
      readyAt: origin.readyAtMs,
      age: origin.ageFromMs,
      offset: origin.clockOffsetMs,
      keepsResult: keepsResult(take, envelope),
    };
    return Object.assign(step, this.#ending(take, envelope, outcome));
  }

  #ending(take: Take, envelope: Envelope, outcome: Outcome): Partial<Step> {
    switch (outcome.kind) {
      case 'success':
        if (typeof outcome.encoded === 'object') return { code: 'U', error: this.#position(outcome.encoded) };
        return { code: 'S', value: outcome.encoded };
      case 'revoked':
        return { code: 'X', error: this.#position(outcome.error, false) };
      case 'release':
        return {
          line: lineAfter(envelope, outcome),
          lane: bufferAfter(envelope, outcome) + envelope.origin.tag,
          isMoved: outcome.buffer !== undefined,
        };
      case 'retry': {
        const error = outcome.error === undefined ? undefined : this.#position(outcome.error);
        return { code: 'R', error, line: envelope.lineAfter({ retries: envelope.retries + 1 }), wait: outcome.delayMs };
      }
      case 'failure': {
        const { error, mayHaveRun, provisional } = outcome;
        const lostIn = provisional ? take.id : undefined;
        return { code: 'F', error: this.#position(error), line: envelope.line, mayHaveRun, lostIn };
      }
    }
  }

  #position(thrown: unknown, withStack = true): number {
    const known = this.#errorPositions.get(thrown);
    if (known) return known;
    const error = recordError(thrown);
    if (!withStack) error.stack = undefined;
    const json = JSON.stringify(error);
    const { name, message } = error;
    const brief =
      message.length > BRIEF_LENGTH
        ? JSON.stringify({ name, message: `${message.slice(0, BRIEF_LENGTH)}…` })
        : undefined;
    this.#errorPositions.set(thrown, this.errors.push({ json, brief, group: errorGroup(error) }));
    return this.errors.length;
  }
}

/** Lua reads a few long lists faster than many short ones. */
function inColumns(lanes: readonly ReturningLane[]): LaneColumns {
  return {
    buffers: lanes.map(({ buffer }) => buffer),
    tags: lanes.map(({ tag }) => tag),
    counts: lanes.map(({ members }) => members.length),
    ages: lanes.map(({ ageFromMs }) => ageFromMs),
  };
}

function bufferAfter({ origin }: Envelope, { buffer }: Outcome & { kind: 'release' }): string {
  return buffer ?? origin.parkedIn ?? MAIN_BUFFER;
}

function lineAfter(envelope: Envelope, { changes }: Outcome & { kind: 'release' }): string {
  return changes ? envelope.lineAfter(changes) : envelope.line;
}

/**
 * Names a kind of error. Numbers, addresses and the like are blanked, so that errors which differ only in them meet.
 */
function errorGroup({ name, message }: { name: string; message: string }): string {
  const text = `${name}: ${message}`.slice(0, 4 * MAX_GROUP_LENGTH).replace(/[\p{Cc}\s]+/gu, ' ');
  // A name with a random part, such as a worker's, is blanked whole.
  const nameless = text.replace(/[\w-]+/g, (word) => (/(^|[-_])[0-9a-f]{8,}([-_]|$)/.test(word) ? '…' : word));
  const blanked = nameless.replace(/\S+@\S+|\b[0-9a-f-]{16,}\b|\d{4,}|(?<![\d.])\d\d?(?![\d.])/g, '…');
  const cut = `${blanked.slice(0, MAX_GROUP_LENGTH - 1).replace(/(?<= )\S{1,40}$/, '')}…`;
  return (blanked.length > MAX_GROUP_LENGTH ? cut : blanked).replace(/\p{Cs}/gu, '\ufffd');
}
