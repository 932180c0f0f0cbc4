import { type App, type Campaign, type DeadLetterSelection, suggest, type TaskClient } from '../index.js';
import { readHistory } from './history.js';
import { findRequest, presentLetter, summarizeLetter } from './letters.js';
import { readOverview } from './overview.js';
import { failure, HttpError, json, type Reply } from './reply.js';
import type { Actions, CampaignView, Reads } from './wire.js';

/** One call from the page. All its input is in the query, so no body parser of a host server can get in the way. */
interface Call {
  app: App;
  query: URLSearchParams;
  readOnly: boolean;
}

const DOWNLOAD = 'outcomes';
const MAX_GROUPS = 200;
const LETTERS_PER_PAGE = 10;
const CAMPAIGNS_PER_PAGE = 15;

const READS: { [Name in keyof Reads]: (call: Call) => Promise<Reads[Name]> } = {
  overview: ({ app, readOnly }) => readOverview(app, readOnly),
  history: async (call) => readHistory(await taskOf(call), Number(call.query.get('minutes') ?? 60)),
  backlog: async (call) => (await taskOf(call)).backlog(),
  async campaigns(call) {
    const active = call.query.get('active') === 'true';
    return (await taskOf(call)).campaigns({ limit: CAMPAIGNS_PER_PAGE, cursor: optional(call, 'cursor'), active });
  },
  async campaign(call) {
    return campaignOf(await taskOf(call), call).status();
  },
  async groups(call) {
    return (await taskOf(call)).deadLetters.groups({ limit: MAX_GROUPS, campaign: optional(call, 'campaign') });
  },
  async letters(call) {
    const { items, cursor } = await (await taskOf(call)).deadLetters.list({
      limit: LETTERS_PER_PAGE,
      group: optional(call, 'group'),
      campaign: optional(call, 'campaign'),
      cursor: optional(call, 'cursor'),
    });
    return { letters: items.map(summarizeLetter), cursor };
  },
  async letter(call) {
    const letter = await (await taskOf(call)).deadLetters.get(required(call, 'id'));
    if (!letter) throw new HttpError(404, 'This dead letter has been replayed or removed.');
    return presentLetter(letter);
  },
  request: async (call) => ({ at: new Date(), requests: await findRequest(call.app, required(call, 'id')) }),
};

const ACTIONS: { [Name in keyof Actions]: (task: TaskClient, call: Call) => Promise<Actions[Name]> } = {
  async flush(task) {
    const { waiting, pausedWaiting } = await task.status();
    await task.flush();
    return { waiting, pausedWaiting };
  },
  pause: (task) => task.pause().then(() => ({})),
  resume: (task) => task.resume().then(() => ({})),
  'flush-key': (task, call) => task.flush({ key: keyOf(call) }).then(() => ({})),
  'purge-key': async (task, call) => ({ purged: await task.purge({ key: keyOf(call) }) }),
  'pause-campaign': (task, call) => steer(campaignOf(task, call), 'pause'),
  'resume-campaign': (task, call) => steer(campaignOf(task, call), 'resume'),
  'cancel-campaign': (task, call) => steer(campaignOf(task, call), 'cancel'),
  replay(task, call) {
    const includeMayHaveRun = call.query.get('includeMayHaveRun') === 'true';
    return task.deadLetters.retry(selectionOf(call), { includeMayHaveRun });
  },
  remove: async (task, call) => ({ removed: await task.deadLetters.remove(selectionOf(call)) }),
};

/** Runs the read or the action of this name, and gives its reply. */
export async function callApi(method: string | undefined, name: string, call: Call): Promise<Reply> {
  const isAction = Object.hasOwn(ACTIONS, name);
  const isRead = Object.hasOwn(READS, name);
  if (!isAction && !isRead && name !== DOWNLOAD) throw new HttpError(404, 'The dashboard has no such call.');
  const allow = isAction ? 'POST' : 'GET';
  if (method !== allow) throw new HttpError(405, `Use ${allow}.`, { allow });
  if (isAction && call.readOnly) throw new HttpError(403, 'This dashboard is read-only.');
  // This fails at once when Redis is away, where any other call would wait for it to come back.
  await call.app.connect();
  if (isRead) return json(await READS[name as keyof Reads](call));
  const task = await taskOf(call);
  if (!isAction) return downloadOutcomes(campaignOf(task, call));
  try {
    return json(await ACTIONS[name as keyof Actions](task, call));
  } catch (error) {
    return failure(error, true);
  }
}

async function steer(campaign: Campaign, action: 'pause' | 'resume' | 'cancel'): Promise<CampaignView> {
  await campaign[action]();
  return campaign.status();
}

async function downloadOutcomes(campaign: Campaign): Promise<Reply> {
  // An unknown campaign must be refused before the headers are sent.
  const [{ asCsv }] = await Promise.all([import('../export/outcomes.js'), campaign.progress()]);
  return { status: 200, type: 'text/csv', body: asCsv(campaign.results()) };
}

// The name is checked first, because taskNamed() caches any name, and an action would create a misspelt task in Redis.
async function taskOf(call: Call): Promise<TaskClient> {
  const name = required(call, 'task');
  const names = await call.app.taskNames();
  if (names.includes(name)) return call.app.taskNamed(name);
  throw new HttpError(404, `No task is named ${JSON.stringify(name)}. ${suggest(name, names) ?? ''}`.trim());
}

function campaignOf(task: TaskClient, call: Call): Campaign {
  return task.campaign(required(call, 'campaign'));
}

// The page sends a key as JSON, because a key may be empty or hold half of a surrogate pair, which a URL cannot carry.
function keyOf(call: Call): string {
  const text = required(call, 'key');
  try {
    return JSON.parse(text);
  } catch {
    throw new HttpError(400, 'The parameter "key" must be JSON.');
  }
}

// "All" must be asked for by name, so that a lost parameter never widens a removal.
function selectionOf(call: Call): DeadLetterSelection {
  const given = ['id', 'group', 'campaign', 'all'].filter((name) => call.query.has(name)).join(' ');
  if (given === 'id') return call.query.getAll('id');
  if (given === 'group') return { group: required(call, 'group') };
  if (given === 'campaign') return { campaign: required(call, 'campaign') };
  if (given === 'group campaign') return { group: required(call, 'group'), campaign: required(call, 'campaign') };
  if (given === 'all' && call.query.get('all') === 'true') return 'all';
  throw new HttpError(400, 'Choose the dead letters by id, by group and campaign, or with all=true.');
}

function optional({ query }: Call, name: string): string | undefined {
  return query.get(name) ?? undefined;
}

function required(call: Call, name: string): string {
  const value = optional(call, name);
  if (!value) throw new HttpError(400, `The parameter "${name}" is missing.`);
  return value;
}
