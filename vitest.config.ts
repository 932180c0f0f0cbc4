import { availableParallelism } from 'node:os';
import { defineConfig } from 'vitest/config';
import { BaseSequencer, type TestSpecification } from 'vitest/node';

/** What `npm run test:slow` runs, and `npm test` leaves out: long runs, and tests that need more than Node and Redis. */
const SLOW = [
  'test/{package,chaos,celery,dashboard,examples,docs,setup}/**/*.test.ts',
  'test/{engine/cost,worker-faults/idle-size}.test.ts',
];

/** The files that take longest, and then those that take longer than most. */
const LONG_FILES = [
  /\/test\/(package\/(git-url|package)|chaos\/|model\/|celery\/|worker-faults\/idle-size)/,
  /\/test\/(cli\/|dashboard\/|docs\/|examples\/|\w+-faults\/|\w+\/(cluster|faults|late|promises|rollback)\.)/,
];

/** Starts long files first, so that none runs alone at the end. In a fresh clone, Vitest would go by their sizes. */
class LongFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]): Promise<TestSpecification[]> {
    const rank = ({ moduleId }: TestSpecification): number =>
      [...LONG_FILES, /./].findIndex((pattern) => pattern.test(moduleId));
    return (await super.sort(files)).sort((one, other) => rank(one) - rank(other));
  }
}

// Tests import the built package, as users do. Both scripts build it first.
export default defineConfig(({ mode }) => ({
  test: {
    ...(mode === 'slow' ? { include: SLOW } : { include: ['test/**/*.test.ts'], exclude: SLOW }),
    testTimeout: 60_000,
    hookTimeout: 60_000,
    // A file waits for about two thirds of its time. But on a crowded machine, the chaos run's workers lose their leases.
    maxWorkers: mode === 'slow' ? 3 : Math.min(3 * availableParallelism(), 16),
    sequence: { sequencer: LongFirst },
    // With extra authorities, each Node process that a test starts spends about 40 ms on reading certificates. Only the
    // installs in test/package leave this machine, so only they get them back.
    env: { NODE_EXTRA_CA_CERTS: '', REGISTRY_CA_CERTS: process.env.NODE_EXTRA_CA_CERTS ?? '' },
    expect: { requireAssertions: true, poll: { interval: 25, timeout: 20_000 } },
    server: { deps: { external: [/\/dist\//] } },
  },
}));
