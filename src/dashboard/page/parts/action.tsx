// What every change goes through: a button that acts once, a question, and a notice of how it went.
import { signal, useSignal } from '@preact/signals';
import type { ComponentChildren, VNode } from 'preact';
import { useLayoutEffect, useRef } from 'preact/hooks';
import type { Actions } from '../../wire.js';
import { outage, overview, refresh } from '../data/live.js';
import { type CallError, post, type Query } from '../data/server.js';
import { Button, type Parent, type Tone } from './basics.js';

/** What is asked before something that cannot be undone. */
interface Question {
  title: string;
  body: ComponentChildren;
  /** The text of the button that goes ahead. */
  verb: string;
  isDangerous?: boolean;
}

/** How an action went. A warning is for one that has not had the effect that its button names. */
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

// After an action, the page may have put another button under the pointer.
const SETTLE_MS = 500;
const NOTICE_MS = 6_000;
const MOST_NOTICES = 3;

const isSettling = signal(false);
const question = signal<Question & { answer(values: FormData | undefined): void }>();
const notices = signal<Notice[]>([]);
let settleTimer: number | undefined;

/** A button that changes Redis. One gesture runs it once, be that a double click or a key that is held down. */
export function Action({
  run,
  isPrimary,
  children,
}: Parent & { run(): Promise<unknown>; isPrimary?: boolean }): VNode | null {
  const isBusy = useSignal(false);
  if (overview.value?.readOnly !== false) return null;
  const onClick = async ({ detail: clicks }: MouseEvent): Promise<void> => {
    if (isBusy.value || isSettling.value || clicks > 1) return;
    isBusy.value = true;
    await run();
    isBusy.value = false;
  };
  return (
    <button
      type="button"
      class="button"
      data-kind={isPrimary ? 'primary' : undefined}
      aria-busy={isBusy.value}
      aria-disabled={isBusy.value || isSettling.value}
      onClick={onClick}
      onKeyDown={(event) => event.repeat && event.key === 'Enter' && event.preventDefault()}
    >
      {children}
    </button>
  );
}

/** Asks, and gives the values of the body's inputs, or undefined for "no". */
export function ask(asked: Question): Promise<FormData | undefined> {
  return new Promise((answer) => {
    question.value = { ...asked, answer };
  });
}

/**
 * Asks the server for a change, and gives its reply if it was made.
 * @param doing Names the action in its notices, as in "Pausing send-email".
 * @param describe It is called once the page is fresh, so it can say what happens next.
 */
export function perform<Name extends keyof Actions>(
  doing: string,
  name: Name,
  query: Query,
  describe: (reply: Actions[Name]) => Outcome,
): Promise<Actions[Name] | undefined> {
  const work = async (): Promise<Actions[Name]> => {
    try {
      const reply = await post(name, query);
      await refresh();
      return reply;
    } finally {
      settle();
    }
  };
  return report(doing, work, describe, ({ message, mayBeDone, isOutage }) => {
    if (!mayBeDone) return `${doing} failed, and nothing was changed. ${message}`;
    return `${doing} was not confirmed, so this may have been done. Check before you repeat it. ${isOutage ? '' : message}`;
  });
}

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
    // An outage that has ended is no news. A doubt is, until someone has seen it.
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

function settle(): void {
  isSettling.value = true;
  clearTimeout(settleTimer);
  settleTimer = setTimeout(() => {
    isSettling.value = false;
  }, SETTLE_MS);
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

/** The question that is being asked, if one is. */
export function Dialog(): VNode | null {
  const dialog = useRef<HTMLDialogElement>(null);
  const asked = question.value;
  useLayoutEffect(() => dialog.current?.showModal(), [asked]);
  if (!asked) return null;
  const close = (isYes: boolean): void => {
    const values = new FormData(dialog.current?.querySelector('form') ?? undefined);
    dialog.current?.close();
    question.value = undefined;
    asked.answer(isYes ? values : undefined);
  };
  // The second half of the double click that opened it must not answer it.
  const dropSecondClick = (event: MouseEvent): void => {
    if (event.detail < 2) return;
    event.preventDefault();
    event.stopPropagation();
  };
  return (
    <dialog ref={dialog} aria-label={asked.title} onClose={() => close(false)} onClickCapture={dropSecondClick}>
      <form method="dialog">
        <h2>{asked.title}</h2>
        {asked.body}
        <div class="actions">
          <button type="button" class="button" autofocus onClick={() => close(false)}>
            Go back
          </button>
          <button
            type="button"
            class="button"
            data-kind={asked.isDangerous ? 'danger' : 'primary'}
            onClick={() => close(true)}
          >
            {asked.verb}
          </button>
        </div>
      </form>
    </dialog>
  );
}

/** What a question is about. */
export function Subject({ of, children }: Parent & { of: string }): VNode {
  return (
    <p class="subject">
      <strong>{of}</strong>
      <code>{children}</code>
    </p>
  );
}
