import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { type Build, currentBuild } from './builds.js';
import type { Rig } from './rig.js';
import type { Experiment } from './rounds.js';
import { percentile, type Sample } from './row.js';

/** A caller: the package that it loads, the class that it takes from it, and the code that makes one call. */
interface Caller {
  root: string;
  from: string;
  name: string;
  call: string;
}

type ModuleKind = 'module' | 'commonjs';

const STARTS = 7;

/** The time from the start of a process until Redis has its one call, which is what a serverless function pays. */
export function startupExperiments(rig: Rig, builds: readonly Build[], withRivals: boolean): Experiment[] {
  const { hostname: host, port } = new URL(rig.url);
  const callers = new Map<string, Caller>();
  for (const { name, root } of builds) {
    const call = `new App({ broker: '${rig.url}' }).task('start', {}).delay(1)`;
    callers.set(name, { root, from: 'sheaf', name: 'App', call });
  }
  if (withRivals) {
    const call = `new Queue('start', { connection: { host: '${host}', port: ${port} } }).add('start', 1)`;
    callers.set('bullmq', { root: currentBuild.root, from: 'bullmq', name: 'Queue', call });
  }

  async function measure(caller: Caller, kind: ModuleKind): Promise<Sample[]> {
    await rig.redis.flushdb();
    const timesMs = [];
    for (let start = 0; start < STARTS; start++) timesMs.push(await timeOneCall(caller, kind));
    return [{ value: percentile(timesMs, 0.5) }];
  }

  return (['module', 'commonjs'] as const).map((kind) => ({
    rows: [{ name: `start-up to one call stored, ${kind === 'module' ? 'import' : 'require()'}`, unit: 'ms' }],
    runners: Object.fromEntries([...callers].map(([name, caller]) => [name, () => measure(caller, kind)])),
  }));
}

async function timeOneCall({ root, from, name, call }: Caller, kind: ModuleKind): Promise<number> {
  const load = kind === 'module' ? `import { ${name} } from '${from}';` : `const { ${name} } = require('${from}');`;
  // performance.now() counts from the start of the process.
  const program = `${load} ${call}.then(() => process.stdout.write(String(performance.now()), () => process.exit()));`;
  const child = spawn(process.execPath, [`--input-type=${kind}`, '--eval', program], {
    cwd: root,
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  const [output, [code]] = await Promise.all([child.stdout.toArray(), once(child, 'exit')]);
  if (code !== 0) throw new Error(`a caller of ${from} exited with code ${code}`);
  return Number(output.join(''));
}
