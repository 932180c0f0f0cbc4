import type { IncomingMessage, ServerResponse } from 'node:http';
import { extname } from 'node:path';
import { App, OptionError } from '../index.js';
import { callApi } from './api.js';
import { guardData, guardRequest } from './guards.js';
import { checkHandlerOptions, type DashboardOptions } from './options.js';
import { pageFiles } from './page-files.js';
import { failure, HttpError, type Reply, send } from './reply.js';

/** Answers every request that it is given. It never rejects. */
export type DashboardHandler = (request: IncomingMessage, response: ServerResponse) => Promise<void>;

const API = '/api/';
const TYPES: Record<string, string> = {
  '.html': 'text/html',
  '.css': 'text/css',
  '.js': 'text/javascript',
  '.svg': 'image/svg+xml',
};

/** Makes the dashboard's request handler, for `node:http`, Express or any server built on them. */
export function dashboardHandler(app: App, options: DashboardOptions = {}): DashboardHandler {
  if (!App.isApp(app)) throw new OptionError('dashboard: the first argument must be an App.');
  checkHandlerOptions(options);
  const basePath = options.basePath?.replace(/\/$/, '') ?? '';
  const files = loadFiles();

  async function answer(request: IncomingMessage): Promise<Reply> {
    await guardRequest(request, options);
    const { path: fullPath, query } = splitTarget(request.url);
    if (!`${fullPath}/`.startsWith(`${basePath}/`)) throw new HttpError(404, `The dashboard is at ${basePath}/.`);
    const path = fullPath.slice(basePath.length) || '/';

    if (path.startsWith(API)) {
      guardData(request, options);
      const call = { app, query: new URLSearchParams(query), readOnly: options.readOnly ?? false };
      return callApi(request.method, path.slice(API.length), call);
    }
    const file = files.get(path);
    if (!file) throw new HttpError(404, 'The dashboard has no such file.');
    if (request.method !== 'GET' && request.method !== 'HEAD') throw new HttpError(405, 'Use GET.', { allow: 'GET' });
    return (path === '/' && redirectToFolder(request)) || file;
  }

  return async (request, response) => send(response, await answer(request).catch(failure));
}

// The page's links are relative, so that it works under any path. They need its own address to end in a slash.
// Express takes the mount path out of `url`, and keeps the whole in `originalUrl`.
function redirectToFolder(request: IncomingMessage & { originalUrl?: string }): Reply | undefined {
  const { path } = splitTarget(request.originalUrl ?? request.url);
  if (path.endsWith('/')) return undefined;
  return { status: 302, type: 'text/plain', body: '', headers: { location: `./${path.split('/').at(-1)}/` } };
}

function splitTarget(target = '/'): { path: string; query: string } {
  const [path = ''] = target.split('?', 1);
  return { path, query: target.slice(path.length) };
}

/** The page's files, by their paths in the URL. No request ever names a file on disk. */
function loadFiles(): Map<string, Reply> {
  const files = new Map<string, Reply>();
  for (const [name, body] of Object.entries(pageFiles)) {
    const type = TYPES[extname(name)];
    if (type) files.set(name === 'index.html' ? '/' : `/${name}`, { status: 200, type, body });
  }
  return files;
}
