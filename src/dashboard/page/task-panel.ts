import type { HistoryView, RuleView, TaskView } from '../wire.js';
import { steer } from './actions.js';
import { charts } from './charts.js';
import { h, type View } from './dom.js';
import { counted, duration, exactDuration, figure, NONE, percent } from './format.js';
import { bufferShare, healthOf, isPlain, nextFlush } from './health.js';
import { badge, button, meter, stat } from './parts.js';
import { refresh } from './refresh.js';
import { type Chosen, changed, mayAct, state } from './state.js';

const TRIGGERS = ['count', 'interval', 'bytes', 'quiet', 'manual'] as const;
const RANGES = [5, 15, 60];

/** The chosen task: its buffer, its last hour and its controls. */
export function taskPanel(task: TaskView, chosen: Chosen): View {
  const { tone, label, explanation } = healthOf(task);
  return h(
    'section.card.task',
    { 'aria-label': 'Chosen task' },
    h(
      'header',
      h('div.title', h('h2', task.name), badge(tone, label), h('p.rule', describeRule(task.rule))),
      h('div.actions', rangePicker(chosen), mayAct() && controls(task)),
    ),
    explanation && h('p.explanation', { 'data-tone': tone }, explanation),
    h('div.now', buffer(task), counts(task), triggers(chosen.history)),
    charts(task),
  );
}

function controls({ name, paused }: TaskView): View[] {
  return [
    button('Flush now', () => steer(name, 'flush')),
    button(paused ? 'Resume' : 'Pause', () => steer(name, paused ? 'resume' : 'pause'), {
      'data-kind': paused ? 'primary' : undefined,
    }),
  ];
}

function rangePicker(chosen: Chosen): View {
  const pick = (minutes: number): Promise<void> => {
    state.minutes = minutes;
    chosen.historyReadAtMs = 0;
    changed();
    return refresh();
  };
  const choices = RANGES.map((minutes) =>
    button(duration(minutes * 60), () => pick(minutes), { 'aria-pressed': minutes === state.minutes }),
  );
  return h('div.segments', { role: 'group', 'aria-label': 'Range of the charts' }, choices);
}

function describeRule(rule: RuleView | null): string {
  if (!rule) return 'Its flush rule is not known until a worker has served it.';
  const { flushEvery, flushInterval, rateLimit, maxWaiting } = rule;
  const atCount = flushEvery === null ? '' : `at ${counted(flushEvery, 'request')} or `;
  return [
    flushEvery === 1 ? 'Runs each request alone' : `Flushes ${atCount}after ${exactDuration(flushInterval)}`,
    rule.keyed && 'a buffer for each key',
    rule.exclusive && 'exclusive',
    rule.acksLate && 'acksLate',
    rateLimit?.requests && `up to ${rateLimit.requests.replaceAll('/', ' requests/')}`,
    rateLimit?.batches && `up to ${rateLimit.batches.replaceAll('/', ' batches/')}`,
    maxWaiting !== null && `holds ${figure(maxWaiting)} at most`,
  ]
    .filter(Boolean)
    .join(' · ');
}

function buffer(task: TaskView): View {
  const { waiting, keys, rule } = task;
  const limit = isPlain(task) ? null : rule?.flushEvery;
  const share = bufferShare(task) ?? 0;
  let measure = 'waiting';
  if (rule?.keyed) measure = `under ${counted(keys, 'key')}`;
  else if (limit)
    measure = waiting > limit ? `in ${counted(Math.ceil(share), 'batch', 'batches')}` : `of ${figure(limit)}`;
  const when = nextFlush(task);
  return h(
    'div.buffer',
    { role: 'group', 'aria-label': 'Buffer' },
    h('h3', 'Buffer'),
    h(
      'p',
      h('span', h('strong', figure(waiting)), ` ${measure}`),
      when !== NONE && !isPlain(task) && h('span.when', `Flush ${when}`),
    ),
    Boolean(limit) && meter('Buffer', share, task.paused || task.workers === 0 ? 'calm' : 'busy'),
  );
}

function counts({ oldestWaiting, delayed, running, workers }: TaskView): View {
  return h(
    'dl.counts',
    stat('Oldest', oldestWaiting === null ? NONE : duration(oldestWaiting)),
    stat('Delayed', figure(delayed)),
    stat('Running', figure(running)),
    stat('Workers', figure(workers)),
  );
}

function triggers(history: HistoryView | undefined): View {
  const used = TRIGGERS.map((name) => ({ name, count: history?.triggers[name] ?? 0 })).filter(({ count }) => count > 0);
  const total = used.reduce((sum, { count }) => sum + count, 0);
  const parts = used.map(({ name, count }) => h(`span.by-${name}`, { style: { flexGrow: String(count) } }));
  const legend = used.map(({ name, count }) => {
    const share = count / total < 0.005 ? '<1%' : percent(count / total);
    return h(`li.by-${name}`, { title: counted(count, 'batch', 'batches') }, `${name} `, h('strong', share));
  });
  return h(
    'div.triggers',
    { role: 'group', 'aria-label': 'Flushed by' },
    h('h3', 'Flushed by', total > 0 && h('span', counted(total, 'batch', 'batches'))),
    h('ul', total > 0 ? legend : h('li.faint', 'No batch in this range')),
    h('div.shares', parts),
  );
}
