import { render, type VNode } from 'preact';
import type { Overview } from '../wire.js';
import { keepFresh, outage, overview } from './data/live.js';
import { route, viewOf } from './data/route.js';
import { Empty } from './parts/basics.js';
import { Notices } from './parts/notices.js';
import { Dialog } from './parts/question.js';
import { keepFocus } from './parts/steady.js';
import { Campaign } from './views/campaign.js';
import { Campaigns } from './views/campaigns.js';
import { OutageBanner, SignIn, TopBar } from './views/frame.js';
import { LookUp } from './views/look-up.js';
import { Sidebar } from './views/sidebar.js';
import { Tasks } from './views/tasks.js';

function Page(): VNode {
  const needsToken = outage.value?.of === 'token';
  return (
    <>
      <TopBar />
      {outage.value && !needsToken && <OutageBanner outage={outage.value} />}
      <main>
        {needsToken && <SignIn />}
        {overview.value ? <Board overview={overview.value} /> : !outage.value && <Empty>Loading…</Empty>}
      </main>
      <Notices />
      <Dialog />
    </>
  );
}

// A view's key is its address, so that nothing which was read or opened in one is left in the next.
function Board({ overview }: { overview: Overview }): VNode {
  const { request = '', task = '', campaign = '' } = route.value;
  const views = {
    request: <LookUp key={request} id={request} />,
    campaign: <Campaign key={`${task}\n${campaign}`} task={task} name={campaign} />,
    campaigns: <Campaigns tasks={overview.tasks} />,
    tasks: <Tasks overview={overview} />,
  };
  return (
    <div class="board" data-stale={outage.value && ''}>
      <div>{views[viewOf(route.value)]}</div>
      <Sidebar overview={overview} />
    </div>
  );
}

addEventListener('keydown', (event) => {
  const filter = document.getElementById('filter');
  if (event.key !== '/' || event.target instanceof HTMLInputElement || !filter) return;
  event.preventDefault();
  filter.focus();
});

const root = document.getElementById('page') as HTMLElement;
render(<Page />, root);
keepFocus(root);
keepFresh();
