-- The wake state, which no other module touches: who is idle, who holds the flush timer, and for when.
--
-- One idle worker is woken, not all. A worker is either in the idle set or about to take, so waking nobody is safe when
-- the set is empty. `meta.timerAt` remembers what workers were last told, so most requests wake no one.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

-- A worker that was told to look and has not done so after this long may be blocked, frozen or dead.
local OVERDUE_MS = 100

-- Wakes one worker. Gives false if it is not listening, which means that it has gone, except on a Cluster, where it may
-- listen on another node.
function M.notify(worker)
  return redis.pcall('PUBLISH', keys.wakeChannel .. worker, '') ~= 0
    or call('HGET', keys.worker .. worker, 'onCluster') == '1'
end

local function wakeOne()
  local keeper = meta.keeper
  meta.keeper = nil
  -- The keeper of the timer is first, so that its timer does not fire for nothing later.
  if keeper ~= 0 and call('ZREM', keys.idle, keeper) == 1 and M.notify(keeper) then return end
  repeat
    local worker = call('ZPOPMIN', keys.idle)[1]
  until not worker or M.notify(worker)
end

-- Whether a worker is due to look already, so that nothing more needs announcing.
function M.isPending()
  return meta.timerAt <= task.now
end

function M.isOverdue()
  return meta.timerAt < task.now - OVERDUE_MS
end

-- Sees that some worker looks at the task by this time.
function M.announce(dueAt)
  dueAt = math.max(dueAt, meta.busyUntil, task.now)
  if dueAt >= meta.timerAt or meta.isPaused == 1 then return end
  meta.timerAt = dueAt
  wakeOne()
end

-- Has a worker look now, whatever the others were told.
function M.restart()
  meta.timerAt, meta.busyUntil = format.NEVER, nil
  M.announce(task.now)
end

-- No batch can start before this time, so announcing an earlier one is of no use. NEVER lasts until `unblock`,
-- and nil ends the block.
function M.blockUntil(at)
  meta.busyUntil = at
end

-- For when what held batches up may be gone. Without `isCertain`, it acts only if an exclusive batch held them up.
function M.unblock(isCertain)
  if meta.busyUntil < format.NEVER and not isCertain then return end
  meta.busyUntil = nil
  M.announce(task.now)
end

-- Until when a batch that is due waits for the task's rates, if one does.
function M.limitedUntil()
  return meta.busyUntil > task.now and meta.busyUntil < format.NEVER and meta.busyUntil
end

-- For a worker that cannot act on a wake or its timer.
function M.passOn(worker)
  call('ZREM', keys.idle, worker)
  if meta.timerAt < format.NEVER and (meta.keeper == worker or meta.keeper == 0) then wakeOne() end
end

-- For a worker that will take no more. Wakes are judged by the rule of the worker that took last, so another must look.
function M.retire(worker)
  call('ZREM', keys.idle, worker)
  M.restart()
end

-- Ends a take after which the worker asks a shared limit and comes straight back, so no other need be woken. If it
-- does not come, the task is soon overdue. Gives its wait.
function M.expectBack(worker)
  call('ZREM', keys.idle, worker)
  meta.timerAt, meta.keeper = math.min(meta.timerAt, task.now), nil
  return 0
end

-- Ends a take: leaves someone in charge of the next flush, and gives this worker's wait, if it is to set a timer.
function M.afterTake(worker, dueAt, isAway)
  if dueAt <= task.now or isAway then
    -- This worker takes again when it can. That may be a while, so another is told too.
    call('ZREM', keys.idle, worker)
    meta.timerAt = math.max(dueAt, math.min(meta.timerAt, task.now))
    if dueAt < format.NEVER then
      wakeOne()
    else
      meta.keeper = nil
    end
    return 0
  end
  call('ZADD', keys.idle, 'NX', bulk.digits(task.now), worker)
  if dueAt == meta.timerAt and meta.keeper ~= 0 and meta.keeper ~= worker then return nil end
  meta.timerAt, meta.keeper = dueAt, dueAt < format.NEVER and worker or nil
  return dueAt < format.NEVER and dueAt - task.now or nil
end

return M
