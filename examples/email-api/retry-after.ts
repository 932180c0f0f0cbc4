/** The seconds to wait after a 429. Retry-After may be a number of seconds, a date, or missing. */
export function retryAfter(reply: Response): number {
  const header = reply.headers.get('retry-after') ?? '';
  const seconds = /^[\d.]+$/.test(header) ? Number(header) : (Date.parse(header) - Date.now()) / 1000;
  return Number.isNaN(seconds) ? 5 : Math.min(Math.max(seconds, 1), 86_400);
}
