import { execFile } from 'node:child_process';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { expect, test } from 'vitest';

const root = join(import.meta.dirname, '../..');
// Inside the package, so that 'sheaf' resolves.
const scratch = join(root, 'build/applications');
const blocks = readFileSync(join(root, 'docs/applications.md'), 'utf8').split(/^```(?:ts)?\n/m);

test.each([
  ['tenants.ts', '2 for ada\n1 for bob\n'],
  ['recording.ts', ''],
])("the manual's %s runs", { timeout: 60_000 }, async (file, printed) => {
  mkdirSync(scratch, { recursive: true });
  const code = blocks.find((block) => block.startsWith(`// ${file}\n`));
  writeFileSync(join(scratch, file), code);
  const { stdout } = await promisify(execFile)(join(root, 'node_modules/.bin/jiti'), [file], { cwd: scratch });
  expect(stdout).toBe(printed);
});
