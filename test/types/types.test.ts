import { spawnSync } from 'node:child_process';
import { expect, test } from 'vitest';

test('types flow from a definition to delay(), request.args, get(), campaigns, limits and schedules', () => {
  const { stdout, status } = spawnSync('npx', ['tsc', '--project', import.meta.dirname], { encoding: 'utf8' });
  expect({ stdout, status }).toEqual({ stdout: '', status: 0 });
});
