import { ConnectError, FormatError, RedisFullError, SheafError } from '../batch/errors.js';

/** Redis gave no answer to a command, which may or may not have run. */
export class NoReplyError extends ConnectError {
  constructor(
    message: string,
    /** False if it certainly did not run, and never will. */
    readonly mayHaveRun: boolean,
  ) {
    super(message);
  }
}

/** TLS to a server could not be set up. */
export class TlsError extends ConnectError {}

/** A command had no connection to go out on. */
export class UnsentError extends Error {}

/** A command ran, but the replicas did not say that they have its writes. */
export class ReplicationError extends Error {}

const PASSING_REFUSAL =
  /^(LOADING|READONLY|TRYAGAIN|CLUSTERDOWN|MASTERDOWN|BUSY |NOREPLICAS|UNBLOCKED|MOVED|ASK |NOSCRIPT|ERR max number)/;
const BAD_CREDENTIALS = /^(WRONGPASS|NOAUTH)/;
const TLS_FAILURE = /CERT|CRL|SELF_SIGNED|UNABLE_TO_|INVALID_(CA|PURPOSE)|PATH_LENGTH|ERR_(O?SSL|TLS)|^EPROTO$/;
const UNKNOWN_AUTHORITY = /SELF_SIGNED|UNABLE_TO_(GET_ISSUER|VERIFY_LEAF)/;

/** Whether the same command may succeed in a moment. That is so for every fault of the connection. */
export function isPassing(error: unknown): boolean {
  if (error instanceof SheafError) return false;
  return !isRefusal(error) || PASSING_REFUSAL.test(error.message);
}

/** Whether Redis itself gave the reason, which shows that the connection works. */
export function isFromRedis(error: unknown): error is Error {
  return isRefusal(error) || error instanceof ReplicationError;
}

/** Whether a command that failed in this way may have run, or may yet. */
export function leavesDoubt(error: unknown): boolean {
  return !(isRefusal(error) || error instanceof UnsentError);
}

/** Turns a refusal from Redis into an error that says what to do. It drops ioredis's error, which quotes the arguments. */
export function explainRefusal(error: unknown, label: string): SheafError {
  if (error instanceof SheafError) return error;
  const cause = new Error(withoutArguments((error as Error).message));
  const newerFormat = /^SHEAF_FORMAT (.*)/.exec(cause.message);
  if (newerFormat) return new FormatError(`${newerFormat[1]}. Upgrade Sheaf; the data was left alone.`);
  if (/\bOOM\b/.test(cause.message)) {
    const advice =
      'Stored results are a likely cause: lower resultExpires or set ignoreResult. ' +
      'Otherwise raise maxmemory, or let workers drain the backlog.';
    return new RedisFullError(`Redis at ${label} is full, and refused the call. ${advice}`, { cause });
  }
  return (
    explainHandshake(cause, label) ??
    new ConnectError(`Redis at ${label} refused a command: ${cause.message}`, { cause })
  );
}

/** The error for a failed attempt to connect, if trying again cannot help. */
export function explainHandshake(error: Error & { code?: string }, label: string): ConnectError | undefined {
  if (BAD_CREDENTIALS.test(error.message)) {
    return new ConnectError(`Redis at ${label} needs another user name or password. Check the broker URL.`);
  }
  return explainTls(error, `Redis at ${label}`);
}

/** The error for a socket that failed, if TLS was the cause. */
export function explainTls(error: Error & { code?: string }, server: string): TlsError | undefined {
  if (!TLS_FAILURE.test(error.code ?? '')) return undefined;
  const advice = UNKNOWN_AUTHORITY.test(error.code ?? '')
    ? 'To trust it, name its authority: add ?ca=/path/to/ca.pem to the URL, or give tls.ca.'
    : 'Check the scheme and the certificate.';
  return new TlsError(`TLS to ${server} failed: ${error.message.trim()}. ${advice}`);
}

/** The message for a Redis that cannot be reached, or has not taken a command in time. */
export function noAnswer(label: string, lastFault: (Error & { code?: string }) | undefined): string {
  if (lastFault instanceof TlsError) return lastFault.message;
  const detail = lastFault && lastFault.code !== 'ECONNREFUSED' && withoutArguments(lastFault.message);
  if (isFromRedis(lastFault)) return `Redis at ${label} is not ready (${detail}).`;
  return `no Redis answers at ${label}${detail ? ` (${detail})` : ''}. Start one, or set SHEAF_BROKER_URL.`;
}

function isRefusal(error: unknown): error is Error & { name: 'ReplyError' } {
  return (error as Error | undefined)?.name === 'ReplyError';
}

// Redis quotes the arguments of a command that it does not know, even if that is AUTH.
function withoutArguments(message: string): string {
  return message.replace(/, with args beginning with.*/s, '');
}
