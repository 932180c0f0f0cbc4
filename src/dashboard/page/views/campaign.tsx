// One campaign: how far it has got, its controls and its failures.
import type { VNode } from 'preact';
import type { CampaignView } from '../../wire.js';
import { useRead } from '../data/live.js';
import { linkTo } from '../data/route.js';
import { readOutcomes } from '../data/server.js';
import { Action, OnceButton, perform, withOutlook } from '../parts/action.js';
import { Badge, Card, Explanation, Stat, Unknown, When } from '../parts/basics.js';
import { counted, duration, figure, joined, NONE, perSecond } from '../parts/format.js';
import { healthOfCampaign } from '../parts/health.js';
import { type Outcome, report } from '../parts/notices.js';
import { ask, Subject } from '../parts/question.js';
import { Progress, percentEnded, roughly } from './campaigns.js';
import { DeadLetters } from './dead-letters.js';

/** The view of one campaign. */
export function Campaign({ task, name }: { task: string; name: string }): VNode {
  const scope = { task, campaign: name };
  const reading = useRead('campaign', scope);
  const campaign = reading.data;
  if (!campaign)
    return (
      <Card title="Campaign">
        <Unknown reading={reading} />
      </Card>
    );
  return (
    <>
      <Panel campaign={campaign} />
      <DeadLetters title="Failures" scope={scope} count={campaign.failed} canReplay={!campaign.cancelled} />
    </>
  );
}

function Panel({ campaign }: { campaign: CampaignView }): VNode {
  const { task, name, state, total, pending, failed, paused, round, priority, createdAt, endedAt, timeLeft } = campaign;
  const health = healthOfCampaign(campaign);
  const notes = [
    priority !== 'normal' && `${priority} priority`,
    round > 1 && `round ${round}`,
    state === 'open' && 'not sealed',
  ];
  return (
    <section class="card panel" aria-label="Campaign">
      <header>
        <div class="title">
          <h2>{name}</h2>
          <Badge {...health} />
          <p class="rule">
            A campaign of <a href={linkTo({ task })}>{task}</a> · started <When time={createdAt} />
            {endedAt && (
              <>
                {' '}
                · ended <When time={endedAt} />
              </>
            )}
            {joined(
              notes.map((note) => note && ` · ${note}`),
              '',
            )}
          </p>
        </div>
        <div class="actions">
          <Download campaign={campaign} />
          {!endedAt && !campaign.cancelled && (
            <>
              <Action run={() => (paused ? resume(campaign) : pause(campaign))} isPrimary={paused}>
                {paused ? 'Resume' : 'Pause'}
              </Action>
              <Action run={() => cancel(campaign)}>Cancel</Action>
            </>
          )}
        </div>
      </header>
      <Explanation tone={health.tone}>{health.explanation}</Explanation>
      <div class="progress">
        <p>
          <strong>{percentEnded(campaign)}%</strong> {figure(total - pending)} of {figure(total)}
          {state === 'open' && ' so far'}
        </p>
        <Progress campaign={campaign} />
      </div>
      <dl class="totals">
        <Stat label="Succeeded">{figure(campaign.succeeded)}</Stat>
        <Stat label="Failed" tone={failed > 0 && 'bad'}>
          {figure(failed)}
        </Stat>
        <Stat label="Revoked">{figure(campaign.revoked)}</Stat>
        <Stat label="Pending">{figure(pending)}</Stat>
        <Stat label="Pace">{health.isMoving ? perSecond(campaign.throughput) : NONE}</Stat>
        {endedAt ? (
          <Stat label="Took">{duration((Number(new Date(endedAt)) - Number(new Date(createdAt))) / 1000)}</Stat>
        ) : (
          <Stat label="Time left">{health.isMoving && timeLeft !== null ? roughly(timeLeft) : NONE}</Stat>
        )}
      </dl>
    </section>
  );
}

function pause({ task, name }: CampaignView): Promise<unknown> {
  return perform(`Pausing ${name}`, 'pause-campaign', { task, campaign: name }, (now) =>
    now.paused
      ? { text: `Paused ${name}. Running batches finish, and the task’s other requests go on.` }
      : tooLate(now),
  );
}

function resume({ task, name }: CampaignView): Promise<unknown> {
  return perform(`Resuming ${name}`, 'resume-campaign', { task, campaign: name }, (now) =>
    now.cancelled ? tooLate(now) : withOutlook(task, `Resumed ${name}.`),
  );
}

async function cancel({ task, name, pending }: CampaignView): Promise<void> {
  const body = (
    <>
      <Subject of={task}>{name}</Subject>
      <p>
        Of its {counted(pending, 'pending request')}, all that have not started end as REVOKED, and its failures can no
        longer be replayed. This cannot be undone.
      </p>
    </>
  );
  if (!(await ask({ title: 'Cancel this campaign?', body, verb: 'Cancel campaign', isDangerous: true }))) return;
  await perform(`Cancelling ${name}`, 'cancel-campaign', { task, campaign: name }, (now) => {
    if (!now.cancelled) return tooLate(now);
    return {
      text: joined([
        `Cancelled ${name}.`,
        now.pending > 0 && `${counted(now.pending, 'request')} had already started.`,
      ]),
    };
  });
}

function tooLate({ name, cancelled }: CampaignView): Outcome {
  return {
    text: `Nothing was changed: ${name} had already ${cancelled ? 'been cancelled' : 'ended'}.`,
    isWarning: true,
  };
}

function Download({ campaign: { task, name, total, pending } }: { campaign: CampaignView }): VNode {
  const save = async (): Promise<void> => {
    const href = URL.createObjectURL(await readOutcomes({ task, campaign: name }));
    Object.assign(document.createElement('a'), { href, download: `${name}.csv` }).click();
    URL.revokeObjectURL(href);
  };
  const run = (): Promise<void> => {
    const doing = `Downloading the outcomes of ${name}`;
    const text = joined([
      `Downloaded the outcomes of ${name}.`,
      pending > 0 && 'Pending requests are not in the file.',
    ]);
    return report(
      doing,
      save,
      () => ({ text }),
      ({ message }) => `${doing} failed. ${message}`,
    );
  };
  return (
    <OnceButton isDisabled={total === pending} run={run}>
      Download outcomes
    </OnceButton>
  );
}
