import { execFileSync } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync } from 'node:fs';
import { connect, isIP } from 'node:net';
import { join } from 'node:path';
import { createServer } from 'node:tls';
import { Redis } from 'ioredis';
import { onTestFinished } from 'vitest';
import { startRedis } from '../../scripts/redis-server.js';

/** Makes a self-signed certificate for one host. `args` have a server use it, and trust it in its peers. */
export function makeCertificate(dir, host = '127.0.0.1') {
  const id = randomUUID();
  const [certFile, keyFile] = [join(dir, `${id}.pem`), join(dir, `${id}.key`)];
  const request = `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=${id}`;
  const names = ['-addext', `subjectAltName=${isIP(host) ? 'IP' : 'DNS'}:${host}`];
  execFileSync('openssl', [...request.split(' '), ...names, '-out', certFile, '-keyout', keyFile], { stdio: 'pipe' });
  return {
    certFile,
    cert: readFileSync(certFile),
    key: readFileSync(keyFile),
    args: ['--tls-cert-file', certFile, '--tls-key-file', keyFile, '--tls-ca-cert-file', certFile],
  };
}

/** Starts a Redis that speaks only TLS on its port, for the running test. `options` connect to it. */
export async function ownTlsRedis(argsFor = (_server) => ['--tls-auth-clients', 'no']) {
  let certificate = {};
  const server = await startRedis((starting) => {
    certificate = makeCertificate(starting.dir);
    return ['--port', 0, '--tls-port', starting.port, ...certificate.args, ...argsFor(starting)];
  });
  const { cert, key } = certificate;
  const options = { host: '127.0.0.1', port: server.port, tls: { ca: [cert], cert, key } };
  const client = new Redis(options).on('error', () => {});
  onTestFinished(async () => {
    client.disconnect();
    await server.stop();
  });
  return Object.assign(server, { certificate, options, client });
}

/**
 * Puts TLS in front of a plain Redis, as hosted services do, for the running test. Its certificate is for `host` alone.
 * `names` has each server name (SNI) that it was sent, and false for none.
 */
export async function ownTlsFront(redis, host, options = {}) {
  const { cert, key } = makeCertificate(redis.dir, host);
  const names = new Set();
  const sockets = new Set();
  const front = createServer({ cert, key, ...options }, (client) => {
    names.add(client.servername);
    const server = connect(redis.port, '127.0.0.1');
    for (const [from, to] of [
      [client, server],
      [server, client],
    ]) {
      from.on('error', () => {}).on('close', () => to.destroy());
      from.pipe(to);
    }
  }).on('connection', (socket) => sockets.add(socket));
  await once(front.listen(0, '127.0.0.1'), 'listening');
  const cut = () => {
    for (const socket of sockets) socket.destroy();
  };
  onTestFinished(() => {
    front.close();
    cut();
  });
  /** Closes every connection, and shows new ones another certificate. */
  const switchTo = (certificate) => {
    front.setSecureContext(certificate);
    cut();
  };
  return { host, port: front.address().port, cert, key, names, switchTo };
}
