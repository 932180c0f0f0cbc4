import { hash } from 'node:crypto';
import type { ConsumeMessage } from 'amqplib';
import { type Fields, isFields, isTooDeep } from '../fields.js';
import { ownHeaderNames } from '../message.js';
import { formatPython, Numeral } from '../python-json.js';
import type { Received, Wire } from '../transport.js';

// What RabbitMQ adds to a message that it has redelivered or dead-lettered.
const BROKER_HEADER = /^x-(death|(first|last)-death-.*|(delivery|acquired)-count)$/;
// Those of Celery's headers that say which call a message is, and who sent it.
const CALL_HEADERS = ['task', 'id', 'retries', 'eta', 'expires', 'group', 'group_index', 'parent_id', 'origin'];

/** A message from RabbitMQ. */
export class Delivery implements Received {
  constructor(private readonly message: ConsumeMessage) {}

  /**
   * AMQP gives a message no identity, and Celery's `retry()` and callers both reuse ids. So this covers what tells
   * two calls with one id apart, and nothing that a redelivery changes.
   */
  get fingerprint(): string {
    const { fields, properties, content } = this.message;
    const { headers = {}, correlationId, replyTo, priority } = properties;
    let call = `${correlationId} ${replyTo} ${priority}`;
    for (const name of CALL_HEADERS) call += ` ${spell(headers[name])}`;
    // RabbitMQ may reorder the headers when it adds one of its own, whose names start with `x-`.
    for (const name of ownHeaderNames(headers).sort()) {
      if (!name.startsWith('x-')) call += ` ${name} ${spell(headers[name])}`;
    }
    const digest = hash('sha1', `${call} ${content.toString('latin1')}`, 'base64');
    return (fields.redelivered ? 'r' : 'n') + digest.slice(0, 16);
  }

  unwrap(): Wire {
    const { headers = {}, correlationId, replyTo, priority, contentType } = this.message.properties;
    return {
      headers: withoutBrokerHeaders(headers),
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

function spell(value: unknown): unknown {
  if (typeof value !== 'object' || value === null) return value;
  return isTooDeep(value) ? '' : JSON.stringify(value);
}

function withoutBrokerHeaders(headers: Fields): Fields {
  if (!('x-death' in headers || 'x-delivery-count' in headers || 'x-acquired-count' in headers)) return headers;
  return Object.fromEntries(Object.entries(headers).filter(([name]) => !BROKER_HEADER.test(name)));
}

/** Turns times and decimals into text. amqplib gives such a value as an object that names its type under `!`. */
function fromField(field: unknown): unknown {
  if (Array.isArray(field)) return field.map(fromField);
  if (!isFields(field) || Buffer.isBuffer(field)) return field;
  const { '!': type, value } = field;
  if (type === 'timestamp') return new Date(Number(value) * 1000).toISOString();
  if (type === 'decimal') {
    const { digits, places } = value as { digits: number; places: number };
    // Python writes the digits as a signed integer, and amqplib reads them as unsigned.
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
