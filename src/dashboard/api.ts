import { type App, type DeadLetterSelection, suggest, type TaskClient } from '../index.js';
import { readHistory } from './history.js';
import { findRequest, presentLetter, summarizeLetter } from './letters.js';
import { readOverview } from './overview.js';
import { HttpError } from './reply.js';
import type { Actions, Reads } from './wire.js';

/** One call from the page. All its input is in the query, so no body parser of a host server can get in the way. */
interface Call {
  app: App;
  query: URLSearchParams;
  readOnly: boolean;
}

type Routes<Replies> = { [Name in keyof Replies]: (call: Call) => Promise<Replies[Name]> };

const MAX_GROUPS = 200;
const LETTERS_PER_PAGE = 10;

const READS: Routes<Reads> = {
  overview: ({ app, readOnly }) => readOverview(app, readOnly),
  history: async (call) => readHistory(await taskOf(call), Number(call.query.get('minutes') ?? 60)),
  groups: async (call) => (await taskOf(call)).deadLetters.groups({ limit: MAX_GROUPS }),
  async letters(call) {
    const { items, cursor } = await (await taskOf(call)).deadLetters.list({
      limit: LETTERS_PER_PAGE,
      group: call.query.get('group') ?? undefined,
      cursor: call.query.get('cursor') ?? undefined,
    });
    return { letters: items.map(summarizeLetter), cursor };
  },
  async letter(call) {
    const letter = await (await taskOf(call)).deadLetters.get(required(call, 'id'));
    if (!letter) throw new HttpError(404, 'This dead letter has been replayed or removed.');
    return presentLetter(letter);
  },
  request: (call) => findRequest(call.app, required(call, 'id')),
};

const ACTIONS: Routes<Actions> = {
  flush: (call) => steer(call, 'flush'),
  pause: (call) => steer(call, 'pause'),
  resume: (call) => steer(call, 'resume'),
  async replay(call) {
    const includeMayHaveRun = call.query.get('includeMayHaveRun') === 'true';
    return (await taskOf(call)).deadLetters.retry(selectionOf(call), { includeMayHaveRun });
  },
  remove: async (call) => ({ removed: await (await taskOf(call)).deadLetters.remove(selectionOf(call)) }),
};

/** Runs the read or the action of this name, and gives its reply. */
export async function callApi(method: string | undefined, name: string, call: Call): Promise<unknown> {
  const isAction = Object.hasOwn(ACTIONS, name);
  if (!isAction && !Object.hasOwn(READS, name)) throw new HttpError(404, 'The dashboard has no such call.');
  const allow = isAction ? 'POST' : 'GET';
  if (method !== allow) throw new HttpError(405, `Use ${allow}.`, { allow });
  if (isAction && call.readOnly) throw new HttpError(403, 'This dashboard is read-only.');
  // This fails at once when Redis is away, where any other call would wait for it to come back.
  await call.app.connect();
  return isAction ? ACTIONS[name as keyof Actions](call) : READS[name as keyof Reads](call);
}

async function steer(call: Call, action: 'flush' | 'pause' | 'resume'): Promise<object> {
  await (await taskOf(call))[action]();
  return {};
}

// The name is checked first, because taskNamed() caches any name, and an action would create a misspelt task in Redis.
async function taskOf(call: Call): Promise<TaskClient> {
  const name = required(call, 'task');
  const names = await call.app.taskNames();
  if (names.includes(name)) return call.app.taskNamed(name);
  throw new HttpError(404, `No task is named ${JSON.stringify(name)}. ${suggest(name, names) ?? ''}`.trim());
}

// "All" must be asked for by name, so that a lost parameter never widens a removal.
function selectionOf(call: Call): DeadLetterSelection {
  const [kind, ...others] = ['id', 'group', 'all'].filter((name) => call.query.has(name));
  if (others.length === 0) {
    if (kind === 'id') return call.query.getAll('id');
    if (kind === 'group') return { group: required(call, 'group') };
    if (call.query.get('all') === 'true') return 'all';
  }
  throw new HttpError(400, 'Choose the dead letters with one of id, group and all=true.');
}

function required({ query }: Call, name: string): string {
  const value = query.get(name);
  if (!value) throw new HttpError(400, `The parameter "${name}" is missing.`);
  return value;
}
