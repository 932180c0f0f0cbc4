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

local function admitRun(run, room)
  local handled, added, screened = admit.run(run, room)
  for _, id in ipairs(screened and screened.renamed or {}) do
    revokes.noteCopy(id)
  end
  return handled, added
end

-- Gives how many of a run's messages it dealt with, how many requests the backlog gained, and the fingerprint of the
-- next message if the worker must check that one first.
local function deliverRun(run, room, args)
  local isRepeat, count, toCheck = {}, run.count, nil
  if run.fingerprints then
    isRepeat, count, toCheck = seen.note(args.chunk, run.fingerprints, args.checked)
  end
  if run.rejection then
    if count == 1 and not isRepeat[1] then finish.refuse(run.lines, run.rejection.error, run.rejection.caller) end
    return count, 0, toCheck
  end
  local isRevoked = revokes.among(run.lines)
  if not (toCheck or next(isRepeat) or next(isRevoked)) then return admitRun(run, room) end

  local lines, added = line.split(run.lines), 0
  for i = 1, count do
    if isRevoked[i] and not isRepeat[i] then
      finish.publish(lines[i], finish.revoked(), args.resultMs)
    elseif not isRepeat[i] then
      if added >= room then return i - 1, added end
      admitRun(setmetatable({ count = 1, lines = lines[i] }, { __index = run }), 1)
      added = added + 1
    end
  end
  return count, added, toCheck
end

-- Admits requests, and keeps rejected messages as dead letters, unless the task has them already.
function M.portion(args)
  local mark = keys.celeryChunk .. args.chunk
  local count = tonumber(call('GET', mark)) or 0
  if task.now > args.deadlineMs then return { count = count, nowMs = task.now } end
  -- This write changes nothing. It makes a full Redis refuse the script here, and gives WAIT something to wait for.
  call('SET', mark, count, 'KEEPTTL')
  if count ~= args.from then return { count = count, nowMs = task.now } end

  local room = admit.room(args.maxWaiting)
  local handled, added, toCheck
  for _, run in ipairs(args.runs) do
    handled, added, toCheck = deliverRun(run, args.overfills and format.NEVER or room, args)
    count, room = count + handled, room - added
    if handled < run.count then break end
  end
  -- Twice as many as this call can have added, so that ended copies do not pile up.
  revokes.sweepCopies(2 * (count - args.from))
  call('SET', mark, count, 'KEEPTTL')
  return { count = count, nowMs = task.now, room = args.maxWaiting and math.max(room, 0), toCheck = toCheck }
end

function M.findRoom(args)
  -- A full Redis refuses this, though it changes nothing.
  call('SET', keys.absent, '', 'XX')
  return { room = args.maxWaiting and math.max(admit.room(args.maxWaiting), 0) }
end

-- Has a finished chunk's mark deleted after the last deadline, when no worker can deliver the chunk any more.
function M.retire(args)
  local mark = keys.celeryChunk .. args.chunk
  if call('EXISTS', mark) == 1 then receipts.keepUntil(mark, args.lastDeadlineMs + 1000) end
end

return M
