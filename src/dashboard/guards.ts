import { createHash, timingSafeEqual } from 'node:crypto';
import type { IncomingMessage } from 'node:http';
import { BlockList, isIPv6 } from 'node:net';
import type { AccessOptions } from './options.js';
import { HttpError } from './reply.js';

const LOOPBACK = new BlockList();
LOOPBACK.addSubnet('127.0.0.0', 8);
LOOPBACK.addAddress('::1', 'ipv6');

const PROXY_HEADERS = ['forwarded', 'x-forwarded-for', 'x-forwarded-host', 'x-real-ip'];

/** Whether an address or a host name can only mean this machine. */
export function isLoopback(host: string): boolean {
  const bare = host.replace(/^\[(.*)\]$/, '$1');
  return bare === 'localhost' || LOOPBACK.check(bare, isIPv6(bare) ? 'ipv6' : 'ipv4');
}

/** Checks the access that every request needs, whether it asks for a file or for data. */
export async function guardRequest(request: IncomingMessage, options: AccessOptions): Promise<void> {
  checkHost(request, options);
  if (options.authorize) {
    if ((await options.authorize(request)) !== true) throw new HttpError(403, 'You may not use this dashboard.');
  } else if (options.token === undefined && !isLocal(request)) {
    throw new HttpError(403, 'This dashboard serves only its own machine. To serve others, give it a token.');
  }
}

/** Refuses a call for data that comes from another site, or lacks the token. */
export function guardData(request: IncomingMessage, options: AccessOptions): void {
  const { origin, authorization = '' } = request.headers;
  // Browsers name the origin of every POST, but not of a page's GET from its own server.
  if ((origin !== undefined || request.method === 'POST') && !isOwnOrigin(request, options)) {
    throw new HttpError(403, "The Origin header must be the dashboard's own.");
  }
  if (options.token !== undefined && !isSameSecret(authorization, `Bearer ${options.token}`)) {
    throw new HttpError(401, 'The token is missing or wrong.', { 'www-authenticate': 'Bearer' });
  }
}

// Stops DNS rebinding, in which a site points its own name at this address and so becomes the page's origin. With a
// token the check is optional, since that site would not have the token.
function checkHost(request: IncomingMessage, options: AccessOptions): void {
  if (options.token !== undefined && !options.allowedHosts) return;
  const name = (request.headers.host ?? '').replace(/:\d+$/, '').toLowerCase();
  if (isLoopback(name) || isListed(name, options)) return;
  throw new HttpError(403, `This dashboard does not answer to the Host ${JSON.stringify(name)}. See allowedHosts.`);
}

// A proxy on this machine connects from loopback even for a remote client, so a forwarded request is not local.
function isLocal({ socket, headers }: IncomingMessage): boolean {
  return isLoopback(socket.remoteAddress ?? '') && !PROXY_HEADERS.some((name) => name in headers);
}

function isOwnOrigin({ headers }: IncomingMessage, options: AccessOptions): boolean {
  if (!headers.origin || !URL.canParse(headers.origin)) return false;
  const { host, hostname } = new URL(headers.origin);
  if (host === headers.host?.toLowerCase()) return true;
  // A proxy may have rewritten Host. The browser then vouches for the origin, in a header that no page can set.
  return headers['sec-fetch-site'] === 'same-origin' && (!options.allowedHosts || isListed(hostname, options));
}

function isListed(name: string, { allowedHosts = [] }: AccessOptions): boolean {
  return allowedHosts.some((allowed) => allowed.toLowerCase() === name);
}

function isSameSecret(given: string, expected: string): boolean {
  const digest = (text: string): Buffer => createHash('sha256').update(text).digest();
  return timingSafeEqual(digest(given), digest(expected));
}
