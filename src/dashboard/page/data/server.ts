// The calls to the dashboard's server.
import type { Actions, Failure, Reads } from '../../wire.js';

/** The parameters of a call. */
export type Query = Record<string, string | undefined>;

/** A call that failed. Its status is 0 if the dashboard's server did not answer. */
export class CallError extends Error {
  constructor(
    readonly status: number,
    message: string,
    /** The server may have acted on the call all the same. */
    readonly mayBeDone = status === 0,
  ) {
    super(message);
  }

  /** Redis or the server is away, so the same call may work later. */
  get isOutage(): boolean {
    return this.status === 0 || this.status === 503;
  }
}

// The token is kept in sessionStorage. A browser would send a cookie to every other port of the same host too.
const TOKEN_KEY = `sheaf token ${location.pathname}`;
const READ_TIMEOUT_MS = 20_000;

/** Keeps the token for as long as this tab is open. */
export function setToken(token: string): void {
  sessionStorage.setItem(TOKEN_KEY, token);
}

/** Whether a token has been given in this tab. */
export function hasToken(): boolean {
  return sessionStorage.getItem(TOKEN_KEY) !== null;
}

/** Asks the server for data. */
export async function read<Name extends keyof Reads>(name: Name, query: Query = {}): Promise<Reads[Name]> {
  return jsonOf(await call(name, query, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) }));
}

/** Asks the server for a change. It has no time limit, as a large replay takes a while. */
export async function post<Name extends keyof Actions>(name: Name, query: Query): Promise<Actions[Name]> {
  return jsonOf(await call(name, query, { method: 'POST' }));
}

/** Fetches a campaign's outcomes as CSV. A plain link would not do, since it cannot carry the token. */
export async function readOutcomes(query: Query): Promise<Blob> {
  const response = await call('outcomes', query, {});
  if (!response.headers.get('content-type')?.startsWith('text/csv')) throw strangeAnswer(response);
  return response.blob().catch(() => Promise.reject(new CallError(0, 'It broke off before the end.')));
}

/** A query as it goes in an address. */
export function spell(query: Query): string {
  const given = Object.entries(query).flatMap(([key, value]) => (value === undefined ? [] : [[key, value]]));
  return String(new URLSearchParams(given));
}

async function call(name: string, query: Query, init: RequestInit): Promise<Response> {
  const headers: HeadersInit = hasToken() ? { authorization: `Bearer ${sessionStorage.getItem(TOKEN_KEY)}` } : {};
  const response = await fetch(`api/${name}?${spell(query)}`, { ...init, headers }).catch(() => {
    throw new CallError(0, 'The dashboard’s server did not answer.');
  });
  if (response.ok) return response;
  const { error, mayBeDone } = await jsonOf<Partial<Failure>>(response);
  throw mayBeDone === undefined ? strangeAnswer(response) : new CallError(response.status, String(error), mayBeDone);
}

function jsonOf<Body>(response: Response): Promise<Body> {
  return response.json().catch(() => Promise.reject(strangeAnswer(response)));
}

// The error for an answer that is not the dashboard's. A proxy may have timed out on a call that the server then finished.
function strangeAnswer({ status }: Response): CallError {
  return new CallError(0, `Something else answered, with status ${status}.`);
}
