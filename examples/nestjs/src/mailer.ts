import { Inject, Injectable } from '@nestjs/common';

/** Stands for a mail provider's client. */
@Injectable()
export class Mailer {
  @Inject('SENDER') private readonly sender!: string;

  /** Sends to all the addresses in one call, and gives a receipt for each. */
  async sendAll(addresses: string[]): Promise<string[]> {
    console.log(`${this.sender} sends ${addresses.length} emails in one call`);
    return addresses.map((address) => `sent to ${address}`);
  }

  onModuleDestroy(): void {
    console.log('the mailer is closed');
  }
}
