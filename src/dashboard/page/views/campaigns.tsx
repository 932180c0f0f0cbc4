// The list of campaigns, and the parts that their other views share with it.
import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import type { CampaignView, TaskView } from '../../wire.js';
import { useRead } from '../data/live.js';
import { linkTo } from '../data/route.js';
import { Badge, Button, Card, Empty, Search, Segments, Unknown, When } from '../parts/basics.js';
import { duration, figure, joined, perSecond } from '../parts/format.js';
import { healthOfCampaign } from '../parts/health.js';

const ENDINGS = [
  ['succeeded', 'good'],
  ['failed', 'bad'],
  ['revoked', 'calm'],
] as const;

/** A list for each task that has campaigns. */
export function Campaigns({ tasks }: { tasks: TaskView[] }): VNode {
  const owners = tasks.filter(({ campaigns }) => campaigns.total > 0);
  if (owners.length > 0)
    return (
      <>
        {owners.map((task) => (
          <CampaignsOf key={task.name} task={task} />
        ))}
      </>
    );
  return (
    <Card title="Campaigns" count={0}>
      <Empty>
        None. A campaign is a named set of one task’s requests, such as a mailing. Start one with{' '}
        <code>task.campaign(name).add()</code> or <code>sheaf enqueue --campaign</code>.
      </Empty>
    </Card>
  );
}

function CampaignsOf({ task: { name: task, campaigns } }: { task: TaskView }): VNode {
  const [onlyActive, setOnlyActive] = useState(false);
  // The cursor of each page up to this one, apart from the first.
  const [cursors, setCursors] = useState<string[]>([]);
  const reading = useRead('campaigns', { task, active: String(onlyActive), cursor: cursors.at(-1) });
  const { items, cursor } = reading.data ?? {};
  const choose = (active: boolean): void => {
    setOnlyActive(active);
    setCursors([]);
  };
  const choices: [boolean, string][] = [
    [false, `All ${figure(campaigns.total)}`],
    [true, `Not ended ${figure(campaigns.active)}`],
  ];
  const tools = (
    <>
      <Segments label="Which campaigns" choices={choices} value={onlyActive} onChange={choose} />
      <Search label="Open by name" onSearch={(campaign) => location.assign(linkTo({ task, campaign }))} />
    </>
  );
  return (
    <Card title={`Campaigns of ${task}`} kind="campaigns" tools={tools}>
      {!items && <Unknown reading={reading} />}
      {items?.length === 0 && <Empty>None here.</Empty>}
      <ul>
        {items?.map((campaign) => (
          <CampaignRow key={campaign.name} campaign={campaign} />
        ))}
      </ul>
      {(cursor || cursors.length > 0) && (
        <footer>
          <Button isDisabled={cursors.length === 0} onClick={() => setCursors(cursors.slice(0, -1))}>
            Newer
          </Button>
          <Button isDisabled={!cursor} onClick={() => cursor && setCursors([...cursors, cursor])}>
            Older
          </Button>
          Page {figure(cursors.length + 1)}
        </footer>
      )}
    </Card>
  );
}

/** A campaign in a list. It takes one line where there is room, and three where there is not. */
export function CampaignRow({ campaign, namesTask }: { campaign: CampaignView; namesTask?: boolean }): VNode {
  const { task, name, total, pending, failed, revoked, endedAt, throughput, timeLeft } = campaign;
  const health = healthOfCampaign(campaign);
  const pace = health.isMoving &&
    throughput > 0 && [perSecond(throughput), timeLeft !== null && `${roughly(timeLeft)} left`];
  return (
    <li class="campaign-row">
      <a href={linkTo({ task, campaign: name })}>
        {name}
        {namesTask && <small>{task}</small>}
      </a>
      <Badge {...health} />
      <Progress campaign={campaign} />
      <p class="done">
        {figure(total - pending)} of {figure(total)}
        {failed > 0 && <strong>{figure(failed)} failed</strong>}
        {revoked > 0 && <span>{figure(revoked)} revoked</span>}
      </p>
      <p class="pace">{endedAt ? <When time={endedAt} /> : joined(pace || [], ' · ')}</p>
    </li>
  );
}

/** A bar with a part for each way in which requests have ended. */
export function Progress({ campaign }: { campaign: CampaignView }): VNode {
  return (
    <div class="shares" role="progressbar" aria-label="Progress" aria-valuenow={percentEnded(campaign)}>
      {ENDINGS.filter(([count]) => campaign[count] > 0).map(([count, tone]) => (
        <span key={count} data-tone={tone} style={{ flexGrow: campaign[count] }} />
      ))}
      {campaign.pending > 0 && <span key="pending" style={{ flexGrow: campaign.pending }} />}
    </div>
  );
}

/** The percentage of requests that have ended. It rounds down, so 100 means that nothing is pending. */
export function percentEnded({ total, pending, endedAt }: CampaignView): number {
  if (total === 0) return endedAt ? 100 : 0;
  return Math.floor((100 * (total - pending)) / total);
}

/** An estimate in seconds, with no more precision than it has. */
export function roughly(seconds: number): string {
  const step = seconds < 120 ? 1 : 60;
  return duration(Math.ceil(seconds / step) * step);
}
