// What every change goes through: a button that acts once, and a call that ends in a notice.
import { signal, useSignal } from '@preact/signals';
import type { VNode } from 'preact';
import type { Actions } from '../../wire.js';
import { overview, refresh, taskNamed } from '../data/live.js';
import { post, type Query } from '../data/server.js';
import type { Parent } from './basics.js';
import { joined } from './format.js';
import { obstacleOf } from './health.js';
import { type Outcome, report } from './notices.js';

// Buttons are disabled for this long after an action, since the page may have moved another under the pointer.
const SETTLE_MS = 500;

const isSettling = signal(false);
let settleTimer: number | undefined;

interface Props extends Parent {
  run(): Promise<unknown>;
  isPrimary?: boolean;
}

/** A button that changes Redis. */
export function Action(props: Props): VNode | null {
  return overview.value?.readOnly === false ? <OnceButton {...props} isDisabled={isSettling.value} /> : null;
}

/** A button that runs only once for a double click, or for a key that is held down. */
export function OnceButton({ run, isPrimary, isDisabled, children }: Props & { isDisabled: boolean }): VNode {
  const isBusy = useSignal(false);
  const onClick = async ({ detail: clicks }: MouseEvent): Promise<void> => {
    if (isBusy.value || isDisabled || clicks > 1) return;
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
      aria-disabled={isBusy.value || isDisabled}
      onClick={onClick}
      onKeyDown={(event) => event.repeat && event.key === 'Enter' && event.preventDefault()}
    >
      {children}
    </button>
  );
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

/** Adds to the text of an action's outcome why the task's batches will not start at once, if they will not. */
export function withOutlook(task: string, text: string): Outcome {
  const status = taskNamed(task);
  const obstacle = obstacleOf(status);
  const { rateLimit, keyLimit, sharedLimits } = status?.rule ?? {};
  const isLimited = rateLimit || keyLimit || sharedLimits || status?.resting || status?.restingKeys.count;
  const outlook = obstacle?.explanation ?? (isLimited && 'Batches start as the task’s limits allow.');
  return { text: joined([text, outlook]), isWarning: obstacle !== undefined };
}

function settle(): void {
  isSettling.value = true;
  clearTimeout(settleTimer);
  settleTimer = setTimeout(() => {
    isSettling.value = false;
  }, SETTLE_MS);
}
