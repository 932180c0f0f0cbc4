-- The ages of parked requests. A retry is older than its position shows, so while it is ready, a second sorted set has
-- its age.
local format = require('format')
local keys = require('keys')
local parked = require('parked')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

function M.note(request)
  if request.age == request.readyAt then return end
  meta.retried = meta.retried
    + call('ZADD', keys.retryAges, '0', parked.position(request.lane, request.age, request.serial))
end

function M.forget(request)
  if request.age == request.readyAt then return end
  meta.retried = meta.retried - call('ZREM', keys.retryAges, parked.position(request.lane, request.age, request.serial))
end

function M.oldestRetry(lane)
  local first = meta.retried > 0
    and call('ZRANGEBYLEX', keys.retryAges, '[' .. lane, '(' .. parked.endOf(lane), 'LIMIT', '0', '1')[1]
  return first and tonumber(first:sub(#lane + 1, #lane + format.TIME_DIGITS)) or format.NEVER
end

-- The age of the oldest request in a lane that has some that are ready.
function M.oldestIn(lane)
  return math.min(parked.parse(parked.first(lane)).readyAt, M.oldestRetry(lane))
end

return M
