import type { Envelope } from '../batch/envelope.js';
import { REPORT_PAGE_BITS as PAGE_BITS } from './format.js';

// What workers report to a Redis that has gone back in time, so that nothing runs twice. lua/rollback.lua has its side.

/** What a worker has run, as it reports that. */
interface Ran {
  /** Every request that was ready before this time had ended, on whichever worker. */
  endedBeforeMs: number;
  /** Of the others, these had been taken to run: by a page's number, a bit for each of its serials, in hex. */
  pages: Record<string, string>;
  /** When the last of those became ready. */
  upToMs: number;
}

/** The requests or the retries of a call that was sent again, of which Redis may have lost a copy. */
interface Resent {
  firstSerial: number;
  lastSerial: number;
  /** Those that became ready before this time are left out. */
  readyFromMs: number;
  /** How much earlier that copy was sent. */
  lagMs: number;
  /** The latest `upToMs` of the reports that were swept before this one was made. */
  ranUpToMs: number;
}

/** One entry of a task's reports. A worker's is about the requests from before the serials jumped. */
type Report = { worker: string; era: number; beforeSerial: number; ran: Ran } | { resent: Resent };

/** The requests of one task that a worker has run. It takes a bit for each, until all older ones have ended. */
export class RunLog {
  upToMs = 0;
  #endedBeforeMs = 0;
  readonly #pages = new Map<number, { bits: Uint8Array; upToMs: number }>();

  add(envelopes: readonly Envelope[]): void {
    let pageNumber = -1;
    let page = { bits: NO_BITS, upToMs: 0 };
    for (const { serial, origin } of envelopes) {
      if (pageOf(serial) !== pageNumber) {
        pageNumber = pageOf(serial);
        page = this.#pages.get(pageNumber) ?? { bits: new Uint8Array(PAGE_BITS / 8), upToMs: 0 };
        this.#pages.set(pageNumber, page);
      }
      const bit = serial - pageNumber * PAGE_BITS;
      page.bits[bit >> 3] = (page.bits[bit >> 3] ?? 0) | (1 << (bit & 7));
      if (origin.readyAtMs <= page.upToMs) continue;
      page.upToMs = origin.readyAtMs;
      this.upToMs = Math.max(this.upToMs, page.upToMs);
    }
  }

  /** For a request that is handed back, and so may run again. */
  delete({ serial }: Envelope): void {
    const bits = this.#pages.get(pageOf(serial))?.bits;
    const bit = serial % PAGE_BITS;
    if (bits) bits[bit >> 3] = (bits[bit >> 3] ?? 0) & ~(1 << (bit & 7));
  }

  /** Notes that every request which was ready before this time has ended. */
  forgetBefore(endedBeforeMs: number): void {
    this.#endedBeforeMs = Math.max(this.#endedBeforeMs, endedBeforeMs);
    for (const [number, { upToMs }] of this.#pages) if (upToMs < endedBeforeMs) this.#pages.delete(number);
  }

  /** The report, and a time by which all that it is about was ready. */
  encode(): { ran: string; ranUpToMs: number } {
    const pages: Ran['pages'] = {};
    for (const [number, { bits }] of this.#pages) pages[number] = Buffer.from(bits).toString('hex');
    const ran: Ran = { endedBeforeMs: this.#endedBeforeMs, pages, upToMs: this.upToMs };
    return { ran: JSON.stringify(ran), ranUpToMs: Math.max(this.upToMs, this.#endedBeforeMs) };
  }
}

/** How long a call is taken to be on its way, by a sender that does not know Redis's time. */
export const TRANSIT_MS = 1_000;

/** Follows some calls that are sent one at a time, and remembers the first copy that got no reply. */
export class Copies {
  #lastSentAtMs: number | undefined;
  #firstUnansweredAtMs: number | undefined;

  /** Call it as a copy goes out. If an earlier one got no reply, it gives an upper bound on the time since that. */
  noteSend(): number | undefined {
    this.#firstUnansweredAtMs ??= this.#lastSentAtMs;
    this.#lastSentAtMs = performance.now();
    if (this.#firstUnansweredAtMs === undefined) return undefined;
    return Math.ceil(this.#lastSentAtMs - this.#firstUnansweredAtMs) + TRANSIT_MS;
  }

  noteReply(): void {
    this.#lastSentAtMs = undefined;
  }
}

/** Reads a task's reports, and gives the test of whether a request may have run before Redis went back. */
export function readReports(texts: readonly string[]): (request: Envelope) => boolean {
  const reports = texts.map((text): Report => JSON.parse(text));
  const ranUpToMs = Math.max(
    0,
    ...reports.map((report) => ('ran' in report ? report.ran.upToMs : report.resent.ranUpToMs)),
  );
  const tests = reports.map((report): ((request: Envelope) => boolean) => {
    if ('resent' in report) {
      // The lost copy can have run only if some worker ran a request that was ready no earlier than that copy.
      const { firstSerial, lastSerial, readyFromMs, lagMs } = report.resent;
      return ({ serial, origin: { readyAtMs } }) =>
        serial >= firstSerial && serial <= lastSerial && readyAtMs >= readyFromMs && ranUpToMs >= readyAtMs - lagMs;
    }
    const { beforeSerial, ran } = report;
    const pages = new Map(Object.entries(ran.pages).map(([number, hex]) => [Number(number), Buffer.from(hex, 'hex')]));
    return ({ serial, origin }) => {
      const bit = serial % PAGE_BITS;
      const wasRun = ((pages.get(pageOf(serial))?.[bit >> 3] ?? 0) & (1 << (bit & 7))) !== 0;
      return serial < beforeSerial && (wasRun || origin.readyAtMs < ran.endedBeforeMs);
    };
  });
  return (request) => tests.some((test) => test(request));
}

const NO_BITS: Uint8Array = new Uint8Array();

function pageOf(serial: number): number {
  return Math.floor(serial / PAGE_BITS);
}
