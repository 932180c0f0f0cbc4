// Prometheus stores new series for each campaign name that it sees. A program that starts a campaign for each order
// would fill it, however few names one scrape has. So each task may bring in only so many names a day.

const MOST_NAMES = 50;
const DAY_MS = 86_400_000;

/** Decides which campaigns the metrics may name. */
export class CampaignNames {
  /** For each task, the names that scrapes gave in the last day, with when each was last given. */
  readonly #byTask = new Map<string, Map<string, number>>();

  /** Whether this scrape may name a campaign. One that was named before keeps its place while scrapes ask for it. */
  admit(task: string, campaign: string): boolean {
    const nowMs = Date.now();
    const names = this.#byTask.get(task) ?? new Map<string, number>();
    this.#byTask.set(task, names);
    for (const [name, namedAtMs] of names) if (nowMs - namedAtMs >= DAY_MS) names.delete(name);
    if (!names.has(campaign) && names.size >= MOST_NAMES) return false;
    names.set(campaign, nowMs);
    return true;
  }
}
