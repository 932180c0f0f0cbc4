// The short forms in which a settlement sends many outcomes, so that its script need not look at each request.
import { type Envelope, isGeneratedId, OWN_ID } from '../batch/envelope.js';
import { BLOCK_MARK, SERIAL_DIGITS } from './format.js';
import { resultGroup } from './results.js';

/** A block of ids, how many of them leave it, and their slots as lua/ids.lua logs them. */
export type BlockLeft = [name: string, count: number, log: string];

/** Requests that succeeded, as lua/finish.lua reads them. */
export type SentSuccesses = { count: number } & Partial<SuccessLists>;

interface SuccessLists {
  /** Their ids: in blocks, own ids, and the others. */
  blocks: BlockLeft[];
  ownIds: string[];
  placed: string[];
  /** For each own id, the value that its claim is to hold, if any. */
  ownValues: (string | false)[];
  hasOwnValues: boolean;
  /** The headers of those that have a collapse key. */
  collapsed: string[];
  results: [group: string, fieldsAndValues: string[]][];
  /** The ids whose record of STARTED or RETRY is not written over, since their result goes elsewhere. */
  outdated: string[];
  relayed: [line: string, value: string][];
  /** The requests that are in a campaign have no own ids or results above, and are here instead. */
  campaigns: SentOutcomes[];
}

/** The successes of one campaign, as lua/outcomes.lua reads them. */
interface SentOutcomes {
  number: string;
  count: number;
  /** A field and then its outcome; and the length of the longest value. */
  values: string[];
  largest: number;
  /** Those with a short value or none, whose ids Sheaf made: the field of each block, and the lines to add to it. */
  blockFields: string[];
  blockLines: string[];
  /** The groups of ids whose callers are to be woken, a line each. */
  groups: string;
}

// A block's name is all of an id but its last characters.
const SLOT_LENGTH = '.00'.length;
// A block's outcomes are copied each time that some are added, and Redis cannot evict a claim.
const SHORT_VALUE_LENGTH = 64;
const HEX = Array.from({ length: 256 }, (_, value) => value.toString(16).padStart(2, '0'));

/** Gathers requests that succeeded. */
export class Successes {
  #count = 0;
  readonly #blocks = new Blocks();
  readonly #placed: string[] = [];
  readonly #ownIds: string[] = [];
  readonly #ownValues: (string | false)[] = [];
  readonly #collapsed: string[] = [];
  readonly #results = new Map<string, string[]>();
  readonly #outdated: string[] = [];
  readonly #relayed: [line: string, value: string][] = [];
  readonly #campaigns = new Map<string, CampaignSuccesses>();
  #lastCampaign: CampaignSuccesses | undefined;

  /** @param isTracked They were marked as STARTED. */
  constructor(private readonly isTracked: boolean) {}

  add(envelope: Envelope, value: string, isKept: boolean): void {
    const { id, flags } = envelope;
    this.#count++;
    const block = isInBlock(envelope) ? this.#blocks.add(id) : undefined;
    const isInCampaign = envelope.origin.tag.length > SERIAL_DIGITS;
    const isClaimed = flags !== '' && !isInCampaign && flags.includes(OWN_ID);
    if (!block) (isClaimed ? this.#ownIds : this.#placed).push(id);
    if (!block && envelope.collapses) this.#collapsed.push(envelope.header);
    const isInClaim = isClaimed && isKept && value.length <= SHORT_VALUE_LENGTH && resultGroup(id) === id;
    if ((isInClaim || (isInCampaign && isKept)) && (this.isTracked || envelope.retries > 0)) this.#outdated.push(id);
    if (isInCampaign) {
      this.#ofCampaign(envelope.origin.tag).add(envelope, block, value, isKept);
      return;
    }
    if (flags !== '' && envelope.isRelayed) this.#relayed.push([envelope.lineToFinish, value]);
    if (isClaimed) this.#ownValues.push(isInClaim && value);
    if (!isKept || isInClaim) return;
    const group = block ?? resultGroup(id);
    if (!this.#results.get(group)?.push(id.slice(group.length), value)) {
      this.#results.set(group, [id.slice(group.length), value]);
    }
  }

  encode(): SentSuccesses | undefined {
    if (this.#count === 0) return undefined;
    return {
      count: this.#count,
      blocks: unlessEmpty(this.#blocks.encode()),
      placed: unlessEmpty(this.#placed),
      ownIds: unlessEmpty(this.#ownIds),
      ownValues: unlessEmpty(this.#ownValues),
      hasOwnValues: this.#ownValues.some((value) => value !== false) || undefined,
      collapsed: unlessEmpty(this.#collapsed),
      results: unlessEmpty([...this.#results]),
      outdated: unlessEmpty(this.#outdated),
      relayed: unlessEmpty(this.#relayed),
      campaigns: this.#lastCampaign && Array.from(this.#campaigns.values(), (campaign) => campaign.encode()),
    };
  }

  #ofCampaign(tag: string): CampaignSuccesses {
    if (this.#lastCampaign?.tag === tag) return this.#lastCampaign;
    this.#lastCampaign = this.#campaigns.get(tag) ?? new CampaignSuccesses(tag);
    this.#campaigns.set(tag, this.#lastCampaign);
    return this.#lastCampaign;
  }
}

/** Gathers the requests that succeeded in one lane of a campaign. */
class CampaignSuccesses {
  #count = 0;
  #largest = 0;
  readonly #values: string[] = [];
  readonly #blocks = new Map<string, { slots: number[]; lines: string }>();
  readonly #groups: string[] = [];

  constructor(readonly tag: string) {}

  /** @param block The name of the id's block, if that is known already. */
  add({ id, flags }: Envelope, block: string | undefined, value: string, isKept: boolean): void {
    this.#count++;
    const group = isKept ? (block ?? resultGroup(id)) : undefined;
    if (group && group !== this.#groups.at(-1)) this.#groups.push(group);
    if (value.length > SHORT_VALUE_LENGTH || !(block || isGeneratedId(flags))) {
      this.#values.push(withoutCampaign(id), `S${value}`);
      this.#largest = Math.max(this.#largest, value.length);
      return;
    }
    const name = block ?? id.slice(0, -SLOT_LENGTH);
    let ofBlock = this.#blocks.get(name);
    if (!ofBlock) {
      ofBlock = { slots: [], lines: '' };
      this.#blocks.set(name, ofBlock);
    }
    if (value === '') ofBlock.slots.push(slotOf(id));
    else ofBlock.lines += `${HEX[slotOf(id)]}01S${value}\n`;
  }

  encode(): SentOutcomes {
    return {
      number: this.tag.slice(1, -1),
      count: this.#count,
      values: this.#values,
      largest: this.#largest,
      blockFields: Array.from(this.#blocks.keys(), (name) => BLOCK_MARK + withoutCampaign(name)),
      blockLines: Array.from(this.#blocks.values(), ({ slots, lines }) => lines + logOf(slots, '', 'S\n')),
      groups: this.#groups.join('\n'),
    };
  }
}

/** Gathers the slots of ids that leave their blocks. */
export class Blocks {
  readonly #slots = new Map<string, number[]>();
  #lastName = '\t';
  #lastSlots: number[] = [];

  /** Gives the name of the id's block. */
  add(id: string): string {
    if (id.length !== this.#lastName.length + SLOT_LENGTH || !id.startsWith(this.#lastName)) {
      this.#lastName = id.slice(0, -SLOT_LENGTH);
      this.#lastSlots = this.#slots.get(this.#lastName) ?? [];
      if (this.#lastSlots.length === 0) this.#slots.set(this.#lastName, this.#lastSlots);
    }
    this.#lastSlots.push(slotOf(id));
    return this.#lastName;
  }

  encode(): BlockLeft[] {
    return Array.from(this.#slots, ([name, slots]) => [name, slots.length, logOf(slots, '-', '')]);
  }
}

/** Each field of a settlement costs Lua time to read, which counts when batches are small. So empty lists are left out. */
export function unlessEmpty<Item>(list: Item[]): Item[] | undefined {
  return list.length > 0 ? list : undefined;
}

function withoutCampaign(id: string): string {
  return id.slice(id.indexOf('/') + 1);
}

/** Spells each stretch of slots as its first slot and its length, between two marks. */
function logOf(slots: readonly number[], before: string, after: string): string {
  let log = '';
  for (const [from, to] of spans(slots)) log += before + HEX[from] + HEX[to - from + 1] + after;
  return log;
}

/** The place in its block of an id that Sheaf made. */
function slotOf(id: string): number {
  const [high, low] = [id.charCodeAt(id.length - 2), id.charCodeAt(id.length - 1)];
  return (high < 97 ? high - 48 : high - 87) * 16 + (low < 97 ? low - 48 : low - 87);
}

export function isInBlock({ origin, flags }: Envelope): boolean {
  return origin.parkedIn === undefined && isGeneratedId(flags);
}

/** The first and the last of each stretch of consecutive numbers. */
function spans(numbers: readonly number[]): [from: number, to: number][] {
  const found: [number, number][] = [];
  let from = 0;
  for (let at = 0; at < numbers.length; at++) {
    const number = numbers[at] as number;
    if (numbers[at + 1] === number + 1) continue;
    found.push([numbers[from] as number, number]);
    from = at + 1;
  }
  return found;
}

export function formatRanges(envelopes: readonly Envelope[]): string {
  return spans(envelopes.map(({ index }) => index))
    .map(([from, to]) => `${from}-${to}`)
    .join(' ');
}
