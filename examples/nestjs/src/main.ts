// Calls the task and runs it, in one process.
import { NestFactory } from '@nestjs/core';
import { MailTasks } from './mail-tasks';
import { ServerModule } from './server.module';

async function main(): Promise<void> {
  const nest = await NestFactory.createApplicationContext(ServerModule, { logger: ['warn', 'error'] });
  nest.enableShutdownHooks();
  const addresses = ['ada@example.com', 'bob@example.com', 'eve@example.com'];
  const results = await nest.get(MailTasks).welcome.delayMany(addresses, (address) => ({ args: [address] }));
  for (const receipt of await results.get({ timeout: 30 })) console.log(receipt);
  await nest.close();
}

void main();
