import type { Command } from 'commander';
import { Option } from 'commander';
import type { GlobalFlags } from '../command.js';
import { addCommand, names, port, withFlags } from '../command.js';
import { stopSignal } from '../exit.js';
import { openApp } from '../open-app.js';
import { print } from '../output.js';
import { printable } from '../text.js';

interface DashboardFlags extends GlobalFlags {
  port?: number;
  host?: string;
  token?: string;
  allowedHosts?: string[];
  readOnly?: boolean;
}

/** Declares `sheaf dashboard`. */
export function declareDashboard(program: Command): void {
  addCommand(program, 'dashboard', 'serve a live page of tasks, workers and dead letters', [
    '-b redis://127.0.0.1:6379/0 dashboard --port 5555',
    'dashboard --read-only',
  ])
    .option('--port <port>', 'the port to serve it on (default: 5555)', port)
    .option('--host <address>', 'the address to serve it on; any but loopback needs a token (default: 127.0.0.1)')
    .addOption(new Option('--token <token>', 'the secret that the page asks for').env('SHEAF_DASHBOARD_TOKEN'))
    .option('--allowed-hosts <names>', 'the host names that it answers to besides loopback, with commas between', names)
    .option('--read-only', 'refuse every change')
    .action(withFlags(dashboard));
}

/** Serves the dashboard until a signal says to stop. It starts without Redis too, and the page then says so. */
async function dashboard(flags: DashboardFlags): Promise<void> {
  const { port, host, token, allowedHosts, readOnly } = flags;
  const { serveDashboard } = await import('../../dashboard/index.js');
  const app = await openApp(flags, { allowEviction: true });
  const signalled = stopSignal();
  const server = await serveDashboard(app, { port, host, token, allowedHosts, readOnly });
  print(printable(`The dashboard for Redis at ${app.brokerLabel} is at ${server.url}`));
  await signalled;
  await server.close();
  await app.close();
}
