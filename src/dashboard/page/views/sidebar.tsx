// What stands beside every view: campaigns, limits, workers and schedules.
import type { VNode } from 'preact';
import type { LimitView, Overview, ScheduleView, TaskView, Time, WindowView, WorkerView } from '../../wire.js';
import { secondsUntil } from '../data/live.js';
import { linkTo, route, viewOf } from '../data/route.js';
import { Card, Empty, Meter, When } from '../parts/basics.js';
import {
  abridged,
  clock,
  counted,
  duration,
  exactDuration,
  figure,
  joined,
  moment,
  percent,
  spellKey,
} from '../parts/format.js';
import { restLabel } from '../parts/health.js';
import { CampaignRow } from './campaigns.js';

const UNREADABLE = 'They cannot be read.';

/** The sidebar. */
export function Sidebar({ overview }: { overview: Overview }): VNode {
  const { tasks, campaigns, workers, schedules } = overview;
  const activeCount = tasks.reduce((sum, task) => sum + task.campaigns.active, 0);
  return (
    <aside>
      {campaigns.length > 0 && viewOf(route.value) !== 'campaigns' && (
        <Card
          title="Campaigns"
          kind="campaigns"
          count={`${figure(activeCount)} not ended`}
          tools={<a href={linkTo({ view: 'campaigns' })}>All</a>}
        >
          <ul>
            {campaigns.map((campaign) => (
              <CampaignRow key={`${campaign.task}\n${campaign.name}`} campaign={campaign} namesTask />
            ))}
          </ul>
        </Card>
      )}
      <Limits limits={overview.limits} tasks={tasks} />
      <Card title="Workers" count={workers.length}>
        <ul class="entries">
          {workers.map((worker) => (
            <Worker key={worker.id} worker={worker} />
          ))}
        </ul>
        {workers.length === 0 && <Empty>No worker is running.</Empty>}
      </Card>
      <Card title="Schedules" count={schedules?.hasMore ? `next ${schedules.items.length}` : schedules?.items.length}>
        <ul class="entries">
          {schedules?.items.map((schedule) => (
            <Schedule key={`${schedule.stored} ${schedule.task}\n${schedule.name}`} schedule={schedule} />
          ))}
        </ul>
        {!schedules?.items.length && <Empty>{schedules ? 'No schedules.' : UNREADABLE}</Empty>}
      </Card>
    </aside>
  );
}

function Limits({ limits, tasks }: { limits: LimitView[] | null; tasks: TaskView[] }): VNode {
  const limited = tasks.filter(
    ({ windows, resting, restingKeys }) => windows.length > 0 || restingKeys.count > 0 || resting?.limit === null,
  );
  return (
    <Card title="Limits">
      <ul class="entries">
        {limits?.map((limit) => (
          <SharedLimit key={`shared ${limit.name}`} limit={limit} tasks={tasks} />
        ))}
        {limited.map((task) => (
          <TaskLimits key={`task ${task.name}`} task={task} />
        ))}
      </ul>
      {!limits && <Empty>{UNREADABLE}</Empty>}
      {limits?.length === 0 && limited.length === 0 && <Empty>No rate is limited, and nothing rests.</Empty>}
    </Card>
  );
}

function SharedLimit({ limit, tasks }: { limit: LimitView; tasks: TaskView[] }): VNode {
  const { name, windows, reserve, overridden, throttledUntil } = limit;
  return (
    <li>
      <p>
        <strong>{name}</strong>
        <span>{joined(['shared', overridden && 'overridden'], ', ')}</span>
      </p>
      <Windows windows={windows} />
      {reserve > 0 && <small>{percent(reserve)} is kept for high priority</small>}
      {throttledUntil && <Rest who="Throttled" until={throttledUntil} />}
      {!throttledUntil &&
        tasks.map(
          ({ name: task, resting }) =>
            resting?.limit === name && <Rest key={task} who={`${task} waits`} until={resting.until} />,
        )}
    </li>
  );
}

function TaskLimits({ task: { name, windows, resting, restingKeys } }: { task: TaskView }): VNode {
  return (
    <li>
      <p>
        <a href={linkTo({ task: name })}>
          <strong>{name}</strong>
        </a>
        <span>task</span>
      </p>
      <Windows windows={windows} />
      {resting?.limit === null && <Rest who={restLabel(resting.reason)} until={resting.until} />}
      {restingKeys.first.map(({ key, reason, until }) => (
        <Rest key={key} who={`${abridged(spellKey(key), 40)} is ${restLabel(reason).toLowerCase()}`} until={until} />
      ))}
      {restingKeys.count > 0 && <small>{counted(restingKeys.count, 'key')} resting</small>}
    </li>
  );
}

function Windows({ windows }: { windows: WindowView[] }): VNode {
  return (
    <>
      {windows.map(({ of, rate, count, used, freeAt }) => (
        <div key={of + rate} class="window" title={freeAt ? `More is free at ${moment(freeAt)}` : undefined}>
          <small>
            {figure(used)} of {figure(count)} {of}/{rate.split('/')[1]}
          </small>
          <Meter label={`${rate} ${of}`} share={used / count} tone={used >= count ? 'warn' : 'busy'} />
        </div>
      ))}
    </>
  );
}

function Rest({ who, until }: { who: string; until: Time }): VNode | null {
  // A rest this short comes and goes with every batch, and is over before anyone could read the line.
  if (secondsUntil(until) < 2) return null;
  return (
    <small class="rest">
      {who} until {secondsUntil(until) < 43_200 ? clock(until) : moment(until)}
    </small>
  );
}

function Worker({ worker: { id, hostname, pid, concurrency, startedAt, tasks } }: { worker: WorkerView }): VNode {
  return (
    <li>
      <p>
        <strong title={id}>{hostname}</strong>
        <span>up {duration(-secondsUntil(startedAt))}</span>
      </p>
      <small title={tasks.join('\n')}>
        pid {pid} · concurrency {concurrency} · {tasks.length > 1 ? counted(tasks.length, 'task') : tasks[0]}
      </small>
    </li>
  );
}

function Schedule({ schedule }: { schedule: ScheduleView }): VNode {
  const { name, task, action, cron, every, timezone, nextRun, lastRun, stored, skipped, lastSkip } = schedule;
  return (
    <li>
      <p>
        <strong>{name}</strong>
        <span>
          {secondsUntil(nextRun) < -1 && 'due '}
          <When time={nextRun} />
        </span>
      </p>
      <small>
        {action === 'flush' ? 'Flushes' : 'Calls'} <a href={linkTo({ task })}>{task}</a>
        {lastRun && (
          <>
            , last <When time={lastRun} />
          </>
        )}
      </small>
      <small>
        {cron === null ? (
          `Every ${exactDuration(every ?? 0)}`
        ) : (
          <>
            <code>{cron}</code> · {timezone}
          </>
        )}
        {stored && ' · saved'}
      </small>
      {lastSkip && (
        <small class="rest">
          Skipped {counted(skipped, 'tick')}, last <When time={lastSkip} />
        </small>
      )}
    </li>
  );
}
