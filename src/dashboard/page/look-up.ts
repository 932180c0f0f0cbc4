import type { RequestView } from '../wire.js';
import { remove, replay } from './actions.js';
import { notifyFault } from './dialogs.js';
import { h, type View } from './dom.js';
import { moment } from './format.js';
import { fields, letterDetails } from './letter.js';
import { badge, button, empty, type Tone } from './parts.js';
import { linkTo } from './refresh.js';
import { read } from './server.js';
import { changed, mayAct } from './state.js';

const TONES: Record<string, Tone> = { SUCCESS: 'good', FAILURE: 'bad', RETRY: 'warn', STARTED: 'busy' };
const UNKNOWN = ' No task knows this id. It was never sent, or it has ended and its result is not kept.';

let found: { id: string; requests: RequestView[] } | undefined;

/** The box in which to type a request id. */
export function lookUpForm(): View {
  const onsubmit = async (event: SubmitEvent): Promise<void> => {
    event.preventDefault();
    const id = String(new FormData(event.target as HTMLFormElement).get('id')).trim();
    if (id === '') return;
    await lookUp(id);
    document.getElementById('request')?.focus();
  };
  const label = 'Look up a request id';
  return h(
    'form.look-up',
    { role: 'search', onsubmit },
    h('input', { type: 'search', name: 'id', placeholder: label, 'aria-label': label, autocomplete: 'off' }),
  );
}

/** What the last look-up found, until it is closed. */
export function lookUpResult(): View | undefined {
  if (!found) return undefined;
  const { id, requests } = found;
  const close = (): void => {
    found = undefined;
    changed();
    document.querySelector<HTMLElement>('.look-up input')?.focus();
  };
  return h(
    'section.card.request',
    { 'aria-label': 'Request' },
    h(
      'header',
      h('h2', { id: 'request', tabindex: -1 }, 'Request ', h('code', id)),
      h(
        'div.actions',
        button('Look again', () => lookUp(id)),
        button('Close', close),
      ),
    ),
    requests.length === 0 && empty(badge('calm', 'PENDING'), UNKNOWN),
    requests.map((one) => requestDetails(id, one)),
  );
}

function requestDetails(id: string, request: RequestView): View {
  const { task, state, letter, supersededLetter, fields: values } = request;
  const run = (action: typeof replay) => async () => letter && (await action({ task, letter })) && lookUp(id);
  return h(
    'div.finding',
    { key: task },
    h(
      'div.row',
      h(
        'p',
        badge(TONES[state] ?? 'calm', state),
        ' in ',
        h('a', { href: linkTo(task) }, task),
        describeStage(request),
      ),
      letter && mayAct() && h('div.actions', button('Replay', run(replay)), button('Remove', run(remove))),
    ),
    letter ? letterDetails(letter) : values.length > 0 && h('div.details', fields(values)),
    supersededLetter && letterDetails(supersededLetter),
  );
}

function describeStage({ stage, dueAtMs }: RequestView): string {
  if (stage === 'unknown') return ', with no result kept';
  if (dueAtMs !== undefined) return `, delayed until ${moment(dueAtMs)}`;
  return stage ? `, ${stage}` : '';
}

async function lookUp(id: string): Promise<void> {
  try {
    found = { id, requests: await read('request', { id }) };
  } catch (error) {
    notifyFault(error);
  }
  changed();
}
