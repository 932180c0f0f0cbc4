// Libraries that most programs never need, and that would cost each of them start-up time and memory. This file is
// CommonJS because `require()` is the only synchronous way to load on first use that Node, Jest and bundlers all follow.

export = {
  luxon: (): typeof import('luxon') => require('luxon'),
  cronParser: (): typeof import('cron-parser') => require('cron-parser'),

  /** The optional peer, or null if it is not installed. */
  openTelemetry(): typeof import('@opentelemetry/api') | null {
    // A bundler lets a package be missing only if its require() is directly inside a try.
    try {
      return require('@opentelemetry/api');
    } catch {
      return null;
    }
  },

  /** The other optional peer, likewise. */
  amqplib(): typeof import('amqplib') | null {
    try {
      return require('amqplib');
    } catch {
      return null;
    }
  },
};
