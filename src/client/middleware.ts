import { checkValue, is, record } from '../batch/check.js';
import { aboutTask, OptionError } from '../batch/errors.js';
import { type BatchMiddleware, runLayers } from '../batch/middleware.js';
import type { Call, CallEncoder, CallOptions } from './call.js';

/** A call on its way out. Middleware may change its arguments and its options. */
export interface OutgoingCall extends Call {
  /** The name of its task. */
  readonly task: string;
  /** The name of its campaign, if it is being added to one. */
  readonly campaign: string | undefined;
  /** It is always there, and is a copy, so adding to it leaves the caller's object alone. */
  headers: Record<string, unknown>;
}

/** A call that Redis has. */
export interface SentCall {
  readonly id: string;
  /** Its own `id` was already taken, so nothing was added. */
  readonly duplicate: boolean;
}

/** Wraps one call. `next()` checks and sends the call, or the one that it is given, and resolves once Redis has it. */
export type SendMiddleware = (call: OutgoingCall, next: (call?: OutgoingCall) => Promise<SentCall>) => unknown;

/** What `app.use()` takes: code that runs around each call, around each handler, or both. */
export interface Middleware {
  send?: SendMiddleware;
  batch?: BatchMiddleware;
}

const hasHooks = is<Middleware>('an object with send(), batch() or both', (value) => {
  const { send, batch } = (value ?? {}) as Middleware;
  const hooks = [send, batch].filter((hook) => hook !== undefined);
  return hooks.length > 0 && hooks.every((hook) => typeof hook === 'function');
});

/** The task, and the campaign if any, that a call is sent to. */
interface Destination {
  readonly task: string;
  readonly campaign?: string;
  readonly encoder: CallEncoder;
}

/** The middleware of an app. Until some is added, calls and handlers skip this class, and so pay nothing for it. */
export class AppMiddleware {
  send: readonly SendMiddleware[] | undefined;
  batch: readonly BatchMiddleware[] = [];
  /** Each wraps the handler of one task. They are called when the first batch middleware is added. */
  readonly #toWrap: (() => void)[] = [];

  add(given: unknown): void {
    // It may be an instance of a class, whose methods need their `this`.
    const middleware = checkValue('app.use()', 'the middleware', given, hasHooks);
    if (middleware.send) this.send = [...(this.send ?? []), middleware.send.bind(middleware)];
    if (middleware.batch) this.batch = [...this.batch, middleware.batch.bind(middleware)];
    if (middleware.batch) for (const wrap of this.#toWrap.splice(0)) wrap();
  }

  /** Calls `wrap` once there is batch middleware, which may be now. */
  whenWrapping(wrap: () => void): void {
    if (this.batch.length > 0) wrap();
    else this.#toWrap.push(wrap);
  }

  /** Passes a call through the `send` middleware, and gives the call, as they have changed it, to `deliver`. */
  async sendThrough<Sent extends SentCall>(
    { task, campaign, encoder }: Destination,
    args: unknown[],
    options: CallOptions | undefined,
    deliver: (args: unknown[], options: CallOptions) => Promise<Sent>,
  ): Promise<Sent> {
    encoder.checkShape(args, options);
    const subject = `${aboutTask(task)}: a send middleware`;
    const call: OutgoingCall = { ...options, task, campaign, args: [...args], headers: { ...options?.headers } };
    let sent: Sent | undefined;
    await runLayers<OutgoingCall, SentCall>(this.send ?? [], call, {
      subject,
      async run(changed) {
        checkValue(subject, 'what it gives next()', changed, record);
        const { task: toTask, campaign: toCampaign, args, headers, ...rest } = changed;
        if (toTask !== task || toCampaign !== campaign) {
          throw new OptionError(`${subject} must keep the call's task and campaign, as in next({ ...call, args }).`);
        }
        sent = await deliver(args, isEmpty(headers) ? rest : { ...rest, headers });
        return { id: sent.id, duplicate: sent.duplicate };
      },
      skip() {
        throw new OptionError(`${subject} returned without calling next(). Await it, or throw to refuse the call.`);
      },
    });
    return sent as Sent;
  }
}

/** Whether headers are `{}`. Any other kind of value counts as not empty, so that the encoder refuses it. */
function isEmpty(headers: object | undefined): boolean {
  return headers?.constructor === Object && Object.keys(headers).length === 0;
}
