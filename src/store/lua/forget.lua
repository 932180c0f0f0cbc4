-- Removes a task that holds nothing and that no worker serves. Its results and its history are left to expire.
local backlog = require('backlog')
local campaigns = require('campaigns')
local keys = require('keys')
local letters = require('letters')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local STEP_COUNT = 500

local function obstacle()
  if call('ZCOUNT', keys.leases, task.now, '+inf') > 0 then return 'workers' end
  if backlog.size() + call('HLEN', keys.takes) + meta.migration > 0 then return 'requests' end
  if letters.count() > 0 then return 'letters' end
  if call('ZCARD', keys.activeCampaigns) > 0 then return 'campaigns' end
  if call('HLEN', keys.savedSchedules) > 0 then return 'schedules' end
  if call('EXISTS', keys.outbox, keys.outboxPage, keys.callbacks, keys.callbacksPage) > 0 then return 'outbox' end
end

-- Removes some of the keys that a sorted set lists, under one start or two, and gives whether there were any.
local function removeListed(index, start, otherStart)
  local popped = call('ZPOPMIN', index, STEP_COUNT)
  for i = 1, #popped, 2 do
    call('UNLINK', start .. popped[i], (otherStart or start) .. popped[i])
  end
  return #popped > 0
end

-- Makes one step. Each looks again whether the task is still empty, and leaves it whole if it is not the last.
function M.step(args)
  local refusal = obstacle()
  if refusal then return { refusal = refusal } end
  if
    campaigns.removeSome(STEP_COUNT)
    or removeListed(keys.expiries, keys.base)
    or removeListed(keys.celerySeenEnds, keys.celerySeenIn, keys.celeryChunk)
    or removeListed(keys.leases, keys.worker)
  then
    return { hasMore = true }
  end
  for _, name in ipairs(args.names) do
    call('UNLINK', keys.base .. name)
  end
  task.noteRemoved()
  return {}
end

return M
