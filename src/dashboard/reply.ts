import type { ServerResponse } from 'node:http';
import { pipeline } from 'node:stream/promises';
import { types } from 'node:util';
import type { Failure } from './wire.js';

/** A response, before it is sent. */
export interface Reply {
  status: number;
  type: string;
  /** A download comes in pieces. */
  body: string | AsyncIterable<string>;
  headers?: Record<string, string>;
}

/** A request that is turned down, with the HTTP status that says why. */
export class HttpError extends Error {
  constructor(
    readonly status: number,
    message: string,
    readonly headers: Record<string, string> = {},
  ) {
    super(message);
  }
}

// The page runs only its own files, talks only to its own server, and cannot turn text into markup.
const POLICY = [
  "default-src 'none'",
  "script-src 'self'",
  "style-src 'self'",
  "img-src 'self'",
  "connect-src 'self'",
  "base-uri 'none'",
  "form-action 'none'",
  "frame-ancestors 'none'",
  "require-trusted-types-for 'script'",
].join('; ');

const HEADERS = {
  'content-security-policy': POLICY,
  'cache-control': 'no-store',
  'cross-origin-resource-policy': 'same-origin',
  'referrer-policy': 'same-origin',
  'x-content-type-options': 'nosniff',
};

/** A reply that holds data. */
export function json(value: unknown, status = 200): Reply {
  return { status, type: 'application/json', body: JSON.stringify(value) };
}

/**
 * The reply for whatever was thrown. The page reads 503 as "Redis is away".
 * @param wasActing It was thrown during a change. Unless the change was refused, some or all of it may have been made.
 */
export function failure(error: unknown, wasActing = false): Reply {
  const status = statusOf(error);
  const body: Failure = {
    error: types.isNativeError(error) ? error.message : String(error),
    mayBeDone: wasActing && status >= 500,
  };
  return { ...json(body, status), headers: error instanceof HttpError ? error.headers : {} };
}

function statusOf(error: unknown): number {
  if (error instanceof HttpError) return error.status;
  if (isNamed(error, 'OptionError')) return 400;
  if (isNamed(error, 'CampaignError')) return 404;
  return isAway(error) ? 503 : 500;
}

/** Sends a reply, with the headers that every one carries. */
export async function send(response: ServerResponse, { status, type, body, headers }: Reply): Promise<void> {
  // The server that mounts the dashboard may have answered already, at a time limit of its own.
  if (response.headersSent) return;
  const all = { ...HEADERS, ...headers, 'content-type': `${type}; charset=utf-8` };
  if (typeof body === 'string') {
    response.writeHead(status, { ...all, 'content-length': Buffer.byteLength(body) }).end(body);
    return;
  }
  // A failure cuts the connection, which is how the browser knows that the file is not whole.
  await pipeline(body, response.writeHead(status, all)).catch(() => {});
}

/** Whether an error has this name. The app may come from another copy of the library, even an older one. */
export function isNamed(error: unknown, name: string): boolean {
  return types.isNativeError(error) && error.name === name;
}

/** Whether an error means that Redis cannot be asked. */
export function isAway(error: unknown): boolean {
  return isNamed(error, 'ConnectError') || isNamed(error, 'ClosedError');
}
