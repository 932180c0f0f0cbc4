import type { Check } from './check.js';

const PRIORITIES = ['high', 'normal', 'low'] as const;

/** `'high'`, `'normal'` or `'low'`. A batch is filled from the highest priority first. */
export type Priority = (typeof PRIORITIES)[number];

/** A priority is stored as its rank, and a lower rank goes first. */
export const [HIGH, NORMAL, LOW] = [1, 2, 3];

/** Accepts a priority, and gives its rank. */
export const priorityRank: Check<number> = (value, refuse) =>
  PRIORITIES.indexOf(value as Priority) + 1 || refuse('"high", "normal" or "low"');

/** The priority of a rank. */
export function priorityOf(rank: number): Priority {
  return PRIORITIES[rank - 1] as Priority;
}
