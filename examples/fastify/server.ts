import Fastify, { type FastifyInstance } from 'fastify';
import { Registry } from 'prom-client';
import { dashboardHandler } from 'sheaf/dashboard';
import { registerMetrics } from 'sheaf/metrics';
import { createTasks } from './tasks.js';

const SIGN_UP = { type: 'object', required: ['email'], properties: { email: { type: 'string' } } };

/** A web server with a worker inside it, the dashboard at /queues, and Prometheus metrics at /metrics. */
export function createServer(dashboardToken: string): FastifyInstance {
  const server = Fastify({ logger: { level: 'warn' } });
  const { app, welcome } = createTasks();
  app.configure({ logger: server.log });

  const worker = app.worker();
  server.addHook('onReady', () => worker.start());
  // Fastify runs this once its own requests have ended, so none of them meets a closed app.
  server.addHook('onClose', () => app.close());

  server.post<{ Body: { email: string } }>('/sign-ups', { schema: { body: SIGN_UP } }, async (request, reply) => {
    const { id } = await welcome.delay(request.body.email);
    return reply.code(202).send({ id });
  });

  // The server's own metrics can go in the same registry.
  const registry = registerMetrics(app, { registry: new Registry() });
  server.get('/metrics', async (_request, reply) => reply.type(registry.contentType).send(await registry.metrics()));
  server.get('/healthz', (_request, reply) => reply.code(worker.isHealthy ? 200 : 503).send());

  const dashboard = dashboardHandler(app, { basePath: '/queues', token: dashboardToken });
  for (const path of ['/queues', '/queues/*']) {
    server.all(path, (request, reply) => {
      // The dashboard writes the response itself.
      reply.hijack();
      return dashboard(request.raw, reply.raw);
    });
  }
  return server;
}
