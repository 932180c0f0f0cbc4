// For `sheaf -A src/worker.ts worker`. The command starts the worker, and closes the app on a signal.
import { NestFactory } from '@nestjs/core';
import { App } from 'sheaf';
import { MailModule } from './mail.module';

export default async function makeApp(): Promise<App> {
  const nest = await NestFactory.createApplicationContext(MailModule, { logger: false, abortOnError: false });
  return nest.get(App).onClose(() => nest.close());
}
