import { setTimeout as sleep } from 'node:timers/promises';
import { connect } from 'amqplib';
import { startRabbit } from '../scripts/rabbitmq-server.js';
import { currentBuild } from './builds.js';
import { celeryCall } from './celery.js';
import { inCalls, type Load, makePayloads, nowMs } from './load.js';
import type { Rig, Team } from './rig.js';
import { type Experiment, measureInRounds } from './rounds.js';
import { note, type Row, type Sample, type Settings } from './row.js';
import { drain } from './trials.js';

/**
 * Drains a classic queue of persistent messages as Celery writes them. Sheaf also stores and runs each, and keeps no
 * result. Each contender has one process, which connects before the clock starts.
 */
export async function measureRabbit(rig: Rig, settings: Settings): Promise<Row[]> {
  const { batchSize, payloadBytes } = settings;
  const node = await startRabbit();
  const connection = await connect(node.url);
  const channel = await connection.createConfirmChannel();

  const run = async (team: Team, share: number, changes: Partial<Load> = {}): Promise<Sample[]> => {
    const count = Math.ceil((settings.count * share) / batchSize) * batchSize;
    await rig.redis.flushdb();
    await channel.deleteQueue('celery');
    // The backlog is held back by an idle consumer, since this queue serves only its first.
    await channel.assertQueue('celery', { arguments: { 'x-single-active-consumer': true } });
    const holder = await connection.createChannel();
    await holder.prefetch(1);
    await holder.consume('celery', () => {});
    const feed = async (): Promise<number> => {
      while ((await channel.checkQueue('celery')).consumerCount < 2) await sleep(10);
      const startedAtMs = nowMs();
      await holder.close();
      return startedAtMs;
    };
    await inCalls(makePayloads(0, count, payloadBytes), (payloads) => {
      for (const { id, body, headers } of payloads.map((payload) => celeryCall(payload, false))) {
        const json = { contentType: 'application/json', contentEncoding: 'utf-8' };
        channel.sendToQueue('celery', body, {
          ...json,
          headers,
          correlationId: id,
          replyTo: id,
          priority: 0,
          persistent: true,
        });
      }
      return channel.waitForConfirms();
    });
    const load = { url: rig.url, rabbitUrl: node.url, celery: true, count, batchSize, payloadBytes, results: false };
    const { value, redisUs } = await drain(rig, team, { ...load, ...changes }, { feed });
    return [{ value, redisUs }];
  };

  try {
    const [sheaf, bare] = [rig.team(currentBuild, 1), rig.team('amqplib', 1)];
    note('warming up');
    for (const team of [sheaf, bare]) await run(team, 0.05);
    const experiment = (name: string, ackEvery: number): Experiment => ({
      rows: [{ name, unit: 'requests/s' }],
      runners: { sheaf: () => run(sheaf, 0.25), amqplib: () => run(bare, 0.25, { ackEvery }) },
    });
    const experiments = [
      experiment('drain from RabbitMQ', 1),
      experiment('the same, beside one acknowledgement for 500', 500),
    ];
    return await measureInRounds(experiments, settings);
  } finally {
    await connection.close();
    await node.stop();
  }
}
