import { Test } from '@nestjs/testing';
import { App } from 'sheaf';
import { MailModule } from './mail.module';
import { MailTasks } from './mail-tasks';
import { Mailer } from './mailer';

const sendAll = jest.fn(async (addresses: string[]) => addresses);
let app: App;
let tasks: MailTasks;

// Each test builds the module again, with an app that records its calls and needs no Redis.
beforeEach(async () => {
  sendAll.mockClear();
  app = new App({ record: true });
  const module = await Test.createTestingModule({ imports: [MailModule] })
    .overrideProvider(App)
    .useValue(app)
    .overrideProvider(Mailer)
    .useValue({ sendAll })
    .compile();
  tasks = module.get(MailTasks);
});

afterEach(() => app.close());

test('a call sends nothing by itself', async () => {
  await tasks.welcome.delay('ada@example.com');
  expect(tasks.welcome.recorded.map(({ args }) => args)).toEqual([['ada@example.com']]);
  expect(sendAll).not.toHaveBeenCalled();
});

test('the mailer is given three addresses at a time', async () => {
  for (const address of ['a', 'b', 'c', 'd']) await tasks.welcome.delay(address);
  await app.drain();
  expect(sendAll.mock.calls).toEqual([[['a', 'b', 'c']], [['d']]]);
});
