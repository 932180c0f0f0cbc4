import type { IncomingMessage } from 'node:http';
import { type Check, checkOptions, flag, is } from '../batch/check.js';
import { OptionError } from '../index.js';

/** Who may use a dashboard, and for what. With neither `token` nor `authorize`, only its own machine may. */
export interface AccessOptions {
  /** A secret that the page asks for, and that every call for data must carry. */
  token?: string;
  /** Your own check of each request, such as of a session. Only `true` lets it in. */
  authorize?: (request: IncomingMessage) => boolean | Promise<boolean>;
  /** The host names that it answers to, besides loopback. Default: any with a `token`, and otherwise none. */
  allowedHosts?: readonly string[];
  /** Refuses every change, and hides the buttons. Default: false. */
  readOnly?: boolean;
}

/** The options of `dashboardHandler()`. */
export interface DashboardOptions extends AccessOptions {
  /** The path that it is mounted at, if your server leaves that in `request.url`. Express does not. */
  basePath?: string;
}

/** The options of `serveDashboard()`. */
export interface ServeDashboardOptions extends AccessOptions {
  /** 0 picks a free port. Default: 5555. */
  port?: number;
  /** The address to listen on. Any but loopback needs a `token`. Default: `'127.0.0.1'`. */
  host?: string;
}

const matches = (pattern: RegExp) => (value: unknown) => typeof value === 'string' && pattern.test(value);

// The token has a check of its own, because the usual error message would quote the secret.
const token: Check<string> = (value) => {
  if (matches(/^[!-~]+$/)(value)) return value as string;
  throw new OptionError('dashboard: token must be ASCII text with no spaces, and not empty.');
};

const ACCESS_CHECKS = {
  token,
  authorize: is('a function', (value) => typeof value === 'function'),
  allowedHosts: is(
    'a list of host names with no scheme or port, such as ["ops.example.com"]',
    (value) => Array.isArray(value) && value.every(matches(/^([\w.-]+|\[[\da-f:]+\])$/i)),
  ),
  readOnly: flag,
};

/** Checks the options of `dashboardHandler()`. */
export function checkHandlerOptions(options: DashboardOptions): void {
  const basePath = is('a path such as "/queues"', matches(/^\/[^?#\s]*$/));
  checkOptions('dashboard', options, { ...ACCESS_CHECKS, basePath });
}

/** Checks the options of `serveDashboard()`. */
export function checkServeOptions(options: ServeDashboardOptions): void {
  const isPort = (value: unknown): boolean => Number.isInteger(value) && Number(value) >= 0 && Number(value) <= 65_535;
  checkOptions('dashboard', options, {
    ...ACCESS_CHECKS,
    port: is('a whole number from 0 to 65535', isPort),
    host: is('an address or a host name', matches(/^\S+$/)),
  });
}
