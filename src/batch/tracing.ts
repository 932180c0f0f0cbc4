import { types } from 'node:util';
import type * as OpenTelemetry from '@opentelemetry/api';
import { recordError } from './errors.js';
import onDemand from './on-demand.cjs';
import type { BatchRun } from './run.js';

// The API is an optional peer. Whoever has it installed and in use has registered it under this global name.
const REGISTRATION = Symbol.for('opentelemetry.js.api.1');

let loaded: typeof OpenTelemetry | null | undefined;

function openTelemetry(): typeof OpenTelemetry | null {
  if (!(REGISTRATION in globalThis)) return null;
  // It stays null if some other package brought its own copy, which this one cannot see.
  if (loaded === undefined) loaded = onDemand.openTelemetry() as typeof OpenTelemetry | null;
  return loaded;
}

/** The caller's trace context, to travel with a request. */
export function captureTrace(): Record<string, string> | undefined {
  const api = openTelemetry();
  if (!api) return undefined;
  const carrier = {};
  api.propagation.inject(api.context.active(), carrier);
  return Object.keys(carrier).length > 0 ? carrier : undefined;
}

/** What a span says of the worker that runs its batch. */
interface TracedWorker {
  readonly id: string;
  readonly broker: { readonly address: { readonly endpoint?: { host: string; port?: number } } };
}

/** Runs a batch inside a span that links to the callers of its requests, by the conventions for messaging spans. */
export function runTraced(taskName: string, run: BatchRun, worker: TracedWorker): Promise<void> {
  const api = openTelemetry();
  if (!api) return run.run();
  const { id: batchId, trigger, envelopes } = run.flushed;
  const { endpoint } = worker.broker.address;
  const links = envelopes.flatMap(({ id, extras }) => {
    const context = extras.trace && api.trace.getSpanContext(api.propagation.extract(api.ROOT_CONTEXT, extras.trace));
    return context ? [{ context, attributes: { 'messaging.message.id': id } }] : [];
  });
  const attributes = {
    'messaging.system': 'sheaf',
    'messaging.operation.name': 'process',
    'messaging.operation.type': 'process',
    'messaging.destination.name': taskName,
    'messaging.client.id': worker.id,
    'messaging.batch.message_count': envelopes.length,
    ...(envelopes.length === 1 && { 'messaging.message.id': envelopes[0]?.id }),
    ...(endpoint && { 'server.address': endpoint.host }),
    ...(endpoint?.port && { 'server.port': Number(endpoint.port) }),
    'sheaf.batch.id': batchId,
    'sheaf.batch.trigger': trigger,
  };
  const options = { kind: api.SpanKind.CONSUMER, root: true, links, attributes };
  return api.trace.getTracer('sheaf').startActiveSpan(`process ${taskName}`, options, async (span) => {
    await run.run();
    if (run.failed) {
      const error = recordError(run.failed.error);
      span.recordException(error);
      span.setAttribute('error.type', errorType(run.failed.error, error.name));
      span.setStatus({ code: api.SpanStatusCode.ERROR, message: error.message });
    }
    span.end();
  });
}

/** The class of an error, or the conventions' `_OTHER` for a thrown value that is no error. */
function errorType(thrown: unknown, name: string): string {
  if (name !== 'Error') return name;
  // A subclass that sets no name of its own inherits "Error".
  return types.isNativeError(thrown) ? thrown.constructor?.name || name : '_OTHER';
}
