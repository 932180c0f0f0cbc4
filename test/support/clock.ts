import type { Redis } from 'ioredis';

/**
 * Makes every script of one task see Redis's time plus `shiftMs`. The workers' timers are real, so it wakes them too.
 * @param base The start of the task's keys, as in `sheaf:{send-email}:`.
 */
export async function setClock(client: Redis, base: string, shiftMs: number): Promise<void> {
  await client.hset(`${base}meta`, 'clockShiftMs', Math.round(shiftMs));
  for (const worker of await client.zrange(`${base}leases`, 0, '-1')) await client.publish(`${base}wake:${worker}`, '');
}
