import { setTimeout as sleep } from 'node:timers/promises';
import { expect, test } from 'vitest';
import { appAt } from '../redis-faults/support.js';
import { ownCluster } from '../support/cluster.js';
import { keysOf, range, startWorker } from '../support/harness.js';
import { ended, resultsOf, sorted, withId } from './support.js';

// These two tasks are on different masters.
const [SOURCE, REPORT] = ['a', 'b'];
const SIZE = 30;
const PLANS = ['left alone', 'paused', 'cancelled'];

const isBad = (value) => value % 7 === 0;

/** Starts two workers for each task. `ran` has the values that the handlers saw, by campaign. */
async function startWorkers(makeApp) {
  const [ran, endings] = [new Map(), []];
  const handler = async (requests) => {
    for (const { campaign, args } of requests) ran.set(campaign, [...(ran.get(campaign) ?? []), args[0]]);
    await sleep(5);
    for (const request of requests) if (isBad(request.args[0])) request.reject(new Error('bad'));
  };
  for (const app of range(2).map(makeApp)) {
    app.batches(SOURCE, { flushEvery: 10, flushInterval: 0.02, groupBy: ({ args }) => args[0] % 2 }, handler);
    app.task(REPORT, {}, (ending) => void endings.push(ending));
    await startWorker(app);
  }
  return { ran, endings };
}

/** Runs a campaign to its end. Its last request is not due before the test is over if it is to be cancelled. */
async function runCampaign(campaign, plan) {
  await campaign.add(range(SIZE / 2), withId);
  if (plan === 'paused') await campaign.pause();
  await campaign.add(range(SIZE / 2, SIZE / 2), (value) => ({
    ...withId(value),
    countdown: plan === 'cancelled' && value === SIZE - 1 ? 3_600 : undefined,
  }));
  await (plan === 'cancelled' ? campaign.cancel() : campaign.seal());
  if (plan === 'paused') await campaign.resume();
  await campaign.wait();
}

/** Keeps six campaigns going, each followed by a new one, until `finish()` gives the plans of them all by name. */
function startCampaigns(task) {
  const plans = new Map();
  let isOn = true;
  const runInTurn = async () => {
    while (isOn) {
      const [name, plan] = [`campaign ${plans.size}`, PLANS[plans.size % PLANS.length]];
      plans.set(name, plan);
      await runCampaign(task.campaign(name, { onEnd: { task: REPORT } }), plan);
    }
  };
  const running = Promise.all(range(6).map(runInTurn));
  return {
    /** Resolves once more campaigns have ended. */
    flows: () => Promise.race([running, expect.poll(() => plans.size).toBeGreaterThan(plans.size + 20)]),
    async finish() {
      isOn = false;
      await running;
      return plans;
    },
  };
}

test.each([
  ["the campaigns' node", SOURCE],
  ["the callbacks' node", REPORT],
])(
  'counts are exact and each ending calls back once, through a failover of %s by hand and one by death',
  async (_, failing) => {
    const { broker, homeOf, nodes } = await ownCluster({ replicasEach: 2 });
    expect(await homeOf(SOURCE)).not.toBe(await homeOf(REPORT));
    const makeApp = () => appAt(broker, { replicas: 1, sendTimeout: 60 });
    const { ran, endings } = await startWorkers(makeApp);
    const app = makeApp();
    const task = app.taskNamed(SOURCE);
    // This one is paused from before the first failover until after the second.
    const held = task.campaign('held', { onEnd: { task: REPORT } });
    await held.add([], withId);
    await held.pause();
    await held.add(range(SIZE), withId);
    await held.seal();
    const campaigns = startCampaigns(task);

    const [heir] = (await homeOf(failing)).replicas;
    await campaigns.flows();
    await heir.client.cluster('FAILOVER');
    await expect.poll(() => heir.client.info('replication')).toMatch(/role:master.*(state=online.*){2}/s);
    await campaigns.flows();
    await heir.kill();
    const survivors = nodes.filter((node) => node !== heir);
    await expect.poll(() => survivors[0].client.cluster('NODES')).toMatch(/master,fail .*disconnected\n/);
    await campaigns.flows();
    const plans = await campaigns.finish();

    expect(ran.has('held')).toBe(false);
    await held.resume();
    await held.wait({ timeout: 20 });
    plans.set('held', 'paused');
    const sourceKeys = async () => (await Promise.all(survivors.map((node) => keysOf(node, SOURCE)))).flat();
    await expect.poll(sourceKeys).not.toContain('callbacks');
    await expect.poll(() => app.taskNamed(REPORT).stats()).toMatchObject({ waiting: 0, running: 0, dead: 0 });

    for (const [name, plan] of plans) {
      const values = sorted(ran.get(name) ?? []);
      const failed = values.filter(isBad).length;
      const counts = ended(values.length - failed, failed, plan === 'cancelled' ? SIZE - values.length : 0);
      const progress = {
        state: plan === 'cancelled' ? 'cancelled' : 'finished',
        paused: false,
        ...counts,
        total: SIZE,
      };
      const campaign = task.campaign(name);
      expect(await campaign.progress(), name).toEqual(progress);
      expect(endings.filter((ending) => ending.name === name)).toEqual([{ task: SOURCE, name, round: 1, ...progress }]);
      const notRevoked = (await resultsOf(campaign)).filter(({ state }) => state !== 'REVOKED');
      expect(notRevoked.map(({ id }) => id)).toEqual(values.map((value) => `${name}/${value}`));
    }
  },
  120_000,
);
