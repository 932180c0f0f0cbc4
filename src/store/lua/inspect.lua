-- The scripts that only read. None costs more with a larger backlog.
local backlog = require('backlog')
local buffers = require('buffers')
local bulk = require('bulk')
local format = require('format')
local ids = require('ids')
local keyed = require('keyed')
local keys = require('keys')
local lanes = require('lanes')
local letters = require('letters')
local limit = require('limit')
local parked = require('parked')
local results = require('results')
local rollback = require('rollback')
local select = require('select')
local tags = require('tags')
local takes = require('takes')
local task = require('task')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

-- A shorter rest comes and goes between batches, and is part of the task's pace.
local LONG_REST_MS = 30000

local function liveWorkers()
  local workers = {}
  for _, worker in ipairs(call('ZRANGE', keys.leases, task.now, '+inf', 'BYSCORE')) do
    local fields = call('HMGET', keys.worker .. worker, 'info', 'stuck')
    workers[#workers + 1] = fields[1] and fields or nil
  end
  return workers
end

-- Why no batch of the task may start, and until when.
local function describeRest()
  if meta.restUntil > task.now then return { reason = 'throttle', untilMs = meta.restUntil } end
  if wake.limitedUntil() then return { reason = 'rateLimit', untilMs = wake.limitedUntil() } end
  if meta.sharedUntil <= task.now or not task.rule().sharedLimits or buffers.size(meta) + meta.keyed == 0 then
    return nil
  end
  local reason = meta.isSharedThrottled == 1 and 'throttle' or 'rateLimit'
  return { reason = reason, untilMs = meta.sharedUntil, limit = meta.sharedBy }
end

-- Whether the task will start no batch for now, so that its recent pace says nothing of what is to come.
function M.isHeldUp()
  if meta.isPaused == 1 or call('ZCOUNT', keys.leases, task.now, '+inf') == 0 then return true end
  local rest = task.rule() and describeRest()
  return rest and rest.untilMs - task.now >= LONG_REST_MS
end

-- The keys whose rests end first.
local function firstRestingKeys()
  local found = {}
  local rests = call('ZRANGE', keys.bufferRests, task.now + 1, '+inf', 'BYSCORE', 'LIMIT', '0', '10', 'WITHSCORES')
  for i = 1, #rests, 2 do
    local name, untilMs = rests[i], tonumber(rests[i + 1])
    found[#found + 1] = { name, untilMs, limit.throttledUntil(name) >= untilMs and 'throttle' or 'keyLimit' }
  end
  return found
end

function M.counts()
  -- After Redis's clock has stepped back, a delayed request may look due and not be.
  if meta.clockOffset > 0 then backlog.catchUp() end
  local waiting, _, isBehind = backlog.allWaiting()
  local running, partitioning = 0, 0
  local oldest = waiting > 0 and buffers.oldestAnywhere() or format.NEVER
  for id, take in pairs(takes.all()) do
    if id == meta.partition then
      partitioning, oldest = take.count, math.min(oldest, take.count > 0 and take.oldest or oldest)
    else
      running = running + take.count
    end
  end
  local flushAt = task.rule() and select.forecast(task.rule()) or format.NEVER
  return {
    nowMs = task.now,
    clockOffsetMs = meta.clockOffset,
    waiting = waiting + partitioning,
    delayed = backlog.size() - waiting,
    running = running + meta.oldRunning,
    dead = letters.count(),
    keys = call('ZCARD', keys.bufferAges),
    paused = meta.isPaused == 1,
    rest = describeRest(),
    restingKeyCount = call('ZCOUNT', keys.bufferRests, task.now + 1, '+inf'),
    restingKeys = firstRestingKeys(),
    pausedWaiting = meta.aside,
    oldestReadyAtMs = oldest <= task.now and oldest or nil,
    flushAtMs = flushAt < format.NEVER and flushAt or nil,
    rule = task.ruleText,
    workers = liveWorkers(),
    windows = limit.describe(task.rule()),
    campaignCount = meta.campaignCount,
    activeCampaigns = meta.campaignCount > 0 and call('ZCARD', keys.activeCampaigns) or 0,
    skippedTicks = meta.skippedTicks,
    isBehind = isBehind,
  }
end

-- The `count` largest and the `count` oldest keys of every band. The largest and the oldest of all are among those.
local function leadingKeys(count)
  local names, isListed = {}, {}
  for rank = format.HIGH, meta.keyed > 0 and format.RESTING or 0 do
    local bottom, top = bulk.digits(keyed.band(rank)), bulk.digits(keyed.band(rank) + format.BAND - 1)
    local largest = call('ZRANGE', keys.bufferCounts, top, bottom, 'BYSCORE', 'REV', 'LIMIT', '0', count)
    local oldest = call('ZRANGE', keys.bufferAges, bottom, top, 'BYSCORE', 'LIMIT', '0', count)
    for _, list in ipairs({ largest, oldest }) do
      for _, name in ipairs(list) do
        names[#names + 1], isListed[name] = not isListed[name] and name or nil, true
      end
    end
  end
  keyed.load(names)
  for i, name in ipairs(names) do
    local buffer = keyed.get(name)
    names[i] = { name, (buffers.size(buffer)), buffer.age, buffer.rank, buffer.restsUntil }
  end
  return names
end

-- Adds the requests that a worker is partitioning. Their take may be large, and is read only if ranks differ.
local function addPartitioned(byRank)
  if meta.partitionRank == meta.partitionLastRank then
    byRank[meta.partitionRank] = byRank[meta.partitionRank] + takes.summary(meta.partition).count
    return
  end
  for _, request in ipairs(takes.beingPartitioned()) do
    local rank = tags.rank(tags.tagOf(request.lane))
    byRank[rank] = byRank[rank] + 1
  end
end

-- What is waiting, by priority and by key.
function M.waiting(args)
  local _, byRank, isBehind = backlog.allWaiting()
  if meta.partition ~= '' then addPartitioned(byRank) end
  local leading = leadingKeys(args.keyCount)
  return { nowMs = task.now, clockOffsetMs = meta.clockOffset, byRank = byRank, keys = leading, isBehind = isBehind }
end

-- Finds the worker that runs a request. No index has that, since every take would pay for it. So this searches the open
-- takes in bounded steps, newest first: an older take may still have the text of an earlier try.
function M.workerOf(args)
  local place, open, bytes = ids.find(args.id), {}, 0
  if not place or lanes.holds(place) or takes.findPartitioned(args.id, place.serial) then return {} end
  for id, take in pairs(takes.all()) do
    take.id = id
    open[#open + 1] = take.serial < (args.before or format.NEVER) and id ~= meta.partition and take or nil
  end
  table.sort(open, function(one, other)
    return one.serial > other.serial
  end)
  for _, take in ipairs(open) do
    local isFound, read = takes.mentions(take.id, args.id)
    if isFound then return { worker = (takes.ownerOf(take.id)) } end
    bytes = bytes + read
    if bytes > bulk.MOST_BYTES then return { before = take.serial } end
  end
  return {}
end

local function stageOf(id, place)
  local member = place.position and parked.at(place.position)
  local dueAt = member and parked.dueAt(parked.parse(member))
  if dueAt then return dueAt > task.now and dueAt - meta.clockOffset or 'waiting' end
  return (lanes.holds(place) or takes.findPartitioned(id, place.serial)) and 'waiting' or 'running'
end

-- The record that speaks of an id's latest request, and the JSON of the error that it names. While a request is held,
-- only a note that it is being retried or has started can be about it. A dead letter outlives its result.
local function recordOf(id, stage, isSent)
  local record, code = results.read(id)
  local isFinal = code ~= 'R' and code ~= 'B'
  if record and isFinal == (stage == '') and (code ~= 'B' or stage == 'running') then
    local hash = results.errorHash(record)
    local json = hash and not isSent[hash] and call('GET', keys.error .. hash)
    -- Eviction may have taken the error.
    if not hash or json or isSent[hash] then return record, hash, json end
  end
  local letter = stage == '' and letters.latest(id)
  if not letter then return '' end
  local hash = letter.errorHash
  return results.head('F', 0) .. format.ERROR_MARK .. hash, hash, not isSent[hash] and letters.error(hash).json
end

-- Says where each request stands.
function M.lookUp(args)
  local reply, isSent, bytes = { stages = {}, records = {}, errors = {} }, {}, 0
  for i, place in ipairs(ids.findAll(args.ids)) do
    local stage = place and (args.withStages and stageOf(args.ids[i], place) or 'waiting') or ''
    local record, hash, json = '', nil, nil
    if args.withStages or not place then
      record, hash, json = recordOf(args.ids[i], stage, isSent)
    end
    if json then
      reply.errors[#reply.errors + 1], isSent[hash] = hash, true
      reply.errors[#reply.errors + 1] = json
    end
    reply.stages[i], reply.records[i], bytes = stage, record, bytes + #record + #(json or '')
    if bytes > bulk.MOST_BYTES then break end
  end
  reply.era = meta.migration == 0 and not rollback.mayHaveForgotten() and meta.era or nil
  return reply
end

-- Reads one dead letter, or a page of them, newest first. A page of large letters is cut short.
function M.deadLetters(args)
  local reply, isSent, bytes = { letters = {}, errors = {} }, {}, 0
  local selection = letters.selection(args.group, args.campaign)
  local letter
  if args.id then
    letter = letters.named(args.id)
  else
    letter = letters.before(args.before or format.NEVER, selection)
  end
  while letter and #reply.letters < args.limit and bytes < bulk.MOST_BYTES do
    local text, hash = letter.line, letter.errorHash
    local details = {
      name = letter.name,
      serial = bulk.digits(letter.serial),
      errorHash = hash,
      failedAtMs = letter.failedAt,
      readyAtMs = letter.readyAt,
      mayHaveRun = letter.mayHaveRun,
      isSuperseded = letter.isSuperseded,
    }
    reply.letters[#reply.letters + 1], bytes = { cjson.encode(details), text }, bytes + #text
    if not isSent[hash] then
      local error, at = letters.error(hash), #reply.errors
      reply.errors[at + 1], reply.errors[at + 2], reply.errors[at + 3] = hash, error.group, error.json
      isSent[hash], bytes = true, bytes + #error.json
    end
    letter = not args.id and letters.before(letter.serial, selection)
  end
  reply.hasMore = letter and true
  return reply
end

function M.deadGroups(args)
  return { groups = call('ZRANGE', letters.groupsKey(args.campaign), '0', args.limit - 1, 'REV', 'WITHSCORES') }
end

return M
