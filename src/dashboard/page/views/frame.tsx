// What surrounds every view.
import type { VNode } from 'preact';
import { useLayoutEffect, useRef } from 'preact/hooks';
import { type Outage, outage, overview, refresh } from '../data/live.js';
import { linkTo, route, viewOf } from '../data/route.js';
import { hasToken, setToken } from '../data/server.js';
import { Badge, Search } from '../parts/basics.js';
import { clock } from '../parts/format.js';

const HEADLINES: Partial<Record<Outage['of'], string>> = {
  redis: 'Redis is away.',
  silence: 'No answer has come for a few seconds.',
  server: 'The dashboard’s server is not giving data.',
};

/** The bar at the top: the views, whether the page is live, which Redis this is, and the look-up. */
export function TopBar(): VNode {
  const view = viewOf(route.value);
  const lookUp = (request: string): unknown =>
    request === route.value.request ? refresh() : location.assign(linkTo({ request }));
  return (
    <header class="top">
      <h1>
        <img src="icon.svg" alt="" width={24} height={24} />
        Sheaf
      </h1>
      {overview.value && (
        <>
          <nav>
            <a href={linkTo({})} aria-current={view === 'tasks' ? 'page' : undefined}>
              Tasks
            </a>
            <a href={linkTo({ view: 'campaigns' })} aria-current={view.startsWith('campaign') ? 'page' : undefined}>
              Campaigns
            </a>
          </nav>
          <p class="source">
            <code>{overview.value.broker}</code>
            {overview.value.readOnly && <Badge tone="calm" label="Read-only" />}
            {outage.value ? <Badge tone="bad" label="Not live" /> : <Badge tone="good" label="Live" />}
          </p>
          <Search label="Look up a request id" onSearch={lookUp} />
        </>
      )}
    </header>
  );
}

/** Says that the figures are old, and why. */
export function OutageBanner({ outage: { of, reason } }: { outage: Outage }): VNode {
  return (
    <div class="outage" role="alert">
      <strong>{HEADLINES[of]}</strong> The page keeps trying.
      {overview.value && ` The figures are from ${clock(overview.value.now)}.`}
      <small>{reason}</small>
    </div>
  );
}

/** Asks for the token. */
export function SignIn(): VNode {
  const input = useRef<HTMLInputElement>(null);
  useLayoutEffect(() => input.current?.focus(), []);
  const onSubmit = (event: SubmitEvent): void => {
    event.preventDefault();
    setToken(input.current?.value.trim() ?? '');
    refresh();
  };
  return (
    <form class="card sign-in" onSubmit={onSubmit}>
      <h2>This dashboard needs its token</h2>
      <label>
        Token
        <input ref={input} type="password" required pattern="\s*[!-~]+\s*" />
      </label>
      {outage.value && hasToken() && <p role="alert">That token was not accepted.</p>}
      <button type="submit" class="button" data-kind="primary">
        Sign in
      </button>
    </form>
  );
}
