import { Pump } from '../batch/pump.js';
import type { ServiceContext } from '../worker/worker.js';
import { asName, isFields, listOf } from './fields.js';
import { readBody } from './message.js';
import { revokeAll } from './scripts.js';
import type { Received } from './transport.js';

const IDS_PER_CALL = 250;

/** Applies the revokes that Python broadcasts. A revoke names no task, so each of the app's tasks is given it. */
export class Revokes {
  readonly #pump: Pump;
  /** The ids that Redis does not have yet. */
  #pending: string[] = [];

  constructor(
    private readonly context: ServiceContext,
    private readonly taskNames: () => string[],
  ) {
    this.#pump = new Pump(() => this.#step(), context.onError);
  }

  hear(received: Received): void {
    for (const id of revokedIn(received)) this.#pending.push(id);
    this.#pump.wake();
  }

  stop(): Promise<void> {
    return this.#pump.stop();
  }

  async #step(): Promise<number> {
    const { broker } = this.context;
    const ids = this.#pending.slice(0, IDS_PER_CALL);
    if (ids.length === 0) return Infinity;
    const args = { resultMs: broker.settings.resultExpiresMs, ids };
    await Promise.all(this.taskNames().map((name) => broker.store(name).run(revokeAll, args)));
    this.#pending.splice(0, ids.length);
    return 0;
  }
}

/** The ids that a broadcast revokes. It gives none for another command, for named workers, or if it is unreadable. */
function revokedIn(received: Received): string[] {
  try {
    const { method, arguments: given, destination, pattern } = JSON.parse(readBody(received.unwrap()));
    if (method !== 'revoke' || !isFields(given) || listOf(destination).length > 0 || pattern) return [];
    return listOf(given.task_id).flatMap((id) => asName(id) ?? []);
  } catch {
    return [];
  }
}
