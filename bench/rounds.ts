import { type ContenderName, note, type Row, type Sample, type Settings, summarise } from './row.js';

/** A trial that gives one figure for each of its rows. */
export interface Experiment {
  rows: { name: string; unit: string }[];
  /** How each contender runs it. A run first empties Redis, so that no contender meets another's data. */
  runners: Partial<Record<ContenderName, () => Promise<Sample[]>>>;
}

/**
 * Measures the rows that `--only` picks. In each round the contenders run an experiment one straight after another, and
 * the next round reverses their order, so that a machine whose speed drifts favours none.
 */
export async function measureInRounds(
  experiments: readonly Experiment[],
  { rounds, only }: Pick<Settings, 'rounds' | 'only'>,
): Promise<Row[]> {
  const chosen = experiments
    .filter(({ rows }) => rows.some(({ name }) => only.test(name)))
    .map((experiment) => ({ ...experiment, runs: new Map<string, Sample[][]>() }));
  for (let round = 1; round <= rounds && chosen.length > 0; round++) {
    note(`round ${round} of ${rounds}`);
    for (const { runners, runs } of chosen) {
      const order = Object.entries(runners);
      for (const [contender, run] of round % 2 ? order : order.toReversed()) {
        runs.set(contender, [...(runs.get(contender) ?? []), await run()]);
      }
    }
  }
  return chosen
    .flatMap(({ rows, runs }) =>
      rows.map((row, place): Row => {
        const figures = [...runs].map(([name, all]) => [name, summarise(all.flatMap((run) => run[place] ?? []))]);
        return { ...row, figures: Object.fromEntries(figures) };
      }),
    )
    .filter(({ name }) => only.test(name));
}
