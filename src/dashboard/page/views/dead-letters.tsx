// The dead letters of a task or of a campaign, grouped by error.
import type { VNode } from 'preact';
import { useLayoutEffect, useState } from 'preact/hooks';
import type { GroupView, LetterPage, LetterSummary } from '../../wire.js';
import { type Reading, useRead } from '../data/live.js';
import { type CallError, read } from '../data/server.js';
import { Action } from '../parts/action.js';
import { Badge, Button, Card, Empty, type Parent, Unknown, When } from '../parts/basics.js';
import { counted, figure } from '../parts/format.js';
import { useSteadyOrder } from '../parts/steady.js';
import { LetterDetails, remove, replay, type Scope, type Target } from './letter.js';

interface Props {
  title: string;
  scope: Scope;
  /** How many there are, if that is known apart from the groups, which leave out the rarest. */
  count?: number;
  /** False for those of a cancelled campaign, which every replay skips. */
  canReplay?: boolean;
}

type GroupProps = GroupView & { scope: Scope; canReplay: boolean };

const FIRST_GROUPS = 8;
const MOST_GROUPS = 200;
const DETAILS_POLL_MS = 3_000;

/** The card that lists the groups. */
export function DeadLetters({ title, scope, count, canReplay = true }: Props): VNode {
  const [showsAll, setShowsAll] = useState(false);
  const reading = useRead('groups', scope);
  // Groups come commonest first, but keep their first order, or a button could move under the pointer.
  const groups = useSteadyOrder(reading.data ?? [], ({ group }) => group);
  const shown = showsAll ? groups : groups.slice(0, FIRST_GROUPS);
  const listed = groups.reduce((sum, { count }) => sum + count, 0);
  const isWhole = reading.data !== undefined && groups.length < MOST_GROUPS;
  const total = isWhole ? listed : count;
  const all: Target = { ...scope, count: total ?? listed };
  const tools = groups.length > 0 && (
    <>
      {canReplay && <Action run={() => replay(all)}>Replay all</Action>}
      <Action run={() => remove(all)}>Remove all</Action>
    </>
  );
  return (
    <Card title={title} kind="letters" count={total} tools={tools}>
      {!reading.data && <Unknown reading={reading} />}
      {reading.data?.length === 0 && (
        <Empty>None. A request that fails for good is kept here until it is replayed or removed.</Empty>
      )}
      <ul class="groups">
        {shown.map((group) => (
          <Group key={group.group} {...group} scope={scope} canReplay={canReplay} />
        ))}
      </ul>
      {shown.length < groups.length && (
        <footer>
          <Button onClick={() => setShowsAll(true)}>Show {counted(groups.length - shown.length, 'more error')}</Button>
        </footer>
      )}
      {showsAll && !isWhole && <Empty>Only the {MOST_GROUPS} commonest errors are listed.</Empty>}
    </Card>
  );
}

function Group(props: GroupProps): VNode {
  const { scope, group, count, canReplay } = props;
  const [isOpen, setOpen] = useState(false);
  const [name, ...message] = group.split(': ');
  const run = (action: typeof replay | typeof remove) => async () =>
    (await action({ ...scope, group, count })) && setOpen(false);
  return (
    <li>
      <div class="row">
        <Disclosure isOpen={isOpen} onChange={setOpen}>
          <span class="count">{figure(count)}</span>
          <span class="text">
            <strong>{name}</strong> {message.join(': ')}
          </span>
        </Disclosure>
        <div class="actions">
          {canReplay && <Action run={run(replay)}>Replay</Action>}
          <Action run={run(remove)}>Remove</Action>
        </div>
      </div>
      {isOpen && <Letters {...props} />}
    </li>
  );
}

// The letters stay as they were read, so that nothing moves under the reader.
function Letters({ scope, group, count, canReplay }: GroupProps): VNode {
  const [reading, setReading] = useState<Reading<LetterPage & { count: number }>>({});
  const [goneCount, setGoneCount] = useState(0);
  const { data } = reading;
  const load = async (earlier?: typeof data): Promise<void> => {
    try {
      const { letters, cursor } = await read('letters', { ...scope, group, cursor: earlier?.cursor });
      setReading({
        data: { letters: [...(earlier?.letters ?? []), ...letters], cursor, count: earlier?.count ?? count },
      });
      if (!earlier) setGoneCount(0);
    } catch (error) {
      setReading({ data, error: error as CallError });
    }
  };
  useLayoutEffect(() => void load(), []);
  const hasChanged = data && data.count - goneCount !== count;
  return (
    <div class="list">
      <ul>
        {data?.letters.map((letter) => (
          <Letter
            key={`${letter.id} ${letter.failedAt}`}
            {...{ scope, letter, canReplay }}
            onGone={() => setGoneCount((gone) => gone + 1)}
          />
        ))}
      </ul>
      {(!data || reading.error) && <Unknown reading={reading} />}
      {(data || reading.error) && (
        <footer>
          {data && `Showing ${figure(data.letters.length)} of ${figure(data.count)}`}
          {data?.cursor && (
            <Button key="older" onClick={() => load(data)}>
              Show older
            </Button>
          )}
          <Button key="reload" onClick={() => load()}>
            {hasChanged ? `Now ${figure(count)}: reload` : 'Reload'}
          </Button>
        </footer>
      )}
    </div>
  );
}

// A letter that is dealt with keeps its row, or the next would slide under the pointer.
function Letter(props: { scope: Scope; letter: LetterSummary; canReplay: boolean; onGone(): void }): VNode {
  const { scope, letter, canReplay, onGone } = props;
  const [isOpen, setOpen] = useState(false);
  const [fate, setFate] = useState<string>();
  const end = (word: string): void => {
    setFate(word);
    onGone();
  };
  const replayIt = async (): Promise<void> => {
    const reply = await replay({ ...scope, letter });
    if (reply?.skipped === 0) end(reply.retried > 0 ? 'Replayed' : 'Already gone');
  };
  const removeIt = async (): Promise<void> => {
    const reply = await remove({ ...scope, letter });
    if (reply) end(reply.removed > 0 ? 'Removed' : 'Already gone');
  };
  return (
    <li data-gone={fate && ''}>
      <div class="row">
        <Disclosure isOpen={isOpen} onChange={setOpen}>
          <code class="text">{letter.preview || 'no arguments'}</code>
          {letter.mayHaveRun && <Badge tone="warn" label="May have run" />}
          {letter.superseded && <Badge tone="calm" label="Superseded" />}
          <When time={letter.failedAt} />
        </Disclosure>
        <div class="actions">
          {fate && <Badge tone="calm" label={fate} />}
          {!fate && canReplay && !letter.superseded && <Action run={replayIt}>Replay</Action>}
          {!fate && <Action run={removeIt}>Remove</Action>}
        </div>
      </div>
      {isOpen && <OpenLetter task={scope.task} id={letter.id} />}
    </li>
  );
}

// It is read again and again, since someone may replay it, and it may then fail in another way.
function OpenLetter({ task, id }: { task: string; id: string }): VNode {
  const reading = useRead('letter', { task, id }, DETAILS_POLL_MS);
  return reading.data ? <LetterDetails letter={reading.data} /> : <Unknown reading={reading} />;
}

function Disclosure({
  isOpen,
  onChange,
  children,
}: Parent & { isOpen: boolean; onChange(isOpen: boolean): void }): VNode {
  return (
    <button type="button" class="disclosure" aria-expanded={isOpen} onClick={() => onChange(!isOpen)}>
      {children}
    </button>
  );
}
