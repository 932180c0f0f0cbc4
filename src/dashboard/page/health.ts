import type { TaskView } from '../wire.js';
import { duration, NONE } from './format.js';
import type { Tone } from './parts.js';

/** A task's state in a word, and in a sentence where that is trouble. */
interface Health {
  tone: Tone;
  label: string;
  explanation?: string;
}

// A busy task always has a batch that is due. It is behind only once a request has waited well past its flush.
const LATE_SECONDS = 30;

/** Says whether a task's work is moving, and if not, why. */
export function healthOf(task: TaskView): Health {
  const { waiting, delayed, running, oldestWaiting, rule } = task;
  if (task.paused) {
    return { tone: 'warn', label: 'Paused', explanation: 'No batch will start. Requests are still accepted.' };
  }
  if (task.workers === 0) {
    const tone = waiting + delayed + running > 0 ? 'bad' : 'calm';
    return { tone, label: 'No worker', explanation: 'Nothing will run until a worker serves this task.' };
  }
  // This comes and goes with every batch, and a sentence that did too would shake the page.
  if (task.rateLimited) return { tone: 'warn', label: 'Rate-limited' };
  if (task.resting) return { tone: 'warn', label: 'Throttled' };
  if (running === 0 && waiting > 0 && waiting === task.pausedWaiting) return { tone: 'warn', label: 'Campaign paused' };
  // The oldest request may be one of a paused campaign or a resting key, which makes no batch due.
  if (rule && task.flushIn === 0 && oldestWaiting !== null && oldestWaiting > rule.flushInterval + LATE_SECONDS) {
    return { tone: 'warn', label: 'Behind', explanation: 'Requests are waiting well past their time to flush.' };
  }
  return waiting + running + task.throughput > 0 ? { tone: 'good', label: 'Active' } : { tone: 'calm', label: 'Idle' };
}

/** Whether a person on call should look at this task. */
export function isTroubled(task: TaskView): boolean {
  return task.dead > 0 || ['warn', 'bad'].includes(healthOf(task).tone);
}

/** Whether each request runs alone, so that there is no buffer to watch. */
export function isPlain({ rule }: TaskView): boolean {
  return rule?.flushEvery === 1;
}

/** How full the buffer is, or the mean buffer of a task with keys. Null if no count flushes it. */
export function bufferShare({ waiting, keys, rule }: TaskView): number | null {
  return rule?.flushEvery ? waiting / Math.max(1, keys) / rule.flushEvery : null;
}

/** When the next batch is due, in a word or two. */
export function nextFlush({ flushIn, paused, resting, waiting }: TaskView): string {
  if (flushIn === null || waiting === 0) return NONE;
  if (paused || resting?.reason === 'throttle') return 'held';
  return flushIn === 0 ? 'due' : `in ${duration(Math.ceil(flushIn))}`;
}
