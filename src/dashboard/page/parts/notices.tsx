// The notices that say what is under way, and how it went.
import { signal } from '@preact/signals';
import type { VNode } from 'preact';
import { useLayoutEffect } from 'preact/hooks';
import { outage } from '../data/live.js';
import type { CallError } from '../data/server.js';
import { Button, type Tone } from './basics.js';

/** How an action went. It is a warning if the action did not have the effect that its button promises. */
export interface Outcome {
  text: string;
  isWarning?: boolean;
}

interface Notice {
  text: string;
  tone: Tone;
  /** Whether it may go by itself now. Without this, it stays until it is dismissed. */
  isOver?(): boolean;
}

const NOTICE_MS = 6_000;
const MOST_NOTICES = 3;

const notices = signal<Notice[]>([]);

/** Shows a notice for as long as some work takes, and then one of how it went. */
export async function report<Value>(
  doing: string,
  work: () => Promise<Value>,
  describe: (value: Value) => Outcome,
  describeFault: (error: CallError) => string,
): Promise<Value | undefined> {
  const working = notify({ text: `${doing}…`, tone: 'busy' });
  try {
    const value = await work();
    const { text, isWarning } = describe(value);
    const readAtMs = performance.now() + NOTICE_MS * (isWarning ? 3 : 1);
    notify({ text, tone: isWarning ? 'warn' : 'good', isOver: () => performance.now() > readAtMs });
    return value;
  } catch (thrown) {
    const error = thrown as CallError;
    const readAtMs = performance.now() + NOTICE_MS / 2;
    // The notice of an outage goes once that is over. If the change may have been made, it stays until dismissed.
    const isOver = (): boolean => !outage.value && performance.now() > readAtMs;
    notify({
      text: describeFault(error),
      tone: 'bad',
      isOver: error.isOutage && !error.mayBeDone ? isOver : undefined,
    });
    return undefined;
  } finally {
    dismiss(working);
  }
}

function notify(notice: Notice): Notice {
  const passing = notices.value.filter(({ isOver }) => isOver);
  if (passing.length >= MOST_NOTICES) dismiss(passing[0]);
  notices.value = [...notices.value, notice];
  return notice;
}

function dismiss(notice: Notice | undefined): void {
  notices.value = notices.value.filter((other) => other !== notice);
}

/** The notices, at the foot of the page. */
export function Notices(): VNode {
  useLayoutEffect(() => {
    const timer = setInterval(() => notices.value.filter(({ isOver }) => isOver?.()).forEach(dismiss), 250);
    return () => clearInterval(timer);
  }, []);
  return (
    <div class="notices" role="status">
      {notices.value.map((notice) => (
        <p key={notice} data-tone={notice.tone}>
          <span>{notice.text}</span>
          {['warn', 'bad'].includes(notice.tone) && <Button onClick={() => dismiss(notice)}>Dismiss</Button>}
        </p>
      ))}
    </div>
  );
}
