// What every task knows of one request id.
import type { VNode } from 'preact';
import { useLayoutEffect, useRef } from 'preact/hooks';
import type { RequestView } from '../../wire.js';
import { overview, refresh, useRead } from '../data/live.js';
import { linkTo } from '../data/route.js';
import { Action } from '../parts/action.js';
import { Badge, Button, Empty, type Tone, Unknown } from '../parts/basics.js';
import { clock, moment } from '../parts/format.js';
import { Fields, LetterDetails, remove, replay } from './letter.js';

const TONES: Record<string, Tone> = { SUCCESS: 'good', FAILURE: 'bad', RETRY: 'warn', STARTED: 'busy' };

/** The view of one id. It does not refresh by itself, since Redis has to search for a running request's worker. */
export function LookUp({ id }: { id: string }): VNode {
  const reading = useRead('request', { id }, Infinity);
  const found = reading.error ? undefined : reading.data;
  const heading = useRef<HTMLHeadingElement>(null);
  useLayoutEffect(() => heading.current?.focus(), []);
  return (
    <section class="card request" aria-label="Request">
      <header>
        <h2 ref={heading} tabIndex={-1}>
          Request <code>{id}</code>
        </h2>
        <div class="actions">
          {found && <span class="faint">as of {clock(found.at)}</span>}
          <Button onClick={refresh}>Look again</Button>
        </div>
      </header>
      {!found && <Unknown reading={reading} />}
      {found?.requests.length === 0 && (
        <Empty>
          <Badge tone="calm" label="PENDING" /> No task knows this id. It was never sent, or it has ended and its result
          is not kept. In a campaign, an id has the form <code>campaign/id</code>, with any <code>/</code> or{' '}
          <code>%</code> in the campaign’s name written as <code>%2F</code> or <code>%25</code>.
        </Empty>
      )}
      {found?.requests.map((request) => (
        <RequestInTask key={request.task} request={request} />
      ))}
    </section>
  );
}

function RequestInTask({ request }: { request: RequestView }): VNode {
  const { task, state, letter, supersededLetter, fields } = request;
  return (
    <div>
      <div class="row">
        <p>
          <Badge tone={TONES[state] ?? 'calm'} label={state} /> in <a href={linkTo({ task })}>{task}</a>
          {describeStage(request)}
        </p>
        {letter && (
          <div class="actions">
            <Action run={() => replay({ task, letter })}>Replay</Action>
            <Action run={() => remove({ task, letter })}>Remove</Action>
          </div>
        )}
      </div>
      {letter && <LetterDetails letter={letter} />}
      {fields.length > 0 && (
        <div class="details">
          <Fields fields={fields} />
        </div>
      )}
      {supersededLetter && <LetterDetails letter={supersededLetter} />}
    </div>
  );
}

function describeStage({ stage, dueAt, worker }: RequestView): string {
  if (stage === 'unknown') return ', with no result kept';
  if (dueAt) return `, delayed until ${moment(dueAt)}`;
  if (!worker) return stage ? `, ${stage}` : '';
  const live = overview.value?.workers.find(({ id }) => id === worker);
  return live
    ? `, running on ${live.hostname}, pid ${live.pid}`
    : `, taken by the worker ${worker}, which is not answering`;
}
