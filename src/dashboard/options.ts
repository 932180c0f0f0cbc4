import type { IncomingMessage } from 'node:http';
import { OptionError, suggest } from '../index.js';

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

type Rules = Record<string, [expected: string, test: (value: unknown) => boolean]>;

const matches = (pattern: RegExp) => (value: unknown) => typeof value === 'string' && pattern.test(value);

const ACCESS_RULES: Rules = {
  token: ['ASCII text with no spaces, and not empty', matches(/^[!-~]+$/)],
  authorize: ['a function', (value) => typeof value === 'function'],
  allowedHosts: [
    'a list of host names with no scheme or port, such as ["ops.example.com"]',
    (value) => Array.isArray(value) && value.every(matches(/^([\w.-]+|\[[\da-f:]+\])$/i)),
  ],
  readOnly: ['true or false', (value) => typeof value === 'boolean'],
};

/** Checks the options of `dashboardHandler()`. */
export function checkHandlerOptions(options: DashboardOptions): void {
  check(options, { ...ACCESS_RULES, basePath: ['a path such as "/queues"', matches(/^\/[^?#\s]*$/)] });
}

/** Checks the options of `serveDashboard()`. */
export function checkServeOptions(options: ServeDashboardOptions): void {
  const isPort = (value: unknown): boolean => Number.isInteger(value) && Number(value) >= 0 && Number(value) <= 65_535;
  check(options, {
    ...ACCESS_RULES,
    port: ['a whole number from 0 to 65535', isPort],
    host: ['an address or a host name', matches(/^\S+$/)],
  });
}

// A misspelt "token" or "readOnly" must be refused, not ignored. No message quotes a value, which may be the token.
function check(options: object, rules: Rules): void {
  if (typeof options !== 'object' || options === null) {
    throw new OptionError('dashboard: the options must be an object.');
  }
  const known = Object.keys(rules);
  for (const [name, value] of Object.entries(options)) {
    const rule = known.includes(name) && rules[name];
    if (!rule) {
      const hint = suggest(name, known) ?? `The options are: ${known.join(', ')}.`;
      throw new OptionError(`dashboard: unknown option ${JSON.stringify(name)}. ${hint}`);
    }
    const [expected, test] = rule;
    if (value !== undefined && !test(value)) throw new OptionError(`dashboard: ${name} must be ${expected}.`);
  }
}
