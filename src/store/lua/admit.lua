-- The only way in. Callers, schedules, replays and Celery all add requests here, a run at a time. It owns the check of
-- own ids, collapse keys, `maxWaiting`, the choice of a lane, the first entry of each id in the index, campaigns'
-- totals and the wake.
local backlog = require('backlog')
local campaigns = require('campaigns')
local collapse = require('collapse')
local finish = require('finish')
local format = require('format')
local ids = require('ids')
local keyed = require('keyed')
local lanes = require('lanes')
local letters = require('letters')
local line = require('line')
local parked = require('parked')
local purge = require('purge')
local receipts = require('receipts')
local results = require('results')
local rollback = require('rollback')
local screen = require('screen')
local select = require('select')
local tags = require('tags')
local task = require('task')
local wake = require('wake')

local M = {}
local meta = task.meta

local firstReadyAt, topRank = format.NEVER, format.LOW

local function announce()
  local dueAt = select.dueAfterArrival(firstReadyAt)
  -- Only a more urgent request can change the answer of a shared limit that is full. A keyed one is still partitioned.
  local waitsForLimit = meta.sharedUntil > task.now and topRank >= meta.sharedRank and task.rule().sharedLimits
  if waitsForLimit and not task.rule().keyed then dueAt = math.max(dueAt, meta.sharedUntil) end
  wake.announce(dueAt)
end

-- Adds requests to the stream of a lane, and to the index. `list` has their ids, unless Sheaf made them.
local function append(tag, count, text, readyAt, firstId, list)
  local isPlain = tag == format.PLAIN_TAG
  local serial = lanes.append(isPlain and meta or lanes.get(format.MAIN_BUFFER, tag), count, text, readyAt)
  if not list then return ids.addRun(firstId, count, serial, isPlain and '' or tag) end
  ids.placeRun(list, isPlain and '' or tag, serial)
end

-- Whether the latest request of a collapse key is yet to run, so that replacing it adds nothing to the backlog.
local function isReplaceable(collapseKey)
  local id = collapse.latest(collapseKey)
  return id and purge.isWaiting(id, ids.find(id))
end

-- Makes an id the latest of its collapse key. It ends the request that was, and gives it, unless that is running.
function M.supersede(collapseKey, id, resultMs)
  local latest, letterSerial = collapse.latest(collapseKey)
  collapse.set(collapseKey, id)
  if letterSerial then letters.supersedeAt(letterSerial) end
  local old = latest and latest ~= id and purge.withdraw(latest, ids.find(latest))
  if not old then return nil end
  finish.request(old, finish.superseded(old), meta.resultMs > 0 and meta.resultMs or resultMs)
  return old
end

-- Gives a request the place and the age of the one that it replaces, and gives the name of that one's buffer. It does
-- not take over the wait of a retry, which was for a failure of the other.
local function inherit(request, old)
  request.age = old.age
  if old.readyAt > task.now and old.age < old.readyAt then return format.MAIN_BUFFER end
  request.readyAt, request.offset, request.wait = old.readyAt, old.offset, old.wait
  -- The serial keeps its order within a millisecond. But a purge, or a report of what ran, would take it for the other.
  if old.serial > meta.purgedUpTo and meta.isHeld + meta.reportsVersion == 0 then request.serial = old.serial end
  local bufferName = tags.split(old.lane)
  -- One that may be of another key does not share this key's rest.
  if bufferName == format.MAIN_BUFFER or keyed.get(bufferName).restsUntil > 0 then return format.MAIN_BUFFER end
  request.wait = parked.UNSURE
  return bufferName
end

-- A request with a collapse key is parked, where the next can replace it cheaply. If that is under a key, the worker
-- checks that the new request belongs there too. Gives how many requests the backlog has gained.
local function replace(run, collapseKey, id, tag, readyAt, wait)
  local old = M.supersede(collapseKey, id, run.resultMs)
  local request =
    { line = run.lines, readyAt = readyAt, offset = meta.clockOffset, wait = readyAt > task.now and wait or 0 }
  local bufferName = old and not (run.delayMs or run.dueAtMs) and inherit(request, old) or format.MAIN_BUFFER
  request.serial = request.serial or task.serials(1)
  lanes.park(bufferName .. tag, { request })
  local isReady = request.readyAt <= task.now
  if isReady then lanes.noteArrival(bufferName) end
  firstReadyAt = math.min(firstReadyAt, isReady and request.age or request.readyAt)
  return old and 0 or 1
end

-- Adds a run of requests, as far as `room` goes. Gives how many it dealt with, how many the backlog gained, and
-- what `screen` made of their ids, unless Sheaf made those.
--
-- A run is `count` `lines` whose ids are of one kind: own, foreign, or consecutive ones that Sheaf made. It is ready
-- now, after `delayMs`, at `dueAtMs` on Redis's clock, or since `readyAt`. It may have the `rank` of a priority.
-- With `isKnown` its requests are not new: their own ids are not checked, and their campaign's total has them already.
function M.run(run, room, campaign)
  local readyAt, wait = run.readyAt or task.now, run.delayMs or parked.ETA
  if run.delayMs then readyAt = task.now + run.delayMs end
  if run.dueAtMs and run.dueAtMs > task.wall then readyAt = math.max(task.now, run.dueAtMs + meta.clockOffset) end

  local id, flags = line.header(run.lines)
  local collapseKey = flags ~= '' and collapse.keyIn(flags)
  if collapseKey and room < 1 and not (campaign and campaign.closesAs) and isReplaceable(collapseKey) then room = 1 end
  local isOwn = flags ~= '' and line.has(flags, format.OWN_ID)
  local text, count = run.lines, math.min(run.count, math.max(room, 0))
  local screened, list, handled = nil, nil, count
  if isOwn or (flags ~= '' and line.has(flags, format.FOREIGN_ID)) then
    screened = screen.run(run, room, isOwn, campaign)
    text, count, list, handled = screened.lines, #screened.ids, screened.ids, screened.handled
  elseif count < run.count then
    text = text:sub(1, line.fit(text, 0, count, format.NEVER) - 1)
  end
  if count == 0 then return handled, 0, screened end

  local rank = run.rank or campaign and campaign.rank or task.defaultRank()
  local tag = (campaign or rank ~= format.NORMAL) and tags.of(rank, campaign) or format.PLAIN_TAG
  local added = count
  if collapseKey then
    added = replace(run, collapseKey, id, tag, readyAt, wait)
  elseif readyAt > task.now then
    lanes.delay(tag, count, text, list, readyAt, wait)
  else
    append(tag, count, text, readyAt, id, list)
  end
  if campaign and not run.isKnown then campaigns.count(campaign, 'total', count) end
  if list then letters.supersede(list) end
  firstReadyAt, topRank = math.min(firstReadyAt, readyAt), math.min(topRank, rank)
  if not wake.isPending() then task.onExit(announce) end
  return handled, added, screened
end

-- How many more requests a limit on the backlog allows.
function M.room(maxWaiting)
  return maxWaiting and maxWaiting - backlog.size() or format.NEVER
end

-- For a run that is sent again to a Redis which may have lost its first copy. A worker that was running that copy may
-- have settled it since, which brought its requests back. Ids that Sheaf made are checked only here.
local function runAfterRollback(run, room, campaign)
  local _, flags = line.header(run.lines)
  if line.has(flags, format.OWN_ID) then return M.run(run, room, campaign) end
  local handled, added = 0, 0
  for _, text in ipairs(line.split(run.lines)) do
    local id = line.header(text)
    if not (ids.find(id) or results.read(id)) then
      if added >= room then break end
      local _, count = M.run(setmetatable({ count = 1, lines = text }, { __index = run }), 1, campaign)
      added = added + count
    end
    handled = handled + 1
  end
  return handled, added
end

local function noteDuplicate(reply, position)
  reply.duplicates = reply.duplicates or {}
  reply.duplicates[#reply.duplicates + 1] = position
end

-- A duplicate needs no room, so those that follow the request which met `maxWaiting` are reported too.
local function noteLaterDuplicates(reply, runs)
  local start = 0
  for _, run in ipairs(runs) do
    local areDuplicates = start + run.count > reply.handled and screen.areDuplicates(run) or {}
    for i = 1, run.count do
      if areDuplicates[i] and start + i - 1 > reply.handled then noteDuplicate(reply, start + i - 1) end
    end
    start = start + run.count
  end
end

local function admitCall(args, isFirstCall, campaign)
  local room, firstSerial = M.room(args.maxWaiting or meta.maxWaiting > 0 and meta.maxWaiting), meta.lastSerial + 1
  -- Only duplicates get through to a campaign that is sealed.
  local isClosed = campaign and campaign.closesAs
  if isClosed then room = 0 end
  local reply, total, isWhole = { nowMs = task.now }, 0, #args.runs > 0
  local sentAt = args.sentAtMs and (args.sentAtMs < 0 and task.now + args.sentAtMs or args.sentAtMs)
  local admitRun = sentAt and meta.eraAt >= sentAt and runAfterRollback or M.run
  for _, run in ipairs(args.runs) do
    if args.resultMs then run.resultMs = args.resultMs end
    local handled, added, screened = admitRun(run, room, campaign)
    local duplicates = screened and screened.duplicates
    for i = 1, duplicates and #duplicates or 0 do
      noteDuplicate(reply, total + duplicates[i] - 1)
    end
    total, room, isWhole = total + handled, room - added, handled == run.count
    if not isWhole then
      reply.refusal = isClosed or screened and screened.refusal
      break
    end
  end
  if not isWhole then reply.handled = total end
  if not (isWhole or campaign) then noteLaterDuplicates(reply, args.runs) end
  if isFirstCall then reply.isFirstCall = true end
  if sentAt then rollback.noteResend(firstSerial, sentAt) end
  return reply
end

-- A caller's call. One with no runs makes sure that a call of the same name will never add any.
function M.enqueue(args)
  return receipts.once(args, admitCall)
end

-- A script has to make each function that it uses, which for one request costs more than the work. So this skips the
-- steps of `admitCall` that have nothing to do, unless the task's own options or a resend need them.
local function admitPlainRun(run, isFirstCall)
  if run.sentAtMs or meta.maxWaiting > 0 or (meta.ruleRank > 0 and meta.ruleRank ~= format.NORMAL) then
    return admitCall({ runs = { run }, sentAtMs = run.sentAtMs }, isFirstCall)
  end
  ids.addRun(run.lines:sub(1, format.ID_LENGTH), run.count, lanes.append(meta, run.count, run.lines, task.now), '')
  if not wake.isPending() then
    firstReadyAt, topRank = task.now, format.NORMAL
    task.onExit(announce)
  end
  return { nowMs = task.now, isFirstCall = isFirstCall or nil }
end

-- A caller's call that is one run, of requests with no options.
function M.enqueuePlain(args)
  return receipts.once(args, admitPlainRun)
end

local function addToCampaign(args, isFirstCall)
  local campaign, refusal = campaigns.open(args.campaign)
  if not campaign then return { handled = 0, nowMs = task.now, refusal = refusal, isFirstCall = isFirstCall } end
  if not campaign.closesAs then
    campaign.addedAt = task.now
    campaigns.change(campaign)
  end
  return admitCall(args, isFirstCall, campaign)
end

-- The same for the requests of a campaign, which it creates if need be.
function M.add(args)
  return receipts.once(args, addToCampaign)
end

return M
