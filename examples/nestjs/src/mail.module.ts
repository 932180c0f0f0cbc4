import { Module } from '@nestjs/common';
import { App } from 'sheaf';
import { MailTasks } from './mail-tasks';
import { Mailer } from './mailer';

@Module({
  providers: [
    // A factory gives each build of the module an app of its own. A shared app would refuse a task's second definition.
    { provide: App, useFactory: () => new App() },
    { provide: 'SENDER', useValue: 'shop@example.com' },
    Mailer,
    MailTasks,
  ],
  exports: [App, MailTasks],
})
export class MailModule {}
