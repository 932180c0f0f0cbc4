import type { Definition } from './definition.js';
import type { Envelope } from './envelope.js';
import { DecodeError, NoOutcomeError, recordError, SchemaError } from './errors.js';
import type { Logger } from './logger.js';
import { DONE, failure, type Outcome, RELEASED, retry, success } from './outcome.js';
import { OpenRequest } from './request.js';
import { validate, validateArgs } from './schema.js';

/** Takes the one outcome of a request. */
export type Report = (envelope: Envelope, outcome: Outcome) => void;

/** The requests of one call of a handler. It sees that each gets one outcome, and no more. */
export class HandlerCall {
  readonly name: string;
  /** The requests that are fit to run. */
  requests: OpenRequest[] = [];
  /** Results that are still being checked against `resultSchema`. */
  checks: Promise<unknown> | undefined;
  /** The requests that have an outcome. It is kept only for middleware, and only until all are withdrawn. */
  #closed: Set<OpenRequest> | undefined;
  #isOver = false;
  #hasComplained = false;

  /** Opens each envelope. One that cannot be read fails here, alone. */
  constructor(
    private readonly task: Definition,
    envelopes: readonly Envelope[],
    private readonly report: Report,
    private readonly logger: Logger,
    private readonly jitter = 0,
  ) {
    this.name = task.name;
    for (const envelope of envelopes) {
      try {
        this.requests.push(new OpenRequest(envelope, this));
      } catch (cause) {
        const message = `${task.where}: a stored request cannot be read: ${recordError(cause).message}`;
        report(envelope, failure(new DecodeError(message, { cause })));
      }
    }
  }

  /** Puts the schema's output in each request's arguments. One that does not match fails here, alone. */
  async applySchema(): Promise<void> {
    const { schema, where } = this.task;
    if (!schema) return;
    const valid = [];
    for (const request of this.requests) {
      try {
        request.args = await validateArgs(schema, request.args, where);
        valid.push(request);
      } catch (error) {
        this.reject(request, error);
      }
    }
    this.requests = valid;
  }

  /** Gives a function that lists the requests which have no outcome yet. Call it before any request has one. */
  watchOpen(): () => OpenRequest[] {
    const closed = new Set<OpenRequest>();
    this.#closed = closed;
    return () => (this.#closed ? this.requests.filter((request) => !closed.has(request)) : []);
  }

  resolve(request: OpenRequest, value: unknown): void {
    const envelope = this.#close(request);
    if (!envelope) return;
    const { task } = this;
    if (!task.resultSchema) {
      this.report(envelope, success(task, envelope, value));
      return;
    }
    const check = validate(task.resultSchema, value, task.where, 'result').then(
      (output) => this.report(envelope, success(task, envelope, output)),
      (error) => this.report(envelope, failure(error)),
    );
    this.checks = this.checks?.then(() => check) ?? check;
  }

  reject(request: OpenRequest, error: unknown): void {
    const envelope = this.#close(request);
    if (envelope) this.report(envelope, failure(error));
  }

  retry(request: OpenRequest, error: unknown, countdownMs: number | undefined): void {
    const envelope = this.#close(request);
    if (envelope) this.report(envelope, retry(this.task, envelope, { error, countdownMs }, this.jitter));
  }

  release(request: OpenRequest): void {
    const envelope = this.#close(request);
    if (envelope) this.report(envelope, RELEASED);
  }

  /** Takes the open requests away from the handler. What it says of them from now on is ignored. */
  withdraw(): Envelope[] {
    const open = [];
    this.#closed = undefined;
    for (const request of this.requests) {
      const envelope = OpenRequest.close(request);
      if (envelope) open.push(envelope);
    }
    return open;
  }

  /** Notes that the handler has ended, and gives the requests that it left open. */
  end(): Envelope[] {
    this.#isOver = true;
    return this.withdraw();
  }

  /** The outcome of a request that the handler left open when it returned. */
  get defaultOutcome(): Outcome {
    if (this.task.requireOutcome && !this.task.resultSchema) {
      return failure(
        new NoOutcomeError(`${this.task.where}: the handler gave this request no outcome. Call resolve().`),
      );
    }
    if (!this.task.resultSchema) return DONE;
    return failure(new SchemaError(`${this.task.where}: the handler gave this request no result. Call resolve().`));
  }

  #close(request: OpenRequest): Envelope | undefined {
    if (this.#isOver && !this.#hasComplained) {
      this.#hasComplained = true;
      this.logger.error(
        `${this.task.where}: request ${request.id} was given an outcome after its handler ended, ` +
          'and the outcome was ignored. Is an await missing?',
        { task: this.name, id: request.id },
      );
    }
    this.#closed?.add(request);
    return OpenRequest.close(request);
  }
}
