import type { Definition } from '../../batch/definition.js';
import { aboutTask, OptionError } from '../../batch/errors.js';
import { expired, type Outcome } from '../../batch/outcome.js';
import type { CampaignAction, CampaignSpec } from '../../store/campaigns.js';
import type { Prepared } from '../call.js';
import type { Sent } from '../producer.js';
import type { LocalCampaign } from './campaigns.js';
import { runHere } from './run-here.js';
import { type LocalRequest, LocalTransport } from './transport.js';

/** Runs each request at once, in a batch of one, unless its campaign is paused. */
export class EagerTransport extends LocalTransport {
  override async send(requests: readonly Prepared[], maxWaiting: unknown, campaign?: CampaignSpec): Promise<Sent> {
    if (!this.host.find()?.handler) {
      throw new OptionError(`${aboutTask(this.host.taskName)} has no handler here, and an eager app needs one.`);
    }
    return super.send(requests, maxWaiting, campaign);
  }

  async onArrival(requests: readonly LocalRequest[]): Promise<void> {
    for (const request of requests) {
      if (request.stage === 'waiting' && !request.campaign?.paused) await this.host.pending.track(this.#run(request));
    }
  }

  async onSteer(campaign: LocalCampaign, action: CampaignAction): Promise<void> {
    if (action === 'resume') await this.onArrival([...campaign.unended]);
  }

  async explainWait(id: string): Promise<string> {
    const { results } = await this.read([id]);
    return results[0]?.stage === 'waiting' ? 'It waits in its campaign.' : 'It is running.';
  }

  async #run(request: LocalRequest): Promise<void> {
    const task = this.host.find() as Definition;
    while (!request.result) {
      request.stage = 'running';
      const { envelope } = request;
      const [outcome] = envelope.hasExpired(Date.now())
        ? [expired()]
        : await runHere(task, [envelope], this.host.logger);
      await this.settle(request, outcome as Outcome);
    }
  }
}
