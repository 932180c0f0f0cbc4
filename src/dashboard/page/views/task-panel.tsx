// The chosen task: its buffer, its last hour and its controls.
import { signal } from '@preact/signals';
import type { VNode } from 'preact';
import type { Actions, HistoryView, RuleView, TaskView } from '../../wire.js';
import { type Reading, useRead } from '../data/live.js';
import { Action, perform, withOutlook } from '../parts/action.js';
import { Badge, Explanation, Meter, Segments, Shares, Stat, Unknown } from '../parts/basics.js';
import { counted, duration, exactDuration, figure, joined, NONE, percent } from '../parts/format.js';
import { bufferShare, healthOf, isPlain, nextFlush, obstacleOf } from '../parts/health.js';
import type { Outcome } from '../parts/notices.js';
import { Charts } from './charts.js';

const TRIGGERS = ['count', 'interval', 'bytes', 'quiet', 'manual'] as const;
const RANGES = [5, 15, 60].map((minutes): [number, string] => [minutes, duration(minutes * 60)]);
const HISTORY_POLL_MS = 5_000;

/** How far back the charts go. It outlasts the choice of a task. */
const minutes = signal(60);

/** The panel of one task. */
export function TaskPanel({ task }: { task: TaskView }): VNode {
  const { name, paused, oldestWaiting } = task;
  const history = useRead('history', { task: name, minutes: String(minutes.value) }, HISTORY_POLL_MS);
  const health = healthOf(task);
  const setRange = (chosen: number): void => {
    minutes.value = chosen;
  };
  return (
    <section class="card panel" aria-label="Chosen task">
      <header>
        <div class="title">
          <h2>{name}</h2>
          <Badge {...health} />
          <p class="rule">{describeRule(task.rule)}</p>
        </div>
        <div class="actions">
          <Segments label="Range of the charts" choices={RANGES} value={minutes.value} onChange={setRange} />
          <Action run={() => flush(name)}>Flush now</Action>
          <Action run={() => (paused ? resume(name) : pause(name))} isPrimary={paused}>
            {paused ? 'Resume' : 'Pause'}
          </Action>
        </div>
      </header>
      <Explanation tone={health.tone}>{health.explanation}</Explanation>
      <div class="now">
        <Buffer task={task} />
        <dl class="counts">
          <Stat label="Oldest">{oldestWaiting === null ? NONE : duration(oldestWaiting)}</Stat>
          <Stat label="Delayed">{figure(task.delayed)}</Stat>
          <Stat label="Running">{figure(task.running)}</Stat>
          <Stat label="Workers">{figure(task.workers)}</Stat>
        </dl>
        <Triggers history={history} />
      </div>
      <Charts task={task} history={history.data} />
    </section>
  );
}

/** How full a task's buffer is, if a count flushes it. */
export function BufferMeter({ task }: { task: TaskView }): VNode | null {
  const share = bufferShare(task);
  if (share === null || isPlain(task)) return null;
  return <Meter label="Buffer" share={share} tone={obstacleOf(task) ? 'calm' : 'busy'} />;
}

function flush(task: string): Promise<unknown> {
  const describe = ({ waiting, pausedWaiting }: Actions['flush']): Outcome => {
    if (waiting === 0) return { text: `Nothing was waiting in ${task}, so nothing was flushed.`, isWarning: true };
    if (waiting === pausedWaiting) {
      return { text: `All that waits in ${task} is in paused campaigns, so nothing starts.`, isWarning: true };
    }
    const due = waiting - pausedWaiting;
    return withOutlook(task, `${counted(due, 'request')} of ${task} ${due === 1 ? 'is' : 'are'} due now.`);
  };
  return perform(`Flushing ${task}`, 'flush', { task }, describe);
}

function pause(task: string): Promise<unknown> {
  const text = `Paused ${task}. Running batches finish, and requests are still accepted.`;
  return perform(`Pausing ${task}`, 'pause', { task }, () => ({ text }));
}

function resume(task: string): Promise<unknown> {
  return perform(`Resuming ${task}`, 'resume', { task }, () => withOutlook(task, `Resumed ${task}.`));
}

function describeRule(rule: RuleView | null): string {
  if (!rule) return 'Its flush rule is not known until a worker has served it.';
  const { flushEvery, flushInterval, flushQuiet, rateLimit, keyLimit, sharedLimits = [], maxWaiting } = rule;
  const atCount = flushEvery === null ? '' : `at ${counted(flushEvery, 'request')} or `;
  const rates = (given: RuleView['keyLimit']): string =>
    joined([given?.requests?.replaceAll('/', ' requests/'), given?.batches?.replaceAll('/', ' batches/')], ', ');
  const parts = [
    flushEvery === 1 ? 'Runs each request alone' : `Flushes ${atCount}after ${exactDuration(flushInterval)}`,
    flushQuiet && `or after ${exactDuration(flushQuiet)} of quiet`,
    rule.keyed && 'a buffer for each key',
    rule.exclusive && 'exclusive',
    rule.acksLate && 'acksLate',
    rule.priority && `${rule.priority} priority`,
    rateLimit && `up to ${rates(rateLimit)}`,
    keyLimit && `each key up to ${rates(keyLimit)}`,
    ...sharedLimits.map((name) => `shares the limit ${name}`),
    maxWaiting !== null && `holds ${figure(maxWaiting)} at most`,
  ];
  return joined(parts, ' · ');
}

function Buffer({ task }: { task: TaskView }): VNode {
  const when = nextFlush(task);
  return (
    <section class="buffer" aria-label="Buffer">
      <h3>Buffer</h3>
      <p>
        <span>
          <strong>{figure(task.waiting - task.pausedWaiting)}</strong> {measureOf(task)}
        </span>
        {when !== NONE && !isPlain(task) && <span class="when">Flush {when}</span>}
      </p>
      <BufferMeter task={task} />
    </section>
  );
}

function measureOf(task: TaskView): string {
  const { keys, rule } = task;
  const share = bufferShare(task) ?? 0;
  if (rule?.keyed && keys > 0) return `under ${counted(keys, 'key')}`;
  if (!rule?.flushEvery || rule.keyed || isPlain(task)) return 'waiting';
  return share > 1 ? `in ${counted(Math.ceil(share), 'batch', 'batches')}` : `of ${figure(rule.flushEvery)}`;
}

function Triggers({ history }: { history: Reading<HistoryView> }): VNode {
  const all = TRIGGERS.map((name) => ({ name, count: history.data?.triggers[name] ?? 0 }));
  const used = all.filter(({ count }) => count > 0);
  const total = used.reduce((sum, { count }) => sum + count, 0);
  return (
    <section class="triggers" aria-label="Flushed by">
      <h3>Flushed by{total > 0 && <span>{counted(total, 'batch', 'batches')}</span>}</h3>
      {!history.data && <Unknown reading={history} />}
      {history.data && total === 0 && <p class="empty">No batch in this range</p>}
      {total > 0 && (
        <ul class="legend">
          {used.map(({ name, count }) => (
            <li key={name} class={`by-${name}`} title={counted(count, 'batch', 'batches')}>
              {name} <strong>{count / total < 0.005 ? '<1%' : percent(count / total)}</strong>
            </li>
          ))}
        </ul>
      )}
      <Shares parts={used} />
    </section>
  );
}
