import { Envelope, type Origin, readySince } from '../batch/envelope.js';
import { bufferOfKey } from '../batch/outcome.js';
import type { Trigger } from '../batch/request.js';
import type { Flushed } from '../batch/run.js';
import type { Values } from './contract.js';
import { BATCH_MARK, EACH_A_BATCH, MAIN_BUFFER, PACK_MARK, PLAIN_TAG, SERIAL_DIGITS, TIME_DIGITS } from './format.js';
import type { TAKE } from './scripts.js';

// A take is what one script call hands to a worker: one batch, or one for each of several free slots. Lua builds its
// text from stream entries and parked requests as they are stored. A line with a tab is a request; any other is a mark:
//
//     <BATCH_MARK>count "a key"               starts a batch: its trigger, and its key as JSON if it has one
//     <BATCH_MARK><EACH_A_BATCH>              each request that follows is a full batch
//     <serial>-<ready at>[,<offset>[,<tag>]]  comes before requests from a stream
//     <lane><ready at><serial>[,…]            comes before a parked request, or a pack of them (lua/parked.lua)

/** Requests that a worker holds under its lease. */
export interface Take extends Omit<Values<typeof TAKE>, 'pieces'> {
  readonly batches: readonly Flushed[];
}

/** The id of a worker's take. */
export function takeId(worker: string, number: number): string {
  return `${worker}.${number}`;
}

/** The worker in the id of a take. */
export function ownerOf(id: string): string {
  return id.slice(0, id.lastIndexOf('.'));
}

/** The name of a key's buffer, or with no key, of the task's own. */
export function bufferOf(key: string | undefined): string {
  return key === undefined ? MAIN_BUFFER : bufferOfKey(key);
}

/** Reads a take. */
export function parseTake({ pieces, ...take }: Values<typeof TAKE>): Take {
  const batches: Flushed[] = [];
  let envelopes: Envelope[] = [];
  let origin = readySince(take.nowMs);
  let index = 0;
  let isEachABatch = false;
  const startBatch = (trigger: string, key?: string): void => {
    envelopes = [];
    batches.push({ id: `${take.id}.${batches.length}`, trigger: trigger as Trigger, key, envelopes });
  };
  const readLine = (line: string): void => {
    const idEnd = line.indexOf('\t');
    if (idEnd >= 0) {
      if (isEachABatch) startBatch('count');
      envelopes.push(new Envelope(line, origin, index++, idEnd));
    } else if (line[0] === BATCH_MARK) {
      const space = line.indexOf(' ');
      isEachABatch = line === BATCH_MARK + EACH_A_BATCH;
      if (space >= 0) startBatch(line.slice(1, space), JSON.parse(line.slice(space + 1)));
      else if (!isEachABatch) startBatch(line.slice(1));
    } else {
      origin = line.charCodeAt(0) >= ZERO ? readStreamMark(line, index) : readParkedMark(line, index);
    }
  };
  for (const piece of pieces) piece.split('\n').forEach(readLine);
  return Object.assign(take, { batches });
}

/** A request as it is parked in a buffer, with the time and the serial that keep its place in the order. */
export function parkedMember(buffer: string, { origin, serial }: Envelope, line: string): string {
  const { tag, readyAtMs, ageFromMs, clockOffsetMs } = origin;
  const more = clockOffsetMs === 0 && ageFromMs === readyAtMs ? '' : `,${clockOffsetMs},${ageFromMs},0`;
  return `${buffer}${tag}${spellTime(readyAtMs)}${spellSerial(serial)}${more}\n${line}`;
}

const ZERO = 48;

function readStreamMark(mark: string, index: number): Origin {
  const offsetAt = SERIAL_DIGITS + TIME_DIGITS + 2;
  const readyAtMs = readNumber(mark, SERIAL_DIGITS + 1, TIME_DIGITS);
  const offsetEnd = mark.endsWith('/') ? mark.lastIndexOf(',') : mark.length;
  const clockOffsetMs = readNumber(mark, offsetAt, offsetEnd - offsetAt);
  const tag = mark.slice(offsetEnd + 1) || PLAIN_TAG;
  const serialBase = readNumber(mark, 0, SERIAL_DIGITS) - index;
  return { parkedIn: undefined, tag, readyAtMs, ageFromMs: readyAtMs, clockOffsetMs, serialBase };
}

function readParkedMark(mark: string, index: number): Origin {
  const laneEnd = mark.lastIndexOf('/') + 1;
  const bufferEnd = Math.max(mark.lastIndexOf('"', laneEnd), 0) + 1;
  const moreAt = laneEnd + TIME_DIGITS + SERIAL_DIGITS;
  const readyAtMs = readNumber(mark, laneEnd, TIME_DIGITS);
  const more = moreAt < mark.length ? mark.slice(moreAt + 1).split(',') : undefined;
  return {
    parkedIn: mark.endsWith(PACK_MARK) ? undefined : mark.slice(0, bufferEnd),
    tag: mark.slice(bufferEnd, laneEnd),
    readyAtMs,
    ageFromMs: more ? Number(more[1]) : readyAtMs,
    clockOffsetMs: more ? Number(more[0]) : 0,
    serialBase: readNumber(mark, laneEnd + TIME_DIGITS, SERIAL_DIGITS) - index,
  };
}

// A request that was sent by itself has a mark of its own, and `Number(mark.slice(…))` takes several times as long.
function readNumber(text: string, from: number, length: number): number {
  let value = 0;
  for (let at = from; at < from + length; at++) value = value * 10 + (text.charCodeAt(at) - ZERO);
  return value;
}

// `String()` is slow for numbers this large, and all but their last six digits are nearly always those of the one before.
function speller(digits: number): (value: number) => string {
  let [lastMillions, start] = [-1, ''];
  return (value) => {
    const millions = Math.floor(value / 1e6);
    if (millions !== lastMillions) [lastMillions, start] = [millions, pad(millions, digits - 6)];
    const rest = (value - millions * 1e6) | 0;
    return start + THREE_DIGITS[(rest / 1000) | 0] + THREE_DIGITS[rest % 1000];
  };
}

const THREE_DIGITS = Array.from({ length: 1000 }, (_, value) => pad(value, 3));
const spellTime = speller(TIME_DIGITS);
const spellSerial = speller(SERIAL_DIGITS);

function pad(value: number, length: number): string {
  return String(value).padStart(length, '0');
}
