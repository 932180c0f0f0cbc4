// Redis has no headers or properties, so kombu wraps a whole message in one JSON object.
import { randomUUID } from 'node:crypto';
import { decodeText, type Fields, fieldsOf } from '../fields.js';
import { formatPython, parsePython } from '../python-json.js';
import type { Received, Sending, Wire } from '../transport.js';

/** A message from one of Celery's lists. */
export class Wrapped implements Received {
  constructor(private readonly bytes: Buffer) {}

  unwrap(): Wire {
    const text = decodeText(this.bytes);
    const wrapper = fieldsOf(parseQuickly(text), 'it');
    const properties = fieldsOf(wrapper.properties ?? {}, 'properties');
    const { body, keptIn } = wrapper;
    const encoding = properties.body_encoding === 'base64' ? 'base64' : 'utf8';
    return {
      headers: fieldsOf(wrapper.headers ?? {}, 'headers'),
      exactHeaders: () => (parsePython(text) as { headers: Fields }).headers,
      correlationId: properties.correlation_id,
      replyTo: properties.reply_to,
      priority: properties.priority,
      contentType: wrapper['content-type'],
      body: typeof body === 'string' ? Buffer.from(body, encoding) : undefined,
      keptIn: typeof keptIn === 'string' ? keptIn : undefined,
    };
  }

  whole(): Buffer {
    return this.bytes;
  }
}

/**
 * Tries `JSON.parse` first. Digits in ids and base64 would often send `parsePython` down its slow path, which only a
 * caller's own header can need. `exactHeaders` reads those.
 */
function parseQuickly(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return parsePython(text);
  }
}

/** Writes a message for one of Celery's lists. */
export function wrap({ queue, correlationId, replyTo = '', priority = 0, headers, body }: Sending): string {
  return formatPython({
    body: Buffer.from(body).toString('base64'),
    'content-encoding': 'utf-8',
    'content-type': 'application/json',
    headers,
    properties: {
      correlation_id: correlationId,
      reply_to: replyTo,
      delivery_mode: 2,
      delivery_info: { exchange: '', routing_key: queue },
      priority,
      body_encoding: 'base64',
      delivery_tag: randomUUID(),
    },
  });
}
