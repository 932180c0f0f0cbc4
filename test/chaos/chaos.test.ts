import { execFile } from 'node:child_process';
import { expect, onTestFinished, test } from 'vitest';
import { JITI } from './fleet.js';

/** Runs the command behind `npm run chaos`, and gives its report and exit code. */
function chaos(...flags) {
  const args = [JITI, 'test/chaos/main.ts', '--requests=10000', '--faults=15', '--json'];
  return new Promise((resolve, reject) => {
    const child = execFile(process.execPath, [...args, ...flags], (error, stdout) =>
      stdout ? resolve({ ...JSON.parse(stdout), exitCode: child.exitCode }) : reject(error),
    );
    onTestFinished(() => void child.kill());
  });
}

const PASSED = { broken: [], exitCode: 0, accepted: 10_000, unaccounted: 0 };

test('a short chaos run has no duplicates and accounts for every request', { timeout: 300_000 }, async () => {
  const report = await chaos('--seed=1');
  expect(report).toMatchObject({ ...PASSED, duplicates: 0, vanished: 0 });
  const revokedById = report.revoked - report.purged - report.cancelled - report.superseded;
  expect(Math.min(revokedById, report.purged, report.superseded, report.replayed)).toBeGreaterThan(0);
  expect(
    Math.min(report.sharedUse.nearlyFull + report.ordinaryUse.nearlyFull, report.keyUse.nearlyFull),
  ).toBeGreaterThan(0);
  expect(Math.min(report.rateChanges, report.throttles, report.droppedTicks)).toBeGreaterThan(0);
  expect(Math.min(report.cancelled, report.pausedCampaigns)).toBeGreaterThan(0);
  expect(report.callbacks).toBe(report.campaigns + report.laterRounds);
});

test('a short chaos run with acksLate loses no request', { timeout: 300_000 }, async () => {
  expect(await chaos('--seed=2', '--acks-late')).toMatchObject({ ...PASSED, lost: 0, vanished: 0 });
});

test('a short chaos run on a Redis that restarts from snapshots has no duplicates', { timeout: 300_000 }, async () => {
  const report = await chaos('--seed=3', '--snapshots');
  expect(report).toMatchObject({ ...PASSED, duplicates: 0, duplicateTicks: 0 });
  expect(report.lostWritesLines).toBeGreaterThan(0);
});
