/**
 * Tasks, workers, campaigns and their errors.
 * @module sheaf
 */
export { App } from './app.js';
export type { AppOptions, ConfigureOptions } from './app-options.js';
export { suggest } from './batch/check.js';
export {
  CampaignError,
  ClosedError,
  ConnectError,
  DecodeError,
  EncodeError,
  type ErrorRecord,
  FormatError,
  MaxRetriesError,
  NoOutcomeError,
  OptionError,
  QueueFullError,
  RedisFullError,
  ResultExpiredError,
  RevokedError,
  SchemaError,
  SheafError,
  SupersededError,
  TimeLimitError,
  TimeoutError,
  WorkerLostError,
} from './batch/errors.js';
export type { Logger } from './batch/logger.js';
export type { BatchMiddleware } from './batch/middleware.js';
export type { BatchesOptions, TaskOptions } from './batch/options.js';
export type { Priority } from './batch/priority.js';
export type { LimitOptions, Rate, RateOptions, SharedLimit } from './batch/rates.js';
export {
  type Batch,
  type Request,
  type RequestData,
  Retry,
  type RetryOptions,
  type ThrottleOptions,
  type Trigger,
} from './batch/request.js';
export type { Schema } from './batch/schema.js';
export type { Instant, Seconds } from './batch/time.js';
export type { BrokerOption, ClusterBroker } from './broker/address.js';
export type { CeleryOptions } from './celery/options.js';
export type { Call, CallOptions } from './client/call.js';
export { Campaign, type CampaignOptions, type CampaignPage, type CampaignSummary } from './client/campaign.js';
export { type DeadLetter, type DeadLetterPage, type DeadLetterSelection, DeadLetters } from './client/dead-letters.js';
export { Limit, type LimitStatus, type WindowStatus } from './client/limit.js';
export type { RecordedCall } from './client/local/record.js';
export type { Drained } from './client/local/recording.js';
export type { Middleware, OutgoingCall, SendMiddleware, SentCall } from './client/middleware.js';
export { AsyncResult, GroupResult, type Progress } from './client/results.js';
export { SendError } from './client/send-error.js';
export type {
  Backlog,
  FlushRule,
  HistoryPoint,
  KeyBacklog,
  KeyRest,
  Rest,
  TaskStats,
  TaskStatus,
  WorkerStatus,
} from './client/status.js';
export { type KeyOptions, TaskClient } from './client/task-client.js';
export { Batches, type BatchHandler, DefinedTask, Task, type TaskFunction, type TaskThis } from './client/tasks.js';
export type { WaitOptions } from './client/wait.js';
export type { ScheduleStatus } from './schedule/listing.js';
export type { ScheduleOptions } from './schedule/options.js';
export type { CampaignEnding, CampaignProgress, CampaignResult, CampaignState } from './store/campaigns.js';
export type { Result, Stage, State } from './store/results.js';
export type { StuckBatch } from './store/snapshot.js';
export type { BatchEndEvent, BatchEvent, Listener, RequestEvent, WorkerEvents } from './worker/events.js';
export type { WorkerOptions } from './worker/options.js';
export { Worker } from './worker/worker.js';
