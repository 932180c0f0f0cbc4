import { Injectable } from '@nestjs/common';
import { App, type Batches } from 'sheaf';
import { Mailer } from './mailer';

/** The tasks are defined in a constructor, so their handlers can use the services that it is given. */
@Injectable()
export class MailTasks {
  readonly welcome: Batches<[address: string], string>;

  constructor(app: App, mailer: Mailer) {
    this.welcome = app.batches('welcome', { flushEvery: 3, flushInterval: 2 }, async (requests) => {
      const receipts = await mailer.sendAll(requests.map((request) => request.args[0]));
      for (const [index, request] of requests.entries()) request.resolve(receipts[index]);
    });
  }
}
