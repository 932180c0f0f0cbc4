import { Module, type OnApplicationBootstrap, type OnModuleDestroy } from '@nestjs/common';
import { App } from 'sheaf';
import { MailModule } from './mail.module';

/** The root module of a program that runs its own worker. */
@Module({ imports: [MailModule] })
export class ServerModule implements OnApplicationBootstrap, OnModuleDestroy {
  constructor(private readonly app: App) {}

  async onApplicationBootstrap(): Promise<void> {
    await this.app.worker().start();
  }

  // Nest destroys the root module first, so running batches finish while their services are still open.
  async onModuleDestroy(): Promise<void> {
    await this.app.close();
  }
}
