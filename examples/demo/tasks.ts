// The task of the bulk email example, and a callback for its campaigns.
import type { CampaignEnding } from 'sheaf';
import { app, sendEmail } from '../bulk-email/tasks.js';

export { app, sendEmail };

/** Tells a campaign's owner how it ended. */
export const tellOwner = app.task('tell-owner', {}, async (ending: CampaignEnding, owner: string) => {
  const text = `The campaign "${ending.name}" is ${ending.state}: ${ending.succeeded} sent, ${ending.failed} failed.`;
  await sendEmail.delay({ email: owner, name: 'Owner', subject: 'Your campaign has ended', text });
});
