// Finds the rows of a file that have the same key, without keeping the keys: those of a million rows would take over
// 100 MB. A first pass keeps a short hash of each key, and later passes follow only the hashes that came twice.
import { hash } from 'node:crypto';

/** A row's place among the rows that have its key. */
export interface Occurrence {
  /** 1 for the first row with the key, 2 for the second, and so on. */
  number: number;
  firstLine: number;
}

/** The keys that may occur more than once in a file. */
export class Repeats {
  #all: number[] = [];
  #repeated = new Float64Array();

  /** Notes the key of one row, in the first pass. */
  add(key: string): void {
    this.#all.push(fingerprints(key)[0]);
  }

  /** Ends the first pass. */
  finish(): void {
    const sorted = new Float64Array(this.#all).sort();
    this.#all = [];
    this.#repeated = sorted.filter((one, at) => one === sorted[at + 1] && one !== sorted[at - 1]);
  }

  /** If this is true, every row is the first with its key. */
  get isEmpty(): boolean {
    return this.#repeated.length === 0;
  }

  /** Starts a later pass. Call the function that it gives with each row's key, in the order of the file. */
  counter(): (key: string, line: number) => Occurrence {
    const repeated = this.#repeated;
    if (this.isEmpty) return (_key, line) => ({ number: 1, firstLine: line });
    const owners = new Float64Array(repeated.length);
    const counts = new Uint32Array(repeated.length);
    const firstLines = new Uint32Array(repeated.length);
    // Two keys may share their first fingerprint by chance. The second one tells them apart, and the later key goes here.
    const others = new Map<string, Occurrence>();
    return (key, line) => {
      const [first, second] = fingerprints(key);
      const at = indexIn(repeated, first);
      if (at < 0) return { number: 1, firstLine: line };
      if (counts[at] === 0) [owners[at], firstLines[at]] = [second, line];
      if (owners[at] === second) {
        const number = Number(counts[at]) + 1;
        counts[at] = number;
        return { number, firstLine: Number(firstLines[at]) };
      }
      const { number, firstLine } = others.get(key) ?? { number: 0, firstLine: line };
      const occurrence = { number: number + 1, firstLine };
      others.set(key, occurrence);
      return occurrence;
    };
  }
}

/** Two independent hashes of 48 bits each. */
function fingerprints(key: string): [number, number] {
  const digest = hash('sha1', key);
  return [Number.parseInt(digest.slice(0, 12), 16), Number.parseInt(digest.slice(12, 24), 16)];
}

function indexIn(sorted: Float64Array, sought: number): number {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (Number(sorted[middle]) < sought) low = middle + 1;
    else high = middle;
  }
  return sorted[low] === sought ? low : -1;
}
