import { createTransport, type NodemailerError } from 'nodemailer';
import { App } from 'sheaf';
import { z } from 'zod';

export const app = new App();

const Email = z.object({
  email: z.email(),
  name: z.string(),
  subject: z.string().default('News from the farm'),
  text: z.string().default('The harvest is in.'),
});

/** Sends one email, by default the newsletter, through the server at SMTP_URL. Its result is the Message-ID. */
export const sendEmail = app.batches(
  'send-email',
  {
    flushEvery: 50,
    flushInterval: 2,
    rateLimit: { requests: '100/s' }, // for all workers together
    retryDelay: 1, // a real mail server would want minutes
    schema: [Email],
    resultSchema: z.string(),
  },
  async (requests, batch) => {
    const url = process.env.SMTP_URL;
    if (!url) throw new Error('SMTP_URL is not set.');
    // The whole batch shares one connection.
    const mailer = createTransport({ url, pool: true, maxConnections: 1 });
    for (const request of requests) {
      if (batch.signal.aborted) {
        request.release(); // this worker is stopping, so another sends it
        continue;
      }
      const [{ email, name, subject, text }] = request.args;
      try {
        const { messageId } = await mailer.sendMail({
          from: 'news@example.com',
          to: { name, address: email },
          subject,
          text: `Hello ${name},\n\n${text}\n`,
        });
        request.resolve(messageId);
      } catch (error) {
        // A 5xx reply is final, and leaves a dead letter. A 4xx reply, or none, is worth another try.
        if ((error as NodemailerError).permanent) request.reject(error);
        else request.retry({ error });
      }
    }
    mailer.close();
  },
);
