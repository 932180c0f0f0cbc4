-- Workers and their leases. A worker has one lease for all its takes of a task. A separate thread renews it, so a
-- handler that blocks the event loop does not lose its batch.
local buffers = require('buffers')
local bulk = require('bulk')
local campaigns = require('campaigns')
local claims = require('claims')
local history = require('history')
local ids = require('ids')
local keys = require('keys')
local letters = require('letters')
local marks = require('marks')
local receipts = require('receipts')
local rollback = require('rollback')
local stream = require('stream')
local takes = require('takes')
local task = require('task')
local turns = require('turns')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

-- A take whose partitioning has made no progress for this long is offered to the others.
local PARTITION_MS = 700
-- What one round of housekeeping removes at most.
local SWEEP_KEYS, SWEEP_RUNS = 1000, 5

-- The score is when the worker becomes suspect: half a lease from now.
function M.renew(worker, leaseMs)
  call('ZADD', keys.leases, bulk.digits(task.now + leaseMs / 2), worker)
end

-- Makes a worker known, with every take number up to this one used.
function M.join(worker, number, leaseMs, isOnCluster)
  local key = keys.worker .. worker
  local last = math.max(tonumber(call('HGET', key, 'lastTake')) or 0, number)
  call('HSET', key, 'lastTake', last, 'leaseMs', leaseMs, 'onCluster', isOnCluster and '1' or '0')
  M.renew(worker, leaseMs)
end

-- Each worker numbers its takes. A copy that arrives late, or after its worker left, would be run by nobody.
function M.useNumber(worker, number)
  local last = tonumber(call('HGET', keys.worker .. worker, 'lastTake'))
  if not last or number <= last then return false end
  call('HSET', keys.worker .. worker, 'lastTake', bulk.digits(number))
  return true
end

-- Whether a worker's process still exists, though it may be blocked or frozen.
function M.isAlive(worker)
  return call('ZSCORE', keys.leases, worker) ~= false and wake.notify(worker)
end

function M.hasOrphan()
  local _, recoverAt = bulk.first(keys.orphans)
  return recoverAt <= task.now
end

-- Removes every trace of a worker, and leaves its takes for recovery.
local function dismiss(worker)
  for _, id in ipairs(call('HKEYS', keys.takes)) do
    if takes.ownerOf(id) == worker then takes.orphan(id) end
  end
  wake.retire(worker)
  call('ZREM', keys.leases, worker)
  call('DEL', keys.worker .. worker)
  stream.forgetConsumer(worker)
end

-- A lease expires in two steps, and the second counts only time in which workers were being heard. Otherwise the first
-- worker back after Redis was away would declare all the others dead.
local function expireLeases(leaseMs)
  if task.now - meta.beatAt > leaseMs / 2 then meta.awakeAt = task.now end
  meta.beatAt = task.now
  local overdue = call('ZRANGE', keys.leases, '-inf', task.now, 'BYSCORE', 'LIMIT', '0', '500', 'WITHSCORES')
  for i = 1, #overdue, 2 do
    local worker, overdueAt = overdue[i], tonumber(overdue[i + 1])
    local suspectedAt, itsLeaseMs = unpack(call('HMGET', keys.worker .. worker, 'suspectedAt', 'leaseMs'))
    if (tonumber(suspectedAt) or 0) < math.max(overdueAt, meta.awakeAt) then
      call('HSET', keys.worker .. worker, 'suspectedAt', task.now)
    elseif task.now - suspectedAt >= (itsLeaseMs or leaseMs) / 2 then
      dismiss(worker)
    end
  end
end

-- No key gets a request while one take is being partitioned, so that cannot wait for a lease. A take with a request
-- that is running alone does wait, since only a death can convict that request.
local function offerSlowPartition()
  local id = meta.partition
  if id == '' or task.now - meta.partitionAt < PARTITION_MS or takes.isOrphan(id) then return end
  if call('HEXISTS', keys.takeState .. id, 'alone') == 1 or call('ZCARD', keys.leases) == 1 then return end
  takes.orphan(id)
  wake.restart()
end

-- Renews a worker's lease, and ends the leases of workers that have gone quiet.
function M.heartbeat(args)
  local key = keys.worker .. args.worker
  -- The worker's own thread may have joined again since it was dismissed, but only a heartbeat stores the info.
  local wasForgotten = call('HSET', key, 'info', args.info) == 1
  call('HSET', key, 'leaseMs', args.leaseMs)
  M.renew(args.worker, args.leaseMs)
  local mustReport = rollback.mustReport(args.worker, args.seenSerial)
  expireLeases(args.leaseMs)
  if args.isBlocked then wake.passOn(args.worker) end
  offerSlowPartition()
  -- A backlog that nothing settles, as under a pause, still shows in the history.
  history.noteBacklog()
  return {
    wasForgotten = wasForgotten,
    shouldTake = args.isBlocked or meta.isHeld == 1 or wake.isOverdue(),
    shouldRecover = M.hasOrphan(),
    shouldTend = campaigns.needTending(),
    lostSerial = mustReport and args.seenSerial or nil,
  }
end

-- A revoke that came too late is remembered until its request has ended.
local function sweepNoRetry()
  local fields = call('HRANDFIELD', keys.noRetry, '500', 'WITHVALUES')
  for i = 1, #fields, 2 do
    local place = ids.find(fields[i + 1])
    local letter = not place and letters.latest(fields[i + 1])
    -- The owner of a provisional letter may yet ask for a retry.
    local request = place or letter and letter.request
    if not request or request.serial ~= tonumber(fields[i]) then call('HDEL', keys.noRetry, fields[i]) end
  end
end

-- A worker's slow round of housekeeping. It leaves for recovery any take that Redis thinks the worker holds and that is
-- not `held`: going back in time can undo a settle, and a live worker's lease would cover that take for ever.
function M.poll(args)
  -- A request that Redis has lost may still be running, so this worker's report must not say that it has ended.
  local hasLostWrites = rollback.isLost(args.seenSerial)
  local isHeld = {}
  for _, id in ipairs(args.held) do
    isHeld[id] = true
  end
  local endedBefore = math.min(task.now, buffers.oldestAnywhere(), turns.oldestAside())
  for id, take in pairs(takes.all()) do
    local owner, number = takes.ownerOf(id)
    if owner == args.worker and number <= args.lastNumber and not isHeld[id] then takes.orphan(id) end
    endedBefore = math.min(endedBefore, take.oldest)
  end

  local key = keys.worker .. args.worker
  if not args.stuck then
    call('HDEL', key, 'stuck')
  elseif call('EXISTS', key) == 1 then
    call('HSET', key, 'stuck', args.stuck)
  end
  rollback.sweepReports(endedBefore)
  local hasMoreMarks = marks.sweep(endedBefore, SWEEP_KEYS)
  sweepNoRetry()
  local hasMoreKeys, hasMoreClaims = receipts.sweep(SWEEP_KEYS), claims.sweep(SWEEP_RUNS)
  return {
    endedBeforeMs = meta.migration == 0 and not hasLostWrites and endedBefore or 0,
    hasMoreToSweep = hasMoreKeys or hasMoreClaims or hasMoreMarks,
  }
end

-- Hands a worker's wake and timer to an idle one, because it is busy, is stopping, or leaves. The takes that it still
-- holds when it leaves are left for recovery.
function M.stepAside(args)
  -- What it ran would be forgotten with it.
  if args.reason == 'leaving' and rollback.mustReport(args.worker, args.seenSerial) then
    return { mustReport = true }
  end
  local act = ({ busy = wake.passOn, stopping = wake.retire, leaving = dismiss })[args.reason]
  act(args.worker)
end

return M
