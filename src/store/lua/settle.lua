-- Stores what became of taken requests. store/settlement.ts has the form in which that is sent.
--
-- A settlement is applied whole while its take is its owner's alone. Otherwise it is refused, and comes again in steps,
-- one for each request, so that no request gets two outcomes.
local bulk = require('bulk')
local campaigns = require('campaigns')
local collapse = require('collapse')
local finish = require('finish')
local format = require('format')
local history = require('history')
local ids = require('ids')
local keys = require('keys')
local lanes = require('lanes')
local letters = require('letters')
local line = require('line')
local marks = require('marks')
local parked = require('parked')
local receipts = require('receipts')
local results = require('results')
local retake = require('retake')
local rollback = require('rollback')
local tags = require('tags')
local takes = require('takes')
local task = require('task')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

local function announce()
  wake.announce(task.now)
end

-- Whether `revoke()` was called while the request ran. It is then not run again.
local function wasRevoked(step)
  return call('HDEL', keys.noRetry, bulk.digits(step.serial)) == 1
end

-- The ending of a request that is to go to a lane and must not, because of what has happened since it was taken.
local function endingInstead(step, bufferName, isPartition)
  if wasRevoked(step) then return finish.revoked() end
  if campaigns.isCancelled(campaigns.ofLane(step.lane)) then return finish.cancelled() end
  local id, flags = line.header(step.line)
  local collapseKey = collapse.keyIn(flags)
  if collapseKey and collapse.latest(collapseKey) ~= id then return finish.superseded(step) end
  if not (isPartition or step.isMoved) or step.serial > marks.get('purge', bufferName) then return nil end
  marks.set('purged', bufferName, marks.get('purged', bufferName) + 1)
  return finish.purged(task.rule().ignoreResult)(step)
end

local function applyStep(step, settlement, args)
  step.error = step.error and args.errors[step.error]
  if step.code and step.code ~= 'R' then return finish.request(step, step, args.resultMs) end
  local bufferName, tag = tags.split(step.lane)
  local ending = endingInstead(step, bufferName, settlement.take == meta.partition)
  if not (ending or step.code) and rollback.mayHaveRunUnreported(step, settlement, args.resent) then
    ending = finish.ranBefore(not step.keepsResult)(step)
  end
  if ending then return finish.request(step, ending, args.resultMs) end
  local campaign, id = campaigns.ofLane(tag), line.header(step.line)
  if step.code == 'R' then
    finish.publish(step.line, step, args.resultMs)
    bufferName, step.readyAt, step.serial = format.MAIN_BUFFER, task.now + step.wait, task.serials(1)
    step.offset = meta.clockOffset
  elseif rollback.isReportedInVain(step, settlement) then
    -- It is to run again, and no report names a new serial.
    step.serial = task.serials(1)
  end
  ids.drop(id)
  -- A very late outcome may find that its campaign has expired.
  lanes.park(bufferName .. tags.of(tags.rank(tag), campaign), { step })
  task.onExit(announce)
end

local function applyWhole(settlement, members, args)
  if settlement.successes then finish.successes(settlement.successes, args.resultMs) end
  if settlement.returning then
    ids.dropFromBlocks(settlement.returning.blocksLeft)
    lanes.push(settlement.returning.lanes, members)
    if settlement.take == meta.partition then takes.notePartitioning() end
    task.onExit(announce)
  end
  for _, step in ipairs(settlement.steps or {}) do
    applyStep(step, settlement, args)
  end
end

-- The owner's outcome replaces a provisional failure that is still a dead letter.
local function correctLoss(step, takeId)
  local id, flags = line.header(step.line)
  -- A later request with its collapse key supersedes the letter, but leaves the id and its result to this one.
  local letter = collapse.keyIn(flags) and not ids.find(id) and letters.named(id) or letters.latest(id)
  if not (letter and letter.lostIn == takeId and letter.request.serial == step.serial) then return false end
  finish.undo(letter)
  return true
end

-- For a request that was replaced while it was being partitioned. The one that took its place follows it to its key, or
-- a collapse key that is sent often enough might never get there.
local function forwardReplacement(step, settlement, args)
  local _, flags = line.header(step.line)
  local collapseKey = not step.code and collapse.keyIn(flags)
  local latest = collapseKey and collapse.latest(collapseKey)
  local place = latest and ids.find(latest)
  if not (place and place.serial == step.serial and lanes.holds(place)) then return end
  local request = lanes.remove(place)
  request.lane = tags.split(step.lane) .. tags.tagOf(request.lane)
  applyStep(request, settlement, args)
end

-- The first to reach a request stands: its owner, a recovery or a revoke. Gives how many open requests it ended, and
-- whether it changed anything.
local function applySteps(settlement, take, args)
  local state, ended, isNew = keys.takeState .. settlement.take, 0, false
  if take then call('HSET', state, 'isContested', '1') end
  for _, step in ipairs(settlement.steps or {}) do
    local isFirst = take and call('HSETNX', state, 'ended:' .. step.index, '') == 1
    if isFirst or (not settlement.isRecovery and correctLoss(step, settlement.take)) then
      applyStep(step, settlement, args)
      ended, isNew = ended + (isFirst and 1 or 0), true
    elseif settlement.take == meta.partition then
      forwardReplacement(step, settlement, args)
    end
  end
  return ended, isNew
end

local function addCounts(settlement)
  for name, count in pairs(settlement.counts) do
    history.add(name, count)
  end
end

local function applyAfterRollback(settlement, args)
  receipts.once({ caller = settlement.take, number = settlement.number }, function()
    for _, step in ipairs(settlement.steps or {}) do
      if retake.request(step, settlement.serial) then applyStep(step, settlement, args) end
    end
    addCounts(settlement)
    return true
  end)
end

local function noteProgress(settlement, take, ended)
  local id = settlement.take
  take.count = take.count - ended
  if settlement.closes and take.count == 0 then return takes.close(id) end
  takes.saveSummary(id, take)
  if settlement.isRecovery then return end
  call('HSET', keys.takeState .. id, 'done:' .. settlement.number, settlement.ranges)
  if settlement.alone then
    call('HSET', keys.takeState .. id, 'alone', settlement.alone)
  else
    call('HDEL', keys.takeState .. id, 'alone')
  end
  -- Redis has lost an earlier settlement, which the worker no longer has.
  if settlement.closes then takes.orphan(id) end
end

-- Whether any of the requests that a settlement hands back in bulk may have to end instead.
local function mayBeRevoked(settlement, members)
  local isPartition, runs, at = settlement.take == meta.partition, settlement.returning.lanes, 0
  for run, count in ipairs(meta.campaignCount + meta.hasMarks > 0 and runs.counts or {}) do
    if campaigns.isCancelled(campaigns.ofLane(runs.tags[run])) then return true end
    local purgedUpTo = isPartition and marks.get('purge', runs.buffers[run]) or 0
    for i = at + 1, purgedUpTo > 0 and at + count or 0 do
      if parked.parse(members[i]).serial <= purgedUpTo then return true end
    end
    at = at + count
  end
  return not isPartition and call('EXISTS', keys.noRetry) == 1
end

-- Gives whether the settlement is refused, and whether its take's lease had run out.
local function apply(settlement, members, args)
  local id = settlement.take
  local take = takes.summary(id)
  if not take and not settlement.isRecovery and rollback.isLost(settlement.serial) then
    if not settlement.isInSteps then return true end
    applyAfterRollback(settlement, args)
    return false
  end

  local isDone, isContested, isOrphan = takes.standing(id, settlement.number)
  if isDone and not settlement.isRecovery then return false end
  local isLost = not take or isOrphan
  local checksEach = settlement.returning and (rollback.mayBeReported(settlement) or mayBeRevoked(settlement, members))
  if (isLost or isContested or checksEach) and not settlement.isInSteps then return true end

  for _, started in ipairs(not isLost and settlement.started or {}) do
    results.write(started, 'B', nil, nil, args.resultMs)
  end
  local ended, isNew = settlement.count, true
  if settlement.isInSteps then
    ended, isNew = applySteps(settlement, take, args)
  else
    applyWhole(settlement, members, args)
  end
  -- A copy of the settlement that closed its take ends here too, and must not count its batches again.
  if take or isNew then addCounts(settlement) end
  -- Whoever partitions a take goes on until it is closed, though it has been offered to others.
  local isShared = take and id == meta.partition
  if take then noteProgress(settlement, take, ended) end
  return false, isLost and not isShared
end

-- It is safe to send twice.
function M.apply(args)
  local reply, at, firstSerial = {}, 0, meta.lastSerial + 1
  meta.resultMs = args.resultMs
  for position, settlement in ipairs(args.settlements) do
    local members = {}
    for i = 1, settlement.returning and settlement.returning.count or 0 do
      members[i] = args.members[at + i]
    end
    at = at + #members
    local isRefused, isLost = apply(settlement, members, args)
    reply.isLost = reply.isLost or isLost
    -- A take's settlements apply in order, so those that follow a refused one come again too.
    if isRefused then
      reply.refused = position - 1
      break
    end
  end
  -- If Redis stored an earlier copy and lost it, the retries in that copy may have run.
  if args.resent then
    rollback.noteResend(math.max(firstSerial, meta.era), task.now - args.resent.agoMs, args.resent.takenAtMs)
  end
  reply.hasCallback = finish.endCampaigns()
  task.serials(1)
  reply.progress = rollback.progress()
  return reply
end

return M
