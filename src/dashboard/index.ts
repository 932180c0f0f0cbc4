import { once } from 'node:events';
import { createServer } from 'node:http';
import { type AddressInfo, isIPv6 } from 'node:net';
import { type App, OptionError } from '../index.js';
import { isLoopback } from './guards.js';
import { dashboardHandler } from './handler.js';
import { checkServeOptions, type ServeDashboardOptions } from './options.js';

export { type DashboardHandler, dashboardHandler } from './handler.js';
export type { DashboardOptions, ServeDashboardOptions } from './options.js';

/** A dashboard that is being served. */
export interface Dashboard {
  /** Where to open it. It never holds the token. */
  url: string;
  /** Stops serving, and drops open connections. The app stays open. */
  close(): Promise<void>;
}

const LOOPBACK_FOR_ANY: Record<string, string> = { '0.0.0.0': '127.0.0.1', '::': '::1' };

/** Serves the dashboard on a port of its own. It starts even while Redis is away. */
export async function serveDashboard(app: App, options: ServeDashboardOptions = {}): Promise<Dashboard> {
  checkServeOptions(options);
  const { port = 5555, host = '127.0.0.1', ...access } = options;
  if (!isLoopback(host) && access.token === undefined) {
    const advice = 'Give the token option, or set SHEAF_DASHBOARD_TOKEN for the command.';
    throw new OptionError(
      `dashboard: other machines can reach ${JSON.stringify(host)}, so it needs a token. ${advice}`,
    );
  }

  const server = createServer(dashboardHandler(app, access)).listen(port, host);
  await once(server, 'listening').catch((cause: NodeJS.ErrnoException) => {
    const reason = cause.code === 'EADDRINUSE' ? 'it is in use. Choose another port' : cause.message;
    throw new OptionError(`dashboard: cannot listen on port ${port} of ${host}: ${reason}.`, { cause });
  });

  const name = LOOPBACK_FOR_ANY[host] ?? host;
  return {
    url: `http://${isIPv6(name) ? `[${name}]` : name}:${(server.address() as AddressInfo).port}/`,
    close: () =>
      new Promise((resolve) => {
        server.close(() => resolve());
        server.closeAllConnections();
      }),
  };
}
