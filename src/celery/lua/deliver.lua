-- Gives a task its portion of a chunk of Celery's messages. celery/hand-over.ts has the steps.
local admit = require('admit')
local finish = require('finish')
local keys = require('keys')
local receipts = require('receipts')
local task = require('task')

local M = {}
local call = redis.call

-- Admits requests, and keeps rejected messages as dead letters, unless the task has them already.
function M.portion(args)
  local mark = keys.celeryChunk .. args.chunk
  local count = tonumber(call('GET', mark)) or 0
  if task.now > args.permitMs then return { count = count, nowMs = task.now } end
  -- The write that a full Redis refuses, and that gives WAIT something to wait for.
  call('SET', mark, count, 'KEEPTTL')
  if count ~= args.from then return { count = count, nowMs = task.now } end

  local room = admit.room(args.maxWaiting)
  for _, run in ipairs(args.runs) do
    local handled, added = 1, 0
    if run.rejection then
      finish.refuse(run.lines, run.rejection.error, run.rejection.callers)
    else
      handled, added = admit.run(run, room)
    end
    count, room = count + handled, room - added
    if handled < run.count then break end
  end
  call('SET', mark, count, 'KEEPTTL')
  return { count = count, nowMs = task.now }
end

-- Lets a finished chunk's mark go, once no worker may deliver the chunk any more.
function M.retire(args)
  local mark = keys.celeryChunk .. args.chunk
  if call('EXISTS', mark) == 1 then receipts.keepUntil(mark, args.lastPermitMs + 1000) end
end

return M
