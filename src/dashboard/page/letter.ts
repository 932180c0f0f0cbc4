import type { Field, LetterView } from '../wire.js';
import { MAY_HAVE_RUN } from './actions.js';
import { h, type View } from './dom.js';
import { figure, moment } from './format.js';
import { stat } from './parts.js';

const SUPERSEDED = 'It is from an earlier request. The id has been sent again since, so a replay skips this letter.';

/** All that is known of one dead letter. */
export function letterDetails(letter: LetterView): View {
  return h(
    'div.details',
    letter.superseded && h('p.caution', h('strong', 'This dead letter is superseded. '), SUPERSEDED),
    letter.mayHaveRun && h('p.caution', h('strong', 'This request may have run. '), MAY_HAVE_RUN),
    h(
      'dl',
      stat('Request id', h('code', letter.id)),
      stat('Enqueued', moment(letter.enqueuedAtMs)),
      stat('Failed', moment(letter.failedAtMs)),
      stat('Retries', figure(letter.retries)),
    ),
    fields(letter.fields),
  );
}

/** Values and errors, each in a box that scrolls. */
export function fields(list: Field[]): View {
  return h(
    'div.fields',
    list.map(({ label, text }) =>
      h('div', h('h4', label), h('pre', { tabindex: 0, role: 'group', 'aria-label': label }, text)),
    ),
  );
}
