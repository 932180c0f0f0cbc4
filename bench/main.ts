import { writeFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { arch, availableParallelism, constants } from 'node:os';
import { Command, InvalidArgumentError, Option } from 'commander';
import { rabbitIsMissing } from '../scripts/rabbitmq-server.js';
import { BuildError, buildCommit, currentBuild } from './builds.js';
import { measureCampaigns } from './campaigns.js';
import { drawChart } from './chart.js';
import { type CostRow, measureCosts } from './costs.js';
import { measureIdleTasks, measureIdleWorkers } from './fleet.js';
import { measureBacklogs, measureLongestScripts, measureStatus } from './growth.js';
import { keyCostExperiments } from './key-cost.js';
import { latencyExperiments } from './latency.js';
import { measureLimits } from './limits.js';
import { measureRabbit } from './rabbitmq.js';
import { realJobExperiment } from './real-job.js';
import { compareBuilds, formatCosts, formatRows } from './report.js';
import { Rig } from './rig.js';
import { measureInRounds } from './rounds.js';
import type { Row, Settings } from './row.js';
import { measureSoak } from './soak.js';
import { measureSpeed } from './speed.js';
import { startupExperiments } from './startup.js';
import { measureUpgrade } from './upgrade.js';

interface Flags extends Settings {
  all?: boolean;
  against?: string;
  rivals?: boolean;
  growth?: boolean;
  campaigns?: boolean;
  limits?: boolean;
  rabbitmq?: boolean;
  upgrade?: string;
  soak?: number;
  chart?: string;
  json?: boolean;
}

function wholeNumber(text: string): number {
  if (!/^[1-9]\d*$/.test(text)) throw new InvalidArgumentError('It must be a whole number of 1 or more.');
  return Number(text);
}

function pattern(text: string): RegExp {
  try {
    return new RegExp(text, 'i');
  } catch {
    throw new InvalidArgumentError('It must be a regular expression.');
  }
}

const command = new Command('npm run bench --')
  .description('Measures Sheaf, BullMQ and a hand-written ioredis loop, on a Redis of its own.')
  .option(
    '--count <n>',
    'requests in a usual trial; the headline drains get five times as many, slower trials a share',
    wholeNumber,
    200_000,
  )
  .option('--batch-size <n>', 'requests in a batch', wholeNumber, 100)
  .option('--payload-bytes <n>', 'the size of a payload as JSON', wholeNumber, 100)
  .option('--workers <n>', 'worker processes', wholeNumber, 1)
  .option('--rounds <n>', 'rounds to take the median of', wholeNumber, 3)
  .option('--only <pattern>', 'measure only the rows whose names match', pattern, /./)
  .option('--all', 'measure every row, not only the main ones; --only and --against imply it')
  .option('--against <git ref>', 'compare with that commit of Sheaf, in place of BullMQ and the loop')
  .option('--rivals', 'with --against, measure BullMQ and the loop too')
  .option('--growth', 'measure huge backlogs, long scripts, idle cost and the cost table (--only cost) instead')
  .addOption(new Option('--campaigns', 'measure campaigns and priorities instead').conflicts(['against', 'growth']))
  .addOption(
    new Option('--limits', 'measure limits, collapse keys and saved schedules instead').conflicts([
      'against',
      'growth',
      'campaigns',
    ]),
  )
  .addOption(
    new Option(
      '--upgrade <git ref>',
      'open and drain five times --count requests that this commit wrote, instead',
    ).conflicts(['against', 'growth', 'soak']),
  )
  .addOption(
    new Option('--soak <seconds>', 'run at full load instead, and watch for growth')
      .argParser(wholeNumber)
      .conflicts(['against', 'growth']),
  )
  .addOption(
    new Option(
      '--rabbitmq',
      "measure Celery's messages from RabbitMQ instead, beside a bare amqplib consumer",
    ).conflicts(['against', 'growth', 'campaigns', 'limits', 'upgrade', 'soak']),
  )
  .option('--chart <file>', 'also draw the main rates as SVG')
  .option('--json', 'print JSON');
const flags = command.parse().opts<Flags>();

// A signal would otherwise skip the exit handlers, which remove Redis and the other build.
for (const signal of ['SIGINT', 'SIGTERM'] as const)
  process.on(signal, () => process.exit(128 + constants.signals[signal]));

const ref = flags.against ?? flags.upgrade;
const other =
  ref === undefined
    ? undefined
    : await buildCommit(ref).catch((error: unknown) => {
        if (error instanceof BuildError) command.error(`error: ${error.message}`);
        throw error;
      });
const builds = other ? [currentBuild, other] : [currentBuild];

const rig = await Rig.start();
try {
  const setup: Record<string, string | number> = {
    machine: `${availableParallelism()} ${arch()} cores`,
    node: process.versions.node,
    redis: await rig.info('redis_version'),
    ...(other && { [flags.upgrade ? 'upgradedFrom' : 'against']: other.label }),
  };
  const rows: Row[] = [];
  const costs: CostRow[] = [];
  if (flags.soak) {
    rows.push(...(await measureSoak(rig, flags, flags.soak)));
  } else if (flags.upgrade && other) {
    rows.push(...(await measureUpgrade(rig, other, flags)));
  } else if (flags.campaigns) {
    rows.push(...(await measureCampaigns(rig, flags)));
  } else if (flags.limits) {
    rows.push(...(await measureLimits(rig, flags)));
  } else if (flags.rabbitmq) {
    if (rabbitIsMissing) command.error(`error: ${rabbitIsMissing}.`);
    rows.push(...(await measureRabbit(rig, flags)));
  } else if (flags.growth) {
    for (const measure of [
      measureIdleTasks,
      measureIdleWorkers,
      measureBacklogs,
      measureStatus,
      measureLongestScripts,
    ]) {
      rows.push(...(await measure(rig, flags)));
    }
    costs.push(...(await measureCosts(rig, builds, flags)));
  } else {
    const mainOnly = !(flags.all || other || command.getOptionValueSource('only') === 'cli');
    const withRivals = !other || flags.rivals === true;
    const speed = await measureSpeed(rig, builds, withRivals, flags, mainOnly);
    if (speed.bullmqConcurrency) {
      setup.bullmq = createRequire(import.meta.url)('bullmq/package.json').version;
      setup.bullmqConcurrency = speed.bullmqConcurrency;
    }
    const lesser = [
      ...latencyExperiments(rig, builds, flags),
      ...keyCostExperiments(rig, builds, flags),
      ...startupExperiments(rig, builds, withRivals),
    ];
    const experiments = [...(mainOnly ? [] : lesser), realJobExperiment(rig, flags)];
    rows.push(...speed.rows, ...(await measureInRounds(experiments, flags)));
  }
  if (!flags.soak && rows.length + costs.length === 0) command.error(`error: no row's name matches ${flags.only}.`);

  if (flags.chart) await writeFile(flags.chart, drawChart(rows));
  if (flags.json) {
    const compared = rows.map((row) => ({ ...row, against: compareBuilds(row) }));
    console.log(JSON.stringify({ setup, rows: compared, ...(flags.growth && { costs }) }, null, 2));
  } else {
    if (rows.length > 0) console.log(formatRows(rows, other?.label));
    if (costs.length > 0) console.log(formatCosts(costs, other?.label));
    console.log(
      Object.entries(setup)
        .map(([name, value]) => `${name}: ${value}`)
        .join(', '),
    );
  }
} finally {
  await rig.stop();
}
