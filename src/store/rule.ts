import type { Definition } from '../batch/definition.js';
import type { Rates } from '../batch/rates.js';
import { UNLIMITED } from './format.js';

/** What scripts need to know of a task. Workers store it, since a caller may know only the task's name. */
export interface Rule {
  flushEvery: number;
  flushIntervalMs: number;
  flushQuietMs?: number;
  flushBytes: number;
  keyed: boolean;
  exclusive: boolean;
  acksLate: boolean;
  ignoreResult: boolean;
  maxWaiting?: number;
  rank?: number;
  rates?: Rates;
  keyRates?: Rates;
  /** The same as text, which Lua can compare. */
  keyLimit?: string;
  /** Their names. */
  sharedLimits?: string[];
}

/** A task's rule. */
export function ruleOf(task: Definition): Rule {
  const { flushEvery, flushIntervalMs, flushQuietMs, flushBytes, exclusive, acksLate, ignoreResult } = task;
  const { maxWaiting, rank, rates, keyRates, sharedLimits } = task;
  return {
    flushEvery,
    flushIntervalMs,
    flushQuietMs,
    flushBytes,
    keyed: task.groupBy !== undefined,
    exclusive,
    acksLate,
    ignoreResult,
    maxWaiting,
    rank,
    rates,
    keyRates,
    keyLimit: JSON.stringify(keyRates),
    sharedLimits: sharedLimits.length > 0 ? sharedLimits.map(({ name }) => name) : undefined,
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
