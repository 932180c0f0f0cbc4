// The first view: the totals, a row for each task, and the chosen task.
import type { ComponentChildren, VNode } from 'preact';
import { useLayoutEffect, useRef, useState } from 'preact/hooks';
import type { Overview, TaskView } from '../../wire.js';
import { linkTo, route } from '../data/route.js';
import { Badge, Button, Card, Empty, Stat, Tally } from '../parts/basics.js';
import { duration, figure, folded, NONE, percent, shortFigure } from '../parts/format.js';
import { healthOf, isPlain, isTroubled, nextFlush } from '../parts/health.js';
import { DeadLetters } from './dead-letters.js';
import { BufferMeter, TaskPanel } from './task-panel.js';
import { Waiting } from './waiting.js';

// Each column has a class, by which narrow screens leave it out.
const COLUMNS: [name: string, heading: string, cell: (task: TaskView) => ComponentChildren][] = [
  ['state', 'State', (task) => <Badge {...healthOf(task)} />],
  ['buffer', 'Next flush', bufferCell],
  ['waiting', 'Waiting', (task) => count(task.waiting)],
  ['oldest', 'Oldest', (task) => (task.oldestWaiting === null ? faint(NONE) : duration(task.oldestWaiting))],
  ['delayed', 'Delayed', (task) => count(task.delayed)],
  ['running', 'Running', (task) => count(task.running)],
  ['pace', 'Done/s', (task) => count(task.throughput)],
  ['fill', 'Fill', (task) => (task.batchFill === null || isPlain(task) ? faint(NONE) : percent(task.batchFill))],
  ['dead', 'Dead', (task) => (task.dead > 0 ? <strong>{count(task.dead)}</strong> : count(0))],
];

/** Shows the task that the address names. With none named, it stays with the one that it showed, or takes the first. */
export function Tasks({ overview }: { overview: Overview }): VNode {
  const shown = useRef<string | undefined>(undefined);
  shown.current = route.value.task ?? shown.current ?? overview.tasks[0]?.name;
  const name = shown.current;
  const task = overview.tasks.find((task) => task.name === name);
  const unreadable = overview.unreadable.find((task) => task.name === name);
  return (
    <>
      <Totals tasks={overview.tasks} />
      <TaskTable overview={overview} chosen={name} />
      {task && <TaskPanel key={`panel ${name}`} task={task} />}
      {task && <Waiting key={`waiting ${name}`} task={task} />}
      {task && (
        <DeadLetters key={`letters ${name}`} title="Dead letters" scope={{ task: task.name }} count={task.dead} />
      )}
      {name !== undefined && !task && (
        <Card title="Chosen task">
          <Empty>{unreadable?.reason ?? `No task is named “${name}”.`}</Empty>
        </Card>
      )}
    </>
  );
}

function Totals({ tasks }: { tasks: TaskView[] }): VNode {
  const sum = (field: 'throughput' | 'waiting' | 'delayed' | 'running' | 'dead'): number =>
    tasks.reduce((total, task) => total + task[field], 0);
  const waits = tasks.flatMap((task) => task.oldestWaiting ?? []);
  return (
    <dl class="card totals">
      <Stat label="Throughput">
        {figure(sum('throughput'))}
        <small>/s</small>
      </Stat>
      <Stat label="Waiting">{figure(sum('waiting'))}</Stat>
      <Stat label="Oldest wait">{waits.length > 0 ? duration(Math.max(...waits)) : NONE}</Stat>
      <Stat label="Delayed">{figure(sum('delayed'))}</Stat>
      <Stat label="Running">{figure(sum('running'))}</Stat>
      <Stat label="Dead letters" tone={sum('dead') > 0 && 'bad'}>
        {figure(sum('dead'))}
      </Stat>
    </dl>
  );
}

function TaskTable({ overview: { tasks, unreadable }, chosen }: { overview: Overview; chosen?: string }): VNode {
  const [filter, setFilter] = useState('');
  const [onlyTroubled, setOnlyTroubled] = useState(false);
  const words = folded(filter.trim());
  const shown = tasks.filter((task) => folded(task.name).includes(words) && (!onlyTroubled || isTroubled(task)));
  const tools = tasks.length > 0 && (
    <>
      <Button isPressed={onlyTroubled} onClick={() => setOnlyTroubled(!onlyTroubled)}>
        Needs a look
        <Tally count={tasks.filter(isTroubled).length} />
      </Button>
      <input
        id="filter"
        type="search"
        value={filter}
        placeholder="Filter"
        aria-label="Filter tasks"
        onInput={(event) => setFilter(event.currentTarget.value)}
      />
    </>
  );
  const tally = shown.length === tasks.length ? tasks.length : `${figure(shown.length)} of ${figure(tasks.length)}`;
  return (
    <Card title="Tasks" kind="tasks" count={tally} tools={tools}>
      {shown.length > 0 && <Rows tasks={shown} chosen={chosen} />}
      {tasks.length === 0 && <Empty>No tasks yet. One appears here once it is called or a worker serves it.</Empty>}
      {tasks.length > 0 && shown.length === 0 && <Empty>No task matches.</Empty>}
      {unreadable.map(({ name, reason }) => (
        <p key={name} class="unreadable">
          <strong>{name}</strong> {reason}
        </p>
      ))}
    </Card>
  );
}

function Rows({ tasks, chosen }: { tasks: TaskView[]; chosen?: string }): VNode {
  const scroller = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => revealChosen(scroller.current as HTMLElement), [chosen]);
  // The table is one stop for the Tab key, however many rows it has. The arrow keys move within it.
  const tabStop = tasks.find((task) => task.name === chosen) ?? tasks[0];
  return (
    <div class="scroller" ref={scroller}>
      <table>
        <thead>
          <tr>
            <th scope="col">Task</th>
            {COLUMNS.map(([name, heading]) => (
              <th key={name} scope="col" class={name}>
                {heading}
              </th>
            ))}
          </tr>
        </thead>
        <tbody onKeyDown={moveByKey}>
          {tasks.map((task) => (
            <tr key={task.name} onClick={() => location.assign(linkTo({ task: task.name }))}>
              <th scope="row">
                <a
                  href={linkTo({ task: task.name })}
                  tabIndex={task === tabStop ? 0 : -1}
                  aria-current={task.name === chosen}
                >
                  {task.name}
                </a>
              </th>
              {COLUMNS.map(([name, , cell]) => (
                <td key={name} class={name}>
                  {cell(task)}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

// It scrolls the table alone, and only if the row is out of sight. scrollIntoView() would move the page too.
function revealChosen(scroller: HTMLElement): void {
  const row = scroller.querySelector<HTMLElement>('tr:has([aria-current="true"])');
  if (!row) return;
  const top = row.offsetTop - scroller.scrollTop;
  if (top < 0 || top + row.offsetHeight > scroller.clientHeight)
    scroller.scrollTop = row.offsetTop - scroller.clientHeight / 3;
}

function moveByKey(event: KeyboardEvent): void {
  const links = [...(event.currentTarget as HTMLElement).querySelectorAll('a')];
  const at = links.indexOf(event.target as HTMLAnchorElement);
  const moves: Record<string, number> = { ArrowDown: at + 1, ArrowUp: at - 1, Home: 0, End: links.length - 1 };
  const to = moves[event.key];
  if (to === undefined) return;
  event.preventDefault();
  links[to]?.focus();
}

function bufferCell(task: TaskView): ComponentChildren {
  if (isPlain(task)) return faint('not batched');
  const when = nextFlush(task);
  return (
    <>
      <BufferMeter task={task} />
      {when === NONE ? faint(NONE) : when}
    </>
  );
}

function count(value: number): ComponentChildren {
  if (value >= 10_000) return <span title={figure(value)}>{shortFigure(value)}</span>;
  return value === 0 ? faint('0') : figure(value);
}

function faint(text: string): VNode {
  return <span class="faint">{text}</span>;
}
