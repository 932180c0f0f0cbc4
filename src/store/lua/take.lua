-- The three ways in which a worker comes by a take: it takes what is due, asks after one whose reply it missed, or
-- recovers that of a worker which is gone.
local buffers = require('buffers')
local bulk = require('bulk')
local format = require('format')
local history = require('history')
local keys = require('keys')
local lease = require('lease')
local letters = require('letters')
local limit = require('limit')
local parked = require('parked')
local rollback = require('rollback')
local select = require('select')
local takes = require('takes')
local task = require('task')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

-- Past these sizes, a take adds no further batch.
local TAKE_COUNT, TAKE_BYTES = 1000, 1000000
-- Each take that is partitioned rewrites the record of every key in it, so a large one costs less for each request.
local PARTITION_COUNT, PARTITION_BYTES, PARTITION_LANES = 12000, 2000000, 200
-- The requests of a lost one are partitioned again in takes of this size. A second death makes suspects of a whole
-- take, and each suspect then has to go alone.
local CAREFUL_COUNT = 100
-- How often a worker looks while it waits for something that wakes nobody.
local POLL_MS = 100
-- A `groupBy` that never returns must not take every worker in turn.
local MOST_STALLS = 2
-- The slow poll of a task that waits for a shared limit asks it again, which keeps the task's place there.
local ASK_AGAIN_MS = 4000

local function takeToPartition(id, rule, worker)
  local most = meta.carefulFor > 0 and CAREFUL_COUNT or PARTITION_COUNT
  local out, reading = { format.BATCH_MARK .. 'count' }, buffers.open(meta, worker, most)
  local count = buffers.read(reading, out, most, PARTITION_BYTES, PARTITION_LANES)
  if meta.carefulFor > 0 then meta.carefulFor = meta.carefulFor - count end
  local oldest = buffers.close(reading)
  meta.partitionLastRank = buffers.lastRank(reading)
  return count > 0 and takes.open({ id = id, out = out, count = count, oldest = oldest, isPartition = true }, rule)
    or nil
end

-- The count and the size that a batch is likely to have.
local function estimate(batch, rule)
  local count = select.likelyCount(rule, batch.size, batch.count, batch.bytes)
  return count, count * batch.bytes / batch.count
end

-- Notes that a shared limit has refused a batch of this rank, so that no worker asks again before it has room.
local function noteRefusal(grant)
  local isRefused = grant.waitMs and grant.asked.atMs > meta.sharedChangedAt
  meta.sharedUntil = isRefused and task.now + grant.waitMs or 0
  if not isRefused then return end
  meta.sharedRank, meta.sharedAskedAt, meta.sharedBy = grant.asked.rank, grant.asked.atMs, grant.refusedBy
  meta.isSharedThrottled = grant.isThrottled and 1 or 0
end

-- How many requests a reservation allows a batch. If another worker has taken the batch that it was made for, and it
-- does not cover this one, it allows none: asking again is better than a short batch.
local function sizeUnder(grant, most, wanted, urgent, buffer)
  local size = math.min(most, grant.count, urgent + grant.count - grant.urgent)
  local isForAnother = grant.asked.buffer ~= buffer or urgent < grant.asked.urgent
  return isForAnother and grant.count == grant.asked.count and size < wanted and 0 or size
end

-- Cuts a batch to what the worker has reserved from the task's shared limits. If it has not, the take `wants` that.
local function underSharedLimits(take, rule, batch)
  local wanted, rank, grant = estimate(batch, rule), select.rankOf(batch), take.grant
  local urgent = rank == format.HIGH and buffers.countUrgent(batch.key or meta, wanted) or 0
  local buffer = batch.key and batch.key.name
  take.grant, batch.size = nil, grant and sizeUnder(grant, batch.size, wanted, urgent, buffer) or 0
  if batch.size > 0 then return batch end
  if task.now < math.min(meta.sharedUntil, meta.sharedAskedAt + ASK_AGAIN_MS) and rank >= meta.sharedRank then
    return nil, math.min(meta.sharedUntil, select.nextUrgentAt(rule, rank))
  end
  -- What follows a batch is asked for in advance only if it cannot grow, and nothing is to be partitioned first.
  if take.count == 0 or (wanted < batch.count and not (rule.keyed and buffers.size(meta) > 0)) then
    local hasMore = batch.count > wanted or buffer ~= nil
    take.wants = { count = wanted, urgent = urgent, rank = rank, hasMore = hasMore, buffer = buffer, atMs = task.now }
  end
  return nil, task.now
end

local function waitUntil(at)
  wake.blockUntil(at)
  return nil, at
end

-- Gives the next batch that may start, after the take's `last` if it has one; or nothing, and when to look again.
local function nextBatch(take, rule, last)
  -- If a batch was added and slots are left, it was a key's, under no lock or limit. The checks below then hold for the
  -- rest of its round.
  local following = take.count > 0 and take.slots > 0 and select.nextInRound(rule, last.round)
  if following then return following end
  if meta.lockCount > 0 and takes.isLocked(takes.WHOLE_TASK) then return waitUntil(format.NEVER) end
  local batch, dueAt = select.next(rule)
  if not batch then return nil, dueAt end
  if meta.restUntil > task.now then return waitUntil(meta.restUntil) end
  local otherTake = rule.exclusive and not rule.keyed and call('HRANDFIELD', keys.takes)
  if otherTake then
    -- Its owner's version of the task lets batches run side by side, so that worker can take this one.
    wake.notify((takes.ownerOf(otherTake)))
    return nil, task.now + POLL_MS
  end
  if rule.rates then
    dueAt, batch.size = limit.allowance(rule, nil, (estimate(batch, rule)))
    if dueAt > task.now then return waitUntil(dueAt) end
  end
  if rule.sharedLimits then return underSharedLimits(take, rule, batch) end
  return batch
end

-- A batch has a take to itself if it holds a lock, or if a limit may count it. The second value says if one may.
local function goesAlone(rule, batch)
  local isLimited = rule.rates or rule.sharedLimits or (batch.key and batch.round.isLimited)
  return isLimited or rule.exclusive, isLimited
end

-- Adds a batch to the take. `read` adds its requests to the text, and gives their count and size.
local function addBatch(take, rule, batch, read, source)
  local out, heading = take.out, #take.out + 1
  out[heading] = ''
  local count, bytes = read(source, out, batch.size, batch.mostBytes or rule.flushBytes)
  if count == 0 then
    out[heading] = nil
    return
  end
  local trigger = batch.trigger == 'count' and count < batch.size and 'bytes' or batch.trigger
  out[heading] = batch.key and format.BATCH_MARK .. trigger .. ' ' .. batch.key.name or format.BATCH_MARK .. trigger
  take.count, take.bytes, take.slots = take.count + count, take.bytes + bytes, take.slots - 1

  local isAlone, isLimited = goesAlone(rule, batch)
  if isLimited then take.isLimited = limit.spend(rule, batch.key and batch.key.name, count) end
  if rule.exclusive then takes.lock(take.id, rule.keyed and batch.key.name or takes.WHOLE_TASK) end
  if take.count >= TAKE_COUNT or take.bytes >= TAKE_BYTES or isAlone then take.slots = 0 end
end

-- Takes as many batches as are full, in one reading of the task's own buffer.
local function takeFromMainBuffer(take, rule, batch, worker)
  local _, batchBytes = estimate(batch, rule)
  local most = math.min(take.slots, math.min(batch.count, TAKE_COUNT) / batch.size, TAKE_BYTES / batchBytes)
  local batches = math.max(1, math.floor(most))
  local reading = buffers.open(meta, worker, batches * batch.size)
  -- Batches of one request are read as one, and the worker parts them, unless lanes must take turns between them.
  if batches > 1 and rule.mostCount == 1 and not goesAlone(rule, batch) and buffers.onlyLane(meta) then
    batch, batches =
      { trigger = format.EACH_A_BATCH, size = batches, mostBytes = math.min(rule.flushBytes, TAKE_BYTES) }, 1
  end
  repeat
    addBatch(take, rule, batch, buffers.read, reading)
    batches = batches - 1
  until batches == 0 or take.slots == 0
  take.slots, take.oldest = 0, math.min(take.oldest, buffers.close(reading))
end

-- Fills the take, and gives when to look again, and the memory that the next batch needs if the worker offers too
-- little.
local function takeBatches(take, rule, args)
  wake.blockUntil(nil)
  local batch, dueAt = nextBatch(take, rule)
  while batch do
    if take.slots == 0 then return task.now end
    local count, bytes = estimate(batch, rule)
    local memory = (take.count + count) * format.MEMORY_PER_REQUEST + (take.bytes + bytes) * format.MEMORY_PER_BYTE
    if memory > args.memory then return task.now, take.count == 0 and math.ceil(memory) or nil end
    if batch.key then
      take.oldest = math.min(take.oldest, batch.key.age)
      addBatch(take, rule, batch, buffers.readKey, batch)
      select.endTurn(batch)
      -- A key that has a turn is nearly always still due, so that is left for the next take to check.
      if take.slots == 0 and not goesAlone(rule, batch) and select.hasTurnsLeft(batch.round) then return task.now end
    else
      takeFromMainBuffer(take, rule, batch, args.worker)
    end
    batch, dueAt = nextBatch(take, rule, batch)
  end
  return dueAt
end

-- Takes the batches that are due, one for each free slot at most. For a task with `groupBy`, requests that are not
-- partitioned yet come first, and need no slot. It is never sent twice: `reclaim` finds out what a lost reply said.
function M.next(args)
  local id, reply = string.format('%s.%d', args.worker, args.number), {}
  if not lease.useNumber(args.worker, args.number) then return { isRefused = true } end
  lease.renew(args.worker, args.leaseMs)
  task.setRule(args.rule)
  local rule = task.rule()

  if rollback.mustReport(args.worker, args.seenSerial) then return { dueInMs = 0, needs = 'report' } end
  if meta.migration ~= 0 then return { dueInMs = POLL_MS, needs = 'migration' } end
  if rollback.holdsTakes(args.leaseMs) then return { dueInMs = POLL_MS } end

  local grant = args.grant
  if grant then noteRefusal(grant) end
  select.catchUp(rule)
  history.noteBacklog()
  local usesGrant = grant and grant.count > 0 and buffers.topRank() >= grant.asked.rank
  if not usesGrant and select.startsPartition(rule) then
    reply.dueInMs, reply.take = 0, takeToPartition(id, rule, args.worker)
  elseif args.slots == 0 then
    reply.dueInMs = 0
  else
    local take = { id = id, out = {}, count = 0, bytes = 0, oldest = format.NEVER, slots = args.slots, grant = grant }
    local dueAt, neededMemory = takeBatches(take, rule, args)
    -- A reservation is used before anything is partitioned, and what arrived while it was made has woken nobody.
    if usesGrant and select.mayPartition(rule) then dueAt = task.now end
    reply.take = take.count > 0 and takes.open(take, rule) or nil
    if take.wants and take.count == 0 then
      reply.dueInMs = wake.expectBack(args.worker)
    else
      reply.dueInMs = wake.afterTake(args.worker, dueAt, take.count > 0 and not args.isAlert)
    end
    reply.neededMemory, reply.wants = neededMemory, take.wants
    if meta.partition ~= '' and lease.hasOrphan() then reply.needs = 'recovery' end
  end
  reply.progress = rollback.progress()
  return reply
end

-- Finds out what a take got, when its reply was lost or is too old to trust. After this, no copy of that take can get
-- anything. It also makes the worker known to Redis, which it must be before it can take.
function M.reclaim(args)
  local id = string.format('%s.%d', args.worker, args.number)
  lease.join(args.worker, args.number, args.leaseMs, args.isOnCluster)
  task.setRule(args.rule)
  local take = takes.summary(id)
  if take then return { take = takes.toReply(id, take), isLost = takes.isOrphan(id) } end

  -- Recovery has closed the take. What is still dead of it is found by its provisional letters.
  local out = { format.BATCH_MARK .. 'count' }
  for _, letter in ipairs(letters.lostIn(id)) do
    out[#out + 1] = parked.member(letter.request)
  end
  if #out == 1 then return {} end
  local ignoreResult = task.rule().ignoreResult
  return { take = takes.toReply(id, { serial = meta.lastSerial, ignoreResult = ignoreResult }, out), isLost = true }
end

-- Picks a lost take to settle. If this worker dies too, another picks it half a lease later.
function M.recover(args)
  local due = call('ZRANGE', keys.orphans, '-inf', task.now, 'BYSCORE', 'LIMIT', '0', '2')
  local id = due[1] == args.ownPartition and due[2] or due[1]
  if not id or id == args.ownPartition then return {} end
  local state, owner = keys.takeState .. id, takes.ownerOf(id)
  local isStalled = id == meta.partition and lease.isAlive(owner)
  local isLastTry = isStalled and call('HINCRBY', state, 'stalls', '1') >= MOST_STALLS
  call('ZADD', keys.orphans, bulk.digits(isLastTry and format.NEVER or task.now + args.leaseMs / 2), id)

  local settled = {}
  for index in pairs(takes.settled(id)) do
    settled[#settled + 1] = index
  end
  local take, alone = takes.summary(id), tonumber(call('HGET', state, 'alone'))
  if id == meta.partition and not isStalled then meta.carefulFor = math.max(meta.carefulFor, 0) + take.count end
  return { take = takes.toReply(id, take), settled = settled, alone = alone, isStalled = isStalled }
end

return M
