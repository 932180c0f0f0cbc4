import type { Definition, Limit } from '../batch/definition.js';
import { UNLIMITED } from './format.js';

/** What scripts need to know of a task. Workers store it, since a caller may know only the task's name. */
export interface Rule {
  flushEvery: number;
  flushIntervalMs: number;
  flushBytes: number;
  keyed: boolean;
  exclusive: boolean;
  acksLate: boolean;
  ignoreResult: boolean;
  maxWaiting?: number;
  rank?: number;
  requestLimit?: Limit;
  batchLimit?: Limit;
}

/** A task's rule. */
export function ruleOf(task: Definition): Rule {
  const { flushEvery, flushIntervalMs, flushBytes, exclusive, acksLate, ignoreResult, maxWaiting, rank } = task;
  const { requests: requestLimit, batches: batchLimit } = task.rateLimit ?? {};
  const keyed = task.groupBy !== undefined;
  return {
    flushEvery,
    flushIntervalMs,
    flushBytes,
    keyed,
    exclusive,
    acksLate,
    ignoreResult,
    maxWaiting,
    rank,
    requestLimit,
    batchLimit,
  };
}

/** The stored form of a rule. */
export function encodeRule(rule: Rule): string {
  return JSON.stringify({ ...rule, flushEvery: Math.min(rule.flushEvery, UNLIMITED) });
}

/** Reads a stored rule. There is none until a worker has served the task. */
export function parseRule(text: string): Rule | undefined {
  if (text === '') return undefined;
  const rule: Rule = JSON.parse(text);
  return rule.flushEvery === UNLIMITED ? { ...rule, flushEvery: Infinity } : rule;
}
