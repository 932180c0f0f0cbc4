// What a task has waiting: by priority, and under its largest or oldest keys.
import type { VNode } from 'preact';
import { useState } from 'preact/hooks';
import type { KeyView, TaskView } from '../../wire.js';
import { secondsUntil, useRead } from '../data/live.js';
import { linkTo } from '../data/route.js';
import { Action, perform, withOutlook } from '../parts/action.js';
import { Badge, Card, Segments, Shares, Unknown } from '../parts/basics.js';
import { abridged, counted, duration, figure, spellKey } from '../parts/format.js';
import { ask, Subject } from '../parts/question.js';
import { useSteadyOrder } from '../parts/steady.js';

type Order = 'largestKeys' | 'oldestKeys';

const PRIORITIES = ['high', 'normal', 'low'] as const;
const MOST_KEYS = 10;
const ORDERS: [Order, string][] = [
  ['largestKeys', 'Largest keys'],
  ['oldestKeys', 'Oldest keys'],
];

/** The card of one task. */
export function Waiting({ task }: { task: TaskView }): VNode {
  const [order, setOrder] = useState<Order>('largestKeys');
  const reading = useRead('backlog', { task: task.name });
  const { data } = reading;
  const tools = (task.rule?.keyed || task.keys > 0) && (
    <Segments label="Which keys" choices={ORDERS} value={order} onChange={setOrder} />
  );
  const total = data && PRIORITIES.reduce((sum, priority) => sum + data.priorities[priority], 0);
  return (
    <Card title="Waiting" kind="backlog" count={total} tools={tools}>
      {!data && <Unknown reading={reading} />}
      {data && (
        <div class="priorities">
          <ul class="legend" aria-label="By priority">
            {PRIORITIES.map((priority) => (
              <li key={priority} class={`by-${priority}`}>
                {priority} <strong>{figure(data.priorities[priority])}</strong>
              </li>
            ))}
          </ul>
          <Shares parts={PRIORITIES.map((name) => ({ name, count: data.priorities[name] }))} />
          {task.pausedWaiting > 0 && (
            <a href={linkTo({ view: 'campaigns' })}>{figure(task.pausedWaiting)} in paused campaigns</a>
          )}
        </div>
      )}
      {data && data[order].length > 0 && <Keys key={order} task={task} keys={data[order]} />}
    </Card>
  );
}

function Keys({ task, keys }: { task: TaskView; keys: KeyView[] }): VNode {
  // The order holds while the pointer is on the list, so that a row stays where it was aimed at.
  const [isPointedAt, setPointedAt] = useState(false);
  const rows = useSteadyOrder(keys, ({ key }) => key, isPointedAt);
  return (
    <>
      <ul class="keys" onPointerEnter={() => setPointedAt(true)} onPointerLeave={() => setPointedAt(false)}>
        {rows.map((row) => (
          <li key={row.key} class="row">
            <p class="name">
              <code title={spellKey(row.key)}>{abridged(spellKey(row.key))}</code>
              {row.priority !== 'normal' && (
                <Badge tone={row.priority === 'high' ? 'busy' : 'calm'} label={row.priority} />
              )}
              {row.restingUntil && <Badge tone="warn" label={`Rests ${duration(secondsUntil(row.restingUntil))}`} />}
            </p>
            <p class="figures">
              <span>
                <strong>{figure(row.waiting)}</strong> waiting
              </span>
              <span>oldest {duration(row.oldestWaiting)}</span>
            </p>
            <div class="actions">
              <Action run={() => flushKey(task.name, row)}>Flush</Action>
              <Action run={() => purgeKey(task.name, row)}>Purge</Action>
            </div>
          </li>
        ))}
      </ul>
      {task.keys > MOST_KEYS && (
        <footer>
          Showing {figure(keys.length)} of {counted(task.keys, 'key')}
        </footer>
      )}
    </>
  );
}

// Even a flush asks first and names its key, because another row may have moved under the pointer.
async function flushKey(task: string, { key, restingUntil }: KeyView): Promise<void> {
  const name = abridged(spellKey(key));
  const body = (
    <>
      <Subject of={task}>{spellKey(key)}</Subject>
      <p>What waits under it becomes due, whatever the flush rule says.</p>
    </>
  );
  if (!(await ask({ title: 'Flush this key?', body, verb: 'Flush' }))) return;
  const due = `Whatever waits under ${name} is due now.`;
  await perform(`Flushing ${name}`, 'flush-key', { task, key: JSON.stringify(key) }, () => {
    const rest = restingUntil ? secondsUntil(restingUntil) : 0;
    return rest > 0
      ? { text: `${due} The key rests, so nothing starts for ${duration(rest)}.`, isWarning: true }
      : withOutlook(task, due);
  });
}

async function purgeKey(task: string, { key }: KeyView): Promise<void> {
  const name = abridged(spellKey(key));
  const effect =
    'All its requests that are waiting or delayed end as REVOKED, in campaigns too. This cannot be undone.';
  const body = (
    <>
      <Subject of={task}>{spellKey(key)}</Subject>
      <p>{effect}</p>
    </>
  );
  if (!(await ask({ title: 'Purge this key?', body, verb: 'Purge', isDangerous: true }))) return;
  await perform(`Purging ${name}`, 'purge-key', { task, key: JSON.stringify(key) }, ({ purged }) => {
    if (purged > 0) return { text: `Purged ${counted(purged, 'waiting request')} under ${name}.` };
    return {
      text: `Nothing was waiting under ${name} any more. Its requests may have started.`,
      isWarning: true,
    };
  });
}
