// The address after the # says what is on show, so every view can be sent to someone.
import { signal } from '@preact/signals';
import { spell } from './server.js';

/** A look-up, a task's campaign, the list of campaigns, or else the tasks with one of them chosen. */
export type Route = { request?: string; task?: string; campaign?: string; view?: string };

const fromAddress = (): Route => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** What the address names now. */
export const route = signal(fromAddress());

addEventListener('hashchange', () => {
  const next = fromAddress();
  // Choosing another task leaves the page where it is.
  if (viewOf(next) !== viewOf(route.value)) scrollTo(0, 0);
  route.value = next;
});

/** Which view a route leads to. */
export function viewOf({ request, campaign, view }: Route): 'request' | 'campaign' | 'campaigns' | 'tasks' {
  if (request !== undefined) return 'request';
  if (campaign !== undefined) return 'campaign';
  return view === 'campaigns' ? view : 'tasks';
}

/** The address of a view. */
export function linkTo(target: Route): string {
  return `#${spell(target)}`;
}
