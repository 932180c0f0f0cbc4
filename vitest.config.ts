import { availableParallelism } from 'node:os';
import { defineConfig } from 'vitest/config';
import { BaseSequencer, type TestSpecification } from 'vitest/node';

/** The files that take longest, and then those that take longer than most. */
const SLOW_FILES = [
  /\/test\/(package\/(git-url|package)|chaos\/|model\/|celery\/|worker-faults\/idle-size)/,
  /\/test\/(cli\/|dashboard\/|docs\/|examples\/|\w+-faults\/|\w+\/(cluster|faults|promises|rollback)\.)/,
];

/** Starts slow files first, so that none runs alone at the end. In a fresh clone, Vitest would go by their sizes. */
class SlowFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]): Promise<TestSpecification[]> {
    const rank = ({ moduleId }: TestSpecification): number =>
      [...SLOW_FILES, /./].findIndex((pattern) => pattern.test(moduleId));
    return (await super.sort(files)).sort((one, other) => rank(one) - rank(other));
  }
}

// Tests import the built package, as users do. `npm test` builds it first.
export default defineConfig({
  test: {
    include: ['test/**/*.test.ts'],
    testTimeout: 60_000,
    hookTimeout: 60_000,
    // A file spends about two thirds of its time waiting, for leases, timers and failovers.
    maxWorkers: Math.min(3 * availableParallelism(), 16),
    sequence: { sequencer: SlowFirst },
    // With extra authorities, each Node process that a test starts spends about 40 ms on reading certificates. Only the
    // installs in test/package leave this machine, so only they get them back.
    env: { NODE_EXTRA_CA_CERTS: '', REGISTRY_CA_CERTS: process.env.NODE_EXTRA_CA_CERTS ?? '' },
    expect: { requireAssertions: true, poll: { interval: 25, timeout: 20_000 } },
    server: { deps: { external: [/\/dist\//] } },
  },
});
