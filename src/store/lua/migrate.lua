-- Moves a task from format 1 to this one, a bounded step at a time. Each step takes some data out of the old keys and
-- puts it into the new, so the migration can stop anywhere, and any process can go on with it.
--
-- Old workers are paused first. While one of them is alive and holds a take, the format stays 1, so that it can
-- store its outcomes; new callers are served meanwhile, and new workers wait. After that, old processes are refused.
--
-- Results, claims, schedules, history, the outbox, Celery's marks and the workers' leases are the same in both formats.
local admit = require('admit')
local bulk = require('bulk')
local claims = require('claims')
local finish = require('finish')
local format = require('format')
local ids = require('ids')
local keys = require('keys')
local lanes = require('lanes')
local letters = require('letters')
local line = require('line')
local parked = require('parked')
local receipts = require('receipts')
local results = require('results')
local takes = require('takes')
local task = require('task')
local wake = require('wake')
local windows = require('windows')

local M = {}
local call, meta = redis.call, task.meta

-- What one step may move. A request that is stored by itself costs more than one of a run.
local STEP_COST, RUN_COST, LINE_COST = 10000, 15, 1
local BYTES_PER_COST = 200
local STARTS_READ, LONGEST_OLD_WINDOW_MS = 500, 3600000
-- In bytes, since one character outside ASCII would double the memory that Node needs for all the Lua.
local ELLIPSIS = '\226\128\166'

local OLD_KEYS = 'stream delayed delayed-lines retries key-ages key-bytes keys-full keys-filling keys-locked takes '
  .. 'orphans dead dead-order dead-by-error dead-errors dead-provisional revoked'
local OLD_FIELDS = 'epoch paused serial packed bytes largest skipCount skipBytes delayedBytes filed locked sorter '
  .. 'sortGoal sortedUpTo flushedAt timerAt keeper busyUntil reservedUntil beatAt awakeAt oldRule'

local budget, resultMs, oldRule = STEP_COST, nil, nil

local function old(name)
  return keys.base .. name
end

local function spend(cost, bytes)
  budget = budget - cost - bytes / BYTES_PER_COST
end

-- Gives a line of format 1 its flags, and also gives its id and those flags. A line that makes no sense gets an id and
-- arguments that are no list, so that it fails alone.
local function convert(text)
  local id, rest = text:match('^([^\t]+)\t(.*)')
  if not id then
    id, rest = string.format('unreadable-%d', task.serials(1)), cjson.encode(text)
  end
  local extrasAt = rest:find('\t', 1, true)
  local isRead, extras = pcall(cjson.decode, extrasAt and rest:match('^[^\t]*', extrasAt + 1) or '{}')
  extras = isRead and type(extras) == 'table' and extras or {}
  local flags = extras.unique and format.OWN_ID or ids.slotOf(id) and not extras.relay and '' or format.FOREIGN_ID
  if extras.relay then flags = flags .. format.RELAYED end
  if extras.ignoreResult ~= nil then
    flags = flags .. (extras.ignoreResult and format.IGNORES_RESULT or format.KEEPS_RESULT)
  end
  return id .. '\t' .. flags .. '\t' .. rest, id, flags
end

-- Converts a request that is yet to run, unless it has ended here: it was revoked, or it is an own id that a new caller
-- sent while old ones were still let in.
local function convertLive(text, hasMarks)
  local converted, id, flags = convert(text)
  if line.has(flags, format.OWN_ID) then
    call('DEL', keys.oldClaim .. id)
    if claims.areTaken({ id })[1] then return nil end
  end
  if hasMarks and call('ZREM', old('revoked'), id) == 1 then
    return finish.request({ line = converted }, finish.revoked(), resultMs)
  end
  return converted, id, flags
end

local function park(name, text, readyAt, age, wait)
  spend(RUN_COST, #text)
  local converted, id = convertLive(text, true)
  if not converted then return end
  local request = { line = converted, readyAt = readyAt, serial = task.serials(1), offset = 0, wait = wait }
  request.age = age and math.min(age, readyAt)
  lanes.park(name, { request })
  letters.supersede({ id })
end

-- Counts the requests that old workers hold under their leases. Gives nothing if they have no take. The heartbeats of
-- any worker, old or new, end the lease of one that is dead.
local function countRunning()
  local fields, running = call('HGETALL', old('takes')), nil
  for i = 1, #fields, 2 do
    if call('ZSCORE', keys.leases, (takes.ownerOf(fields[i]))) and not call('ZSCORE', old('orphans'), fields[i]) then
      running = (running or 0) + fields[i + 1]
    end
  end
  return running
end

-- Reads what was settled of a lost take, and how far earlier steps have got with it.
local function readLostTake(takeId)
  local fields = call('HGETALL', old('take:' .. takeId))
  local take = { index = 0, readyAt = task.now, lane = format.MAIN_LANE, ranges = {}, isSet = {}, revoked = '\n' }
  for i = 1, #fields, 2 do
    local field, value = fields[i], fields[i + 1]
    take.isSet[field] = true
    if field == 'revoked' then take.revoked = '\n' .. value .. '\n' end
    if field == 'migrated' then
      take.index, take.readyAt, take.lane = cmsgpack.unpack(value)
    end
    for from, to in (field:find('^done:') and value or ''):gmatch('(%d+)-(%d+)') do
      take.ranges[#take.ranges + 1] = { tonumber(from), tonumber(to) }
    end
  end
  return take
end

local function isSettled(take)
  for _, range in ipairs(take.ranges) do
    if take.index >= range[1] and take.index <= range[2] then return true end
  end
  return take.isSet['ended:' .. take.index]
end

-- Ends an open request of a lost take as a recovery would.
local function recover(takeId, take, text)
  local id = text:match('^[^\t]*')
  local runsAgain = oldRule.acksLate or call('HGET', keys.meta, 'sorter') == takeId
  local isRevoked = take.revoked:find('\n' .. id .. '\n', 1, true) or (runsAgain and take.isSet['revoke:' .. id])
  if runsAgain and not isRevoked then return park(take.lane, text, take.readyAt) end
  spend(RUN_COST, #text)
  local converted, _, flags = convertLive(text, false)
  if not converted then return end
  local message = 'worker %s died or froze while it held this request.'
  local error = { group = 'WorkerLostError: ' .. message:format(ELLIPSIS) }
  error.json = cjson.encode({ name = 'WorkerLostError', message = message:format((takes.ownerOf(takeId))) })
  local keepsResult = finish.keepsResult(flags, oldRule.ignoreResult)
  local ending = isRevoked and finish.revoked()
    or { code = 'F', error = error, mayHaveRun = true, keepsResult = keepsResult }
  finish.request({ line = converted, readyAt = take.readyAt, offset = 0 }, ending, resultMs)
end

-- Each of these moves a little, and gives false once nothing of its kind is left.

local function moveLostTake()
  local takeId = task.format == format.VERSION and call('HKEYS', old('takes'))[1]
  if not takeId then return false end
  local take = readLostTake(takeId)
  while budget > 0 do
    local piece = call('LPOP', old('text:' .. takeId))
    if not piece then
      call('HDEL', old('takes'), takeId)
      return call('UNLINK', old('take:' .. takeId))
    end
    for _, text in ipairs(line.split(piece)) do
      if text:sub(1, 1) == '\28' then
        take.lane = (text:match(' (.*)') or format.MAIN_BUFFER) .. format.PLAIN_TAG
      elseif text:sub(1, 1) == '\29' then
        take.readyAt = tonumber(text:match('%d+'))
      else
        if not isSettled(take) then recover(takeId, take, text) end
        take.index = take.index + 1
      end
    end
  end
  return call('HSET', old('take:' .. takeId), 'migrated', cmsgpack.pack(take.index, take.readyAt, take.lane))
end

local function moveLetter()
  local member = call('ZPOPMIN', old('dead-order'))[1]
  if not member then return false end
  local name = member:sub(13)
  local stored = call('HGET', old('dead'), name)
  call('HDEL', old('dead'), name)
  local failedAt, readyAt, mayHaveRun, lostIn, group, json, text =
    stored:match('^%x+\t(%d+)\t(%d+)\t(%d)\t([^\t]*)\t([^\n]*)\n([^\n]*)\n(.*)')
  call('ZREM', old('dead-provisional'), lostIn .. '\t' .. name)
  call('ZREM', old('dead-by-error'), redis.sha1hex(group):sub(1, 12) .. member)
  local converted, id = convert(text)
  local failure = { error = { group = group, json = json }, mayHaveRun = mayHaveRun == '1', at = tonumber(failedAt) }
  letters.add({ line = converted, readyAt = tonumber(readyAt), offset = 0 }, failure)
  local _, code = results.read(id)
  if (code and code ~= 'F') or call('PTTL', keys.oldClaim .. id) == -1 then letters.supersede({ id }) end
  spend(2 * RUN_COST, #stored)
  return true
end

local function moveKey()
  local key = bulk.first(old('key-ages'))
  if not key then return false end
  while budget > 0 do
    local element = call('LPOP', old('key:' .. key))
    if not element then return call('ZREM', old('key-ages'), key) end
    local readyAt, age, text = element:match('^.(%d+) (%d+)\n(.*)')
    park(key .. format.PLAIN_TAG, text, tonumber(readyAt), tonumber(age))
  end
  return true
end

local function moveDelayed()
  local member = call('ZPOPMIN', old('delayed'))[1]
  if not member then return false end
  local field = member:sub(34)
  local dueAt, text = call('HGET', old('delayed-lines'), field):match('^.(%d+) %x+\n(.*)')
  local flushBy = tonumber(call('ZSCORE', old('retries'), member))
  call('HDEL', old('delayed-lines'), field)
  call('ZREM', old('retries'), member)
  dueAt = tonumber(dueAt)
  local age = flushBy and flushBy - (oldRule.flushIntervalMs or 0)
  park(format.MAIN_LANE, text, dueAt, age, dueAt > task.now and parked.ETA or 0)
  return true
end

-- Admits the lines of one old entry, in runs as `admit` takes them.
local function admitLines(lines, readyAt)
  local hasMarks, run, runKind, lastSlot = call('EXISTS', old('revoked')) == 1, {}, nil, nil
  local function admitRun()
    if #run == 0 then return end
    local text = table.concat(run, '\n')
    admit.run({ count = #run, lines = text, readyAt = readyAt, rank = format.NORMAL, isKnown = true }, format.NEVER)
    spend(RUN_COST, 0)
    run = {}
  end
  for _, text in ipairs(lines) do
    local converted, id, flags = convertLive(text, hasMarks)
    if converted then
      local kind, slot = flags:sub(1, 1), nil
      if kind ~= format.OWN_ID and kind ~= format.FOREIGN_ID then
        kind, slot = ids.slotOf(id)
      end
      if kind ~= runKind or (slot and slot ~= lastSlot + 1) then admitRun() end
      run[#run + 1], runKind, lastSlot = converted, kind, slot
    end
    spend(flags == '' and LINE_COST or RUN_COST / 3, #text)
  end
  admitRun()
end

local function moveEntry()
  local entry = call('XRANGE', old('stream'), '-', '+', 'COUNT', '1')[1]
  if not entry then return false end
  local fields, skipBytes = entry[2], tonumber(call('HGET', keys.meta, 'skipBytes')) or 0
  local lines = (tonumber(fields[1]) or 0) >= 1 and line.split(fields[2]:sub(skipBytes + 1))
  if skipBytes > 0 then call('HDEL', keys.meta, 'skipCount', 'skipBytes') end
  call('XDEL', old('stream'), entry[1])
  -- Once new callers have been let in, the stream's times must go on from theirs.
  local readyAt = meta.hasOldClaims == 1 and task.now or math.min(tonumber(entry[1]:match('^%d+')), task.now)
  admitLines(lines or { cjson.encode(fields) }, readyAt)
  return true
end

-- An old caller may have revoked a request after it was moved. An earlier mark that is left matched no request.
local function moveMark()
  local id, markedAt = unpack(task.format == format.VERSION and call('ZPOPMIN', old('revoked')) or {})
  if not id then return false end
  local place = meta.era > 0 and tonumber(markedAt) >= meta.eraAt and ids.find(id)
  if place and lanes.holds(place) then finish.request(lanes.remove(place), finish.revoked(), resultMs) end
  spend(place and 10 * RUN_COST or LINE_COST, 0)
  return true
end

-- Reads a log of format 1, whose members are the times of starts and whose scores are running totals. A long one is
-- read at evenly spaced members, and the starts between two of those count from the later.
local function readStarts(key, limit)
  local log, size, before = {}, call('ZCARD', key), nil
  for step = 0, math.min(size, STARTS_READ) - 1 do
    local rank = bulk.digits(size <= STARTS_READ and step or step * (size - 1) / (STARTS_READ - 1))
    local member, total = unpack(call('ZRANGE', key, rank, rank, 'WITHSCORES'))
    bulk.addPair(
      log,
      math.min(tonumber(member:match('^%d+')), task.now),
      before and total - before or math.min(tonumber(total), limit.count)
    )
    before = total
  end
  return log
end

-- What was spent of a rate limit stays spent, and the stored rule gets the form of this format.
local function moveStarts()
  local meter, rates = windows.newMeter(), {}
  for measure, limit in pairs({ requests = oldRule.requestLimit, batches = oldRule.batchLimit }) do
    meter[measure], rates[measure] = readStarts(old('rate-' .. measure), limit), { limit }
  end
  call('UNLINK', old('rate-requests'), old('rate-batches'))
  if not next(rates) then return end
  windows.serve(meter, rates)
  call('SET', keys.meter, cmsgpack.pack(meter))
  receipts.keepUntil(keys.meter, task.now + LONGEST_OLD_WINDOW_MS + format.RATE_MARGIN_MS)
  local rule = cjson.decode(task.ruleText)
  if not (rule.requestLimit or rule.batchLimit) then return end
  rule.rates, rule.requestLimit, rule.batchLimit = rates, nil, nil
  task.setRule(cjson.encode(rule))
end

local function finishMigration()
  for name in OLD_KEYS:gmatch('%S+') do
    call('UNLINK', old(name))
  end
  for field in OLD_FIELDS:gmatch('%S+') do
    call('HDEL', keys.meta, field)
  end
  moveStarts()
  meta.migration = 0
  wake.restart()
end

function M.step(args)
  if task.format ~= 1 and meta.migration == 0 then return { isCaughtUp = true } end
  resultMs = args.resultMs
  if meta.migration == 0 then
    local paused, flushedAt = unpack(call('HMGET', keys.meta, 'paused', 'flushedAt'))
    meta.isPaused, meta.flushedAt = tonumber(paused) or 0, math.min(tonumber(flushedAt) or 0, task.now)
    task.setRule(task.ruleText)
    -- New workers replace the rule, and an old worker's take must end under the old one.
    call('HSET', keys.meta, 'oldRule', task.ruleText ~= '' and task.ruleText or '{}')
  end
  oldRule = cjson.decode(call('HGET', keys.meta, 'oldRule'))
  if task.format == 1 then
    call('HSET', keys.meta, 'paused', '1')
    local running = countRunning()
    meta.oldRunning = running or 0
    if not running then task.setFormat(format.VERSION) end
  end
  if meta.migration == 0 or task.format == format.VERSION then meta.migration = format.MOVING end

  -- The oldest come first, since serials keep the order of requests that became ready in the same millisecond.
  for _, move in ipairs({ moveLetter, moveLostTake, moveKey, moveDelayed, moveEntry, moveMark }) do
    repeat
      if budget <= 0 then return { isCaughtUp = false } end
    until not move()
  end
  meta.hasOldClaims = 1
  if task.format == format.VERSION then
    finishMigration()
  else
    call('HDEL', keys.meta, 'packed', 'bytes', 'delayedBytes', 'filed')
    meta.migration = format.WAITING
  end
  return { isCaughtUp = true }
end

return M
