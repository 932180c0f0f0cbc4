// The small parts that every view uses.
import type { ComponentChildren, VNode } from 'preact';
import type { Time } from '../../wire.js';
import { outage, type Reading, secondsUntil } from '../data/live.js';
import { duration, figure, moment } from './format.js';

/** How a thing should be read, which decides its colour. */
export type Tone = 'good' | 'warn' | 'bad' | 'calm' | 'busy';

/** The props of a component that wraps others. */
export interface Parent {
  children?: ComponentChildren;
}

/** A word or two of state. */
export function Badge({ tone, label }: { tone: Tone; label: string }): VNode {
  return (
    <span class="badge" data-tone={tone}>
      {label}
    </span>
  );
}

/** A button that changes only what is on show. One that changes Redis is an `Action`. */
export function Button(props: Parent & { onClick(): unknown; isPressed?: boolean; isDisabled?: boolean }): VNode {
  const { onClick, isPressed, isDisabled, children } = props;
  return (
    <button
      type="button"
      class="button"
      aria-pressed={isPressed}
      aria-disabled={isDisabled}
      onClick={() => isDisabled || onClick()}
    >
      {children}
    </button>
  );
}

/** A row of buttons, of which one is chosen. */
export function Segments<Value>(props: {
  label: string;
  choices: [Value, string][];
  value: Value;
  onChange(value: Value): void;
}): VNode {
  return (
    <fieldset class="segments" aria-label={props.label}>
      {props.choices.map(([value, text]) => (
        <Button key={text} isPressed={value === props.value} onClick={() => props.onChange(value)}>
          {text}
        </Button>
      ))}
    </fieldset>
  );
}

/** A box to type in, whose text goes to `onSearch` at Enter. */
export function Search({ label, onSearch }: { label: string; onSearch(text: string): void }): VNode {
  const onSubmit = (event: SubmitEvent): void => {
    event.preventDefault();
    const text = String(new FormData(event.target as HTMLFormElement).get('text')).trim();
    if (text !== '') onSearch(text);
  };
  return (
    <form class="search" onSubmit={onSubmit}>
      <input type="search" name="text" placeholder={label} aria-label={label} autocomplete="off" />
    </form>
  );
}

/** A bar that is filled to a share from 0 to 1. */
export function Meter({ label, share, tone = 'busy' }: { label: string; share: number; tone?: Tone }): VNode {
  return <meter aria-label={label} value={share} data-tone={tone} style={{ '--share': `${share * 100}%` }} />;
}

/** A bar that is split in proportion to some counts. The class `by-<name>` colours each part. */
export function Shares({ parts }: { parts: { name: string; count: number }[] }): VNode {
  return (
    <div class="shares">
      {parts.map(
        ({ name, count }) => count > 0 && <span key={name} class={`by-${name}`} style={{ flexGrow: count }} />,
      )}
    </div>
  );
}

/** How long ago or how soon. */
export function When({ time }: { time: Time }): VNode {
  const seconds = Math.round(secondsUntil(time));
  const text = seconds > 0 ? `in ${duration(seconds)}` : `${duration(-seconds)} ago`;
  return (
    <time dateTime={String(time)} title={moment(time)}>
      {seconds === 0 ? 'now' : text}
    </time>
  );
}

/** A labelled figure, for a `dl`. */
export function Stat({ label, tone, children }: Parent & { label: string; tone?: Tone | false }): VNode {
  return (
    <div class="stat" data-tone={tone || undefined}>
      <dt>{label}</dt>
      <dd>{children}</dd>
    </div>
  );
}

/** Says why a thing is in its state. With nothing to say, it shows nothing. */
export function Explanation({ tone, children }: Parent & { tone: Tone }): VNode | null {
  return children ? (
    <p class="explanation" data-tone={tone}>
      {children}
    </p>
  ) : null;
}

/** A count beside a heading. */
export function Tally({ count }: { count: number | string | undefined }): VNode {
  return <span class="tally">{typeof count === 'number' ? figure(count) : count}</span>;
}

/** A titled section of the page. Its `tools` stand beside the title. */
export function Card(
  props: Parent & { title: string; kind?: string; count?: number | string; tools?: ComponentChildren },
): VNode {
  const { title, kind = '', count, tools, children } = props;
  return (
    <section class={`card ${kind}`} aria-label={title}>
      <header>
        <h2>
          {title}
          <Tally count={count} />
        </h2>
        {tools && <div class="actions">{tools}</div>}
      </header>
      {children}
    </section>
  );
}

/** What stands in for an empty list. */
export function Empty({ children }: Parent): VNode {
  return <p class="empty">{children}</p>;
}

/** Stands in for data that has not come, so that its absence is never read as "none". */
export function Unknown({ reading: { error } }: { reading: Reading<unknown> }): VNode {
  if (error && !error.isOutage) return <Empty>{error.message}</Empty>;
  return <Empty>{error || outage.value ? `Not known. ${error?.message ?? ''}` : 'Loading…'}</Empty>;
}
