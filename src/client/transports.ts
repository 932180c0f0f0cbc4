import type { Definition } from '../batch/definition.js';
import type { Logger } from '../batch/logger.js';
import type { Broker } from '../store/broker.js';
import { EagerTransport } from './local/eager.js';
import { RecordTransport } from './local/record.js';
import type { Recording } from './local/recording.js';
import type { PendingCalls } from './pending-calls.js';
import { RedisTransport, type Transport } from './transport.js';

/** What the transports need from their app. An eager app has neither a broker nor a recording. */
interface Host {
  readonly broker: Broker | undefined;
  readonly recording: Recording | undefined;
  readonly definitions: ReadonlyMap<string, Definition>;
  readonly logger: Logger;
  readonly pending: PendingCalls;
}

/** The transports of an app, one for each task name. They all lead to Redis, to a recording, or straight to handlers. */
export class Transports {
  readonly #byTask = new Map<string, Transport>();

  constructor(private readonly host: Host) {}

  of(taskName: string): Transport {
    const transport = this.#byTask.get(taskName) ?? this.#make(taskName);
    this.#byTask.set(taskName, transport);
    return transport;
  }

  /** The same transport, if the app records. */
  recorderOf(taskName: string): RecordTransport | undefined {
    const transport = this.of(taskName);
    return transport instanceof RecordTransport ? transport : undefined;
  }

  /** Waits for the requests that are being sent, and then ends every wait for a result. */
  async close(): Promise<void> {
    await Promise.all([...this.#byTask.values()].map((transport) => transport.drain()));
    for (const transport of this.#byTask.values()) transport.close();
  }

  #make(taskName: string): Transport {
    const { broker, recording, definitions, logger, pending } = this.host;
    if (broker) return new RedisTransport(broker, taskName);
    const find = (): Definition | undefined => definitions.get(taskName);
    const local = { taskName, find, logger, pending, transportOf: (name: string) => this.of(name) };
    return recording ? new RecordTransport(local, recording) : new EagerTransport(local);
  }
}
