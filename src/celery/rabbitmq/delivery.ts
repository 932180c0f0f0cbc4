import { hash } from 'node:crypto';
import type { ConsumeMessage } from 'amqplib';
import { type Fields, isFields, isTooDeep } from '../fields.js';
import { formatPython, Numeral } from '../python-json.js';
import type { Received, Wire } from '../transport.js';

// What RabbitMQ adds to a message that it has redelivered or dead-lettered.
const BROKER_HEADER = /^x-(death|(first|last)-death-.*|(delivery|acquired)-count)$/;

/** A message from RabbitMQ. */
export class Delivery implements Received {
  constructor(private readonly message: ConsumeMessage) {}

  /** Celery's `retry()` reuses an id, and so may a caller, so the id is not enough. */
  get fingerprint(): string {
    const { fields, properties, content } = this.message;
    const { task, id = properties.correlationId, retries, eta } = properties.headers ?? {};
    const call = [task, id, retries, eta].map((header) => (typeof header === 'object' ? '' : header)).join(' ');
    const digest = hash('sha1', `${call} ${content.toString('latin1')}`, 'base64');
    return (fields.redelivered ? 'r' : 'n') + digest.slice(0, 16);
  }

  unwrap(): Wire {
    const { headers = {}, correlationId, replyTo, priority, contentType } = this.message.properties;
    return {
      headers: withoutBrokers(headers),
      exactHeaders: () => fromField(headers) as Fields,
      correlationId,
      replyTo,
      priority,
      contentType,
      body: this.message.content,
    };
  }

  /** In the form that Celery gives a message on Redis. */
  whole(): Buffer {
    const { headers, correlationId, replyTo, priority, contentType, contentEncoding } = this.message.properties;
    const wrapper = {
      body: this.message.content.toString('base64'),
      'content-encoding': contentEncoding,
      'content-type': contentType,
      headers: isTooDeep(headers) ? undefined : headers,
      properties: { correlation_id: correlationId, reply_to: replyTo, priority, body_encoding: 'base64' },
    };
    return Buffer.from(formatPython(wrapper));
  }
}

function withoutBrokers(headers: Fields): Fields {
  if (!('x-death' in headers || 'x-delivery-count' in headers || 'x-acquired-count' in headers)) return headers;
  return Object.fromEntries(Object.entries(headers).filter(([name]) => !BROKER_HEADER.test(name)));
}

/** amqplib gives a value of some types as an object that names the type under `!`. Times and decimals become text. */
function fromField(field: unknown): unknown {
  if (Array.isArray(field)) return field.map(fromField);
  if (!isFields(field) || Buffer.isBuffer(field)) return field;
  const { '!': type, value } = field;
  if (type === 'timestamp') return new Date(Number(value) * 1000).toISOString();
  if (type === 'decimal') {
    const { digits, places } = value as { digits: number; places: number };
    // It is read as unsigned, and Python writes it with a sign.
    return ((digits | 0) / 10 ** places).toFixed(places);
  }
  const table = type === 'table' ? (value as Fields) : field;
  return Object.fromEntries(Object.entries(table).map(([key, inner]) => [key, fromField(inner)]));
}

/** Headers as amqplib writes them. */
export function toTable(headers: Fields): Fields {
  const toField = (value: unknown): unknown => {
    if (value instanceof Numeral) return { '!': 'double', value: Number(value) };
    if (Array.isArray(value)) return value.map(toField);
    return isFields(value) ? { '!': 'table', value: toTable(value) } : value;
  };
  return Object.fromEntries(Object.entries(headers).map(([key, value]) => [key, toField(value)]));
}
