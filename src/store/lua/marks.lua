-- What a flush or a purge of one key leaves for that key's requests which are not partitioned yet, or are delayed. Only
-- a worker can tell which those are, so the mark is applied as they reach the key. Its fields are a kind and a buffer:
--
--     flush    what was ready by this time is due
--     purge    what has this serial or a lower one is purged
--     purged   how many have been, that the caller has not counted yet
local bulk = require('bulk')
local keys = require('keys')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

-- A purge waits this long at most for the requests that are being partitioned, in order to count them.
M.COUNTED_MS = 15000

function M.get(kind, bufferName)
  return meta.marksUpTo > 0 and tonumber(call('HGET', keys.marks, kind .. bufferName)) or 0
end

function M.set(kind, bufferName, value)
  call('HSET', keys.marks, kind .. bufferName, bulk.digits(value))
  meta.marksUpTo = math.max(meta.marksUpTo, task.now, kind == 'purge' and meta.latestDueAt or 0)
end

-- Drops the marks once every request that they could be about has ended.
function M.sweep(endedBefore)
  if meta.marksUpTo == 0 or endedBefore <= meta.marksUpTo + M.COUNTED_MS then return end
  call('UNLINK', keys.marks)
  meta.marksUpTo = 0
end

return M
