-- Gives a task its portion of a chunk of Celery's messages. celery/hand-over.ts has the steps.
local admit = require('admit')
local finish = require('finish')
local format = require('format')
local keys = require('keys')
local line = require('line')
local receipts = require('receipts')
local revokes = require('revokes')
local seen = require('seen')
local task = require('task')

local M = {}
local call = redis.call

-- Gives how many of a run's messages it dealt with, and how many requests the backlog gained.
local function deliverRun(run, room, args)
  local isRepeat = run.fingerprints and seen.note(args.chunk, run.fingerprints) or {}
  if run.rejection then
    if not isRepeat[1] then finish.refuse(run.lines, run.rejection.error, run.rejection.caller) end
    return 1, 0
  end
  local isRevoked = revokes.among(run.lines)
  if not (next(isRepeat) or next(isRevoked)) then return admit.run(run, room) end

  local added = 0
  for i, text in ipairs(line.split(run.lines)) do
    if isRevoked[i] and not isRepeat[i] then
      finish.publish(text, finish.revoked(), args.resultMs)
    elseif not isRepeat[i] then
      if added >= room then return i - 1, added end
      admit.run(setmetatable({ count = 1, lines = text }, { __index = run }), 1)
      added = added + 1
    end
  end
  return run.count, added
end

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
    local handled, added = deliverRun(run, args.overfills and format.NEVER or room, args)
    count, room = count + handled, room - added
    if handled < run.count then break end
  end
  call('SET', mark, count, 'KEEPTTL')
  return { count = count, nowMs = task.now, isFull = room <= 0 }
end

function M.findRoom(args)
  -- A full Redis refuses this, though it changes nothing.
  call('SET', keys.absent, '', 'XX')
  return { hasRoom = admit.room(args.maxWaiting) > 0 }
end

-- Lets a finished chunk's mark go, once no worker may deliver the chunk any more.
function M.retire(args)
  local mark = keys.celeryChunk .. args.chunk
  if call('EXISTS', mark) == 1 then receipts.keepUntil(mark, args.lastPermitMs + 1000) end
end

return M
