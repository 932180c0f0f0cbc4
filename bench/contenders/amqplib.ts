import { connect } from 'amqplib';
import type { Contender } from '../load.js';

// The least that a consumer of RabbitMQ can do. It reads no body and stores nothing.

// The most that Sheaf asks for.
const PREFETCH = 2_000;

export const amqplib: Contender = {
  producer: () => Promise.reject(new Error('the amqplib contender only consumes')),

  async consumer({ rabbitUrl = '', count, ackEvery = 1 }, handle, onStored) {
    const connection = await connect(rabbitUrl, { noDelay: true });
    const channel = await connection.createChannel();
    await channel.prefetch(PREFETCH);
    let [received, acked] = [0, 0];
    await channel.consume('celery', (message) => {
      handle({ n: received++, text: '' });
      if (!message || (received % ackEvery > 0 && received < count)) return;
      channel.ack(message, ackEvery > 1);
      onStored(received - acked);
      acked = received;
    });
    return { go: async () => {}, close: () => connection.close() };
  },
};
