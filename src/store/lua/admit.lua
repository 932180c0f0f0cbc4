-- The only way in. Callers, schedules, replays and Celery all add requests here, a run at a time. It owns the check of
-- own ids, `maxWaiting`, the first entry of each id in the index, and the wake.
local format = require('format')
local ids = require('ids')
local lane = require('lane')
local letters = require('letters')
local line = require('line')
local parked = require('parked')
local receipts = require('receipts')
local rollback = require('rollback')
local select = require('select')
local stream = require('stream')
local task = require('task')
local wake = require('wake')

local M = {}
local meta = task.meta

local firstReadyAt = format.NEVER

local function announce()
  wake.announce(select.dueAfterArrival(firstReadyAt))
end

local function park(lines, readyAt, wait)
  local requests, serial = {}, task.serials(#lines)
  for i, text in ipairs(lines) do
    requests[i] = { line = text, readyAt = readyAt, serial = serial + i - 1, offset = meta.clockOffset, wait = wait }
  end
  lane.park(format.MAIN_LANE, requests)
end

local function placeEach(list, serial)
  local places = {}
  for i, id in ipairs(list) do
    places[2 * i - 1], places[2 * i] = id, string.format('%016d', serial + i - 1)
  end
  ids.place(places)
end

-- Another system may send one id twice, and expect both to run. An id names one request here, so the second gets its
-- own.
local function rename(text, id)
  local newId = string.format('%s#%d', id, task.serials(1))
  return newId .. '\t' .. format.RENAMED .. text:sub(#id + 2), newId
end

local function areAllNew(list, areTaken)
  local isSeen = {}
  for i, id in ipairs(list) do
    if areTaken[i] or isSeen[id] then return false end
    isSeen[id] = true
  end
  return true
end

-- Checks a run whose ids Sheaf did not make. Gives the text and the ids that are let in, how many requests it dealt
-- with, and the positions of the duplicates.
local function screen(run, room, isOwn)
  local list = line.ids(run.lines)
  local areTaken = not isOwn and ids.findAll(list) or not run.isKnown and ids.areTaken(list) or {}
  if #list <= room and areAllNew(list, areTaken) then return run.lines, list, #list end

  local lines, newLines, newIds, duplicates, isSeen = line.split(run.lines), {}, {}, {}, {}
  for i, id in ipairs(list) do
    local text, isRepeated = lines[i], areTaken[i] or isSeen[id]
    if isRepeated and isOwn then
      duplicates[#duplicates + 1] = i
    elseif #newIds >= room then
      return table.concat(newLines, '\n'), newIds, i - 1, duplicates
    else
      isSeen[id] = true
      if isRepeated then
        text, id = rename(text, id)
      end
      newLines[#newLines + 1], newIds[#newIds + 1] = text, id
    end
  end
  return table.concat(newLines, '\n'), newIds, #list, duplicates
end

-- Adds a run of requests, as far as `room` goes. Gives how many it dealt with, how many it added, and the positions of
-- the duplicates, from 1.
--
-- A run is `count` `lines` whose ids are of one kind: own, foreign, or consecutive ones that Sheaf made. It is ready
-- now, after `delayMs`, at `dueAtMs` on Redis's clock, or since `readyAt`. With `isKnown`, its own ids are not checked.
function M.run(run, room)
  local readyAt, wait = run.readyAt or task.now, run.delayMs or parked.ETA
  if run.delayMs then readyAt = task.now + run.delayMs end
  if run.dueAtMs and run.dueAtMs > task.wall then readyAt = math.max(task.now, run.dueAtMs + meta.clockOffset) end

  local id, flags = line.header(run.lines)
  local isOwn = flags ~= '' and line.has(flags, format.OWN_ID)
  local text, count, handled, duplicates, list = run.lines, math.min(run.count, math.max(room, 0)), nil, nil, nil
  if isOwn or (flags ~= '' and line.has(flags, format.FOREIGN_ID)) then
    text, list, handled, duplicates = screen(run, room, isOwn)
    count = #list
  elseif count < run.count then
    text = text:sub(1, line.fit(text, 0, count, format.NEVER) - 1)
  end
  if count == 0 then return handled or 0, 0, duplicates end

  if readyAt > task.now then
    park(line.split(text), readyAt, wait)
  elseif list then
    placeEach(list, stream.append(count, text, readyAt))
  else
    ids.addRun(id, count, stream.append(count, text, readyAt))
  end
  if list then letters.supersede(list) end
  firstReadyAt = math.min(firstReadyAt, readyAt)
  if not wake.isPending() then task.onExit(announce) end
  return handled or count, count, duplicates
end

-- How many more requests a limit on the backlog allows.
function M.room(maxWaiting)
  return maxWaiting and maxWaiting - lane.backlog() or format.NEVER
end

local function admitCall(args, isFirstCall)
  local room, firstSerial = M.room(args.maxWaiting or meta.maxWaiting > 0 and meta.maxWaiting), meta.lastSerial + 1
  local reply = { handled = 0, isFirstCall = isFirstCall or nil }
  for _, run in ipairs(args.runs) do
    local handled, added, duplicates = M.run(run, room)
    for i = 1, duplicates and #duplicates or 0 do
      reply.duplicates = reply.duplicates or {}
      reply.duplicates[#reply.duplicates + 1] = reply.handled + duplicates[i] - 1
    end
    reply.handled, room = reply.handled + handled, room - added
    if handled < run.count then break end
  end
  if args.sentAgoMs then rollback.noteResend(firstSerial, task.now - args.sentAgoMs) end
  return reply
end

-- A caller's call. One with no runs makes sure that a call of the same name will never add any.
function M.enqueue(args)
  return receipts.once(args, admitCall)
end

return M
