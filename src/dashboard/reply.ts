import type { ServerResponse } from 'node:http';
import { types } from 'node:util';

/** A response, before it is sent. */
export interface Reply {
  status: number;
  type: string;
  body: string | Buffer;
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

/** The reply for whatever was thrown. The page reads 503 as "Redis is away". */
export function failure(error: unknown): Reply {
  const body = { error: types.isNativeError(error) ? error.message : String(error) };
  if (error instanceof HttpError) return { ...json(body, error.status), headers: error.headers };
  if (isAway(error)) return json(body, 503);
  return json(body, isNamed(error, 'OptionError') ? 400 : 500);
}

/** Sends a reply, with the headers that every one carries. */
export function send(response: ServerResponse, { status, type, body, headers }: Reply): void {
  // The server that mounts the dashboard may have answered already, at a time limit of its own.
  if (response.headersSent) return;
  response.writeHead(status, {
    ...HEADERS,
    ...headers,
    'content-type': `${type}; charset=utf-8`,
    'content-length': Buffer.byteLength(body),
  });
  response.end(body);
}

/** Whether an error has this name. The app may come from another copy of the library, even an older one. */
export function isNamed(error: unknown, name: string): boolean {
  return types.isNativeError(error) && error.name === name;
}

/** Whether an error means that Redis cannot be asked. */
export function isAway(error: unknown): boolean {
  return isNamed(error, 'ConnectError') || isNamed(error, 'ClosedError');
}
