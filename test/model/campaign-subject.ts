// The real campaigns of one seed's task. It acts and reads through the public API, and speaks in the model's terms.
import { type Campaign, CampaignError, type CampaignProgress, type TaskClient } from 'sheaf';
import { type Action, type Added, REFUSED } from './campaigns.js';
import { type Args, describe, ownIdOf, type RealCall, toSeconds } from './real.js';
import type { Call, Callback, CampaignOptions, Peek } from './terms.js';

/** The task that every campaign with an `onEnd` calls. */
export const CALLBACK_TASK = 'callback';

export class CampaignSubject {
  /** Every name that a step has used. */
  readonly names = new Set<string>();
  /** Every call of `onEnd` that has run. */
  readonly callbacks: Callback[] = [];
  /** The model's id for each call whose id Sheaf makes, by its serial. `add()` does not give the real one. */
  readonly #madeIds = new Map<number, string>();

  /** @param ids The real id for each of the model's. This adds those of campaigns, as they become known. */
  constructor(
    private readonly task: TaskClient<Args>,
    private readonly ids: Map<string, string>,
    private readonly toReal: (call: Call) => RealCall,
  ) {}

  async add(name: string, options: CampaignOptions, calls: Call[]): Promise<Added> {
    for (const call of calls) {
      const ownId = ownIdOf(call);
      if (ownId) this.ids.set(call.id, `${encodeURIComponent(name)}/${ownId}`);
      else this.#madeIds.set(call.serial, call.id);
    }
    try {
      return { ...(await this.#handle(name, options).add(calls, this.toReal)), isRefused: false };
    } catch (error) {
      if (!(error instanceof CampaignError)) throw error;
      return { ...(error as CampaignError & { sent: Added }).sent, isRefused: true };
    }
  }

  steer(name: string, options: CampaignOptions, action: Action): Promise<string> {
    const steering = this.#handle(name, options)[action]();
    return steering.then(() => 'done', refused);
  }

  /** Call it with each request that a handler sees. */
  learnId(serial: number, realId: string): void {
    const id = this.#madeIds.get(serial);
    if (id) this.ids.set(id, realId);
  }

  progress(name: string): Promise<CampaignProgress | typeof REFUSED> {
    return this.task.campaign(name).progress().catch(refused);
  }

  /** Gives each result with its real id. */
  async results(name: string): Promise<[id: string, Peek][] | typeof REFUSED> {
    const results: [string, Peek][] = [];
    try {
      for await (const { id, state, value, error } of this.task.campaign(name).results()) {
        results.push([id, { state, value, error: error && describe(error) }]);
      }
    } catch (error) {
      return refused(error);
    }
    return results;
  }

  #handle(name: string, { owner, priority, abandonDays }: CampaignOptions): Campaign<Args> {
    this.names.add(name);
    const onEnd = owner === undefined ? undefined : { task: CALLBACK_TASK, args: [owner] };
    return this.task.campaign(name, { onEnd, priority, abandonAfter: toSeconds(abandonDays) });
  }
}

function refused(error: unknown): typeof REFUSED {
  if (error instanceof CampaignError) return REFUSED;
  throw error;
}
