/** `sheaf` is the build of this checkout, and `other` the build that `--against` names. */
export type ContenderName = 'sheaf' | 'other' | 'bullmq' | 'loop' | 'amqplib';

/** One measurement. */
export interface Sample {
  value: number;
  /** Redis's processor time for each request. */
  redisUs?: number;
}

/** The samples of one contender in one row. */
export interface Figure {
  median: number;
  min: number;
  max: number;
  /** The median of Redis's processor time for each request. */
  redisUs?: number;
}

/** One line of the report. */
export interface Row {
  name: string;
  unit: string;
  figures: Partial<Record<ContenderName, Figure>>;
}

/** The command line's settings. */
export interface Settings {
  count: number;
  batchSize: number;
  payloadBytes: number;
  workers: number;
  rounds: number;
  /** Picks rows by name. */
  only: RegExp;
}

/** The value below which this share of the values lie. */
export function percentile(values: readonly number[], share: number): number {
  const sorted = values.toSorted((a, b) => a - b);
  const place = (sorted.length - 1) * share;
  const [below = Number.NaN, above = below] = sorted.slice(Math.floor(place));
  return below + (above - below) * (place % 1);
}

export function summarise(samples: readonly Sample[]): Figure {
  const values = samples.map((sample) => sample.value);
  const cpu = samples.flatMap((sample) => sample.redisUs ?? []);
  const redisUs = cpu.length > 0 ? percentile(cpu, 0.5) : undefined;
  return { median: percentile(values, 0.5), min: Math.min(...values), max: Math.max(...values), redisUs };
}

/** A row that only Sheaf has. */
export function sheafRow(name: string, unit: string, ...values: number[]): Row {
  return { name, unit, figures: { sheaf: summarise(values.map((value) => ({ value }))) } };
}

/** Says what is going on, where it cannot mix with the report. */
export function note(text: string): void {
  console.error(text);
}
