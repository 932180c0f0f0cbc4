// A process that stands in for a bulk API. It answers each call after the milliseconds in its first argument.
import { createServer } from 'node:http';
import type { AddressInfo } from 'node:net';

const callMs = Number(process.argv[2]);
const server = createServer((call, reply) => call.resume().on('end', () => setTimeout(() => reply.end(), callMs)));
server.listen(0, '127.0.0.1', () => process.send?.((server.address() as AddressInfo).port));
process.on('disconnect', () => process.exit());
