-- A worker may settle a take that Redis lost by going back in time. Redis then has each of its requests as it was
-- before the take, or not at all. This makes the request a taken one again, so that its outcome can be stored as usual.
local admit = require('admit')
local bulk = require('bulk')
local campaigns = require('campaigns')
local claims = require('claims')
local collapse = require('collapse')
local finish = require('finish')
local format = require('format')
local ids = require('ids')
local keys = require('keys')
local lanes = require('lanes')
local letters = require('letters')
local line = require('line')
local results = require('results')
local rollback = require('rollback')
local tags = require('tags')
local takes = require('takes')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

-- The takes in which this script has found requests. No index leads to a request's take, so these are tried first.
local holders = {}

-- Whether a request that Redis knows by this serial is the step's: the same attempt, or one before a retry that is
-- lost.
local function isSameRequest(serial, step)
  return serial == step.serial or (serial < step.serial and rollback.isLost(step.serial))
end

-- Whether a dead letter is that of an earlier request with the same id, and Redis has lost that the id was used again.
local function isOfEarlierRequest(letter, step, flags)
  if letter.serial > step.serial then return false end
  local campaign = tags.campaign(step.lane)
  if campaign and campaign ~= tags.campaign(letter.tag) then return true end
  if line.has(flags, format.REPLAYED) then return false end
  if not letter.request then return true end
  -- A provisional letter may be this request's own, if its worker went on to retry it. It can be an earlier request's
  -- only if the id's claim has run out.
  return not campaign and line.has(flags, format.OWN_ID) and not claims.areTaken({ letter.id })[1]
end

-- A campaign that has ended starts a round for a request whose admission or replay Redis has lost.
local function reopen(campaign)
  if campaign and not campaigns.isCancelled(campaign) then campaigns.reopen(campaign) end
end

-- For a request that Redis has lost: does again what `admit` did beside storing it.
local function readmit(step)
  local id, flags = line.header(step.line)
  letters.supersede({ id })
  local campaign = campaigns.ofLane(step.lane)
  reopen(campaign)
  if campaign then campaigns.count(campaign, 'total', 1) end
  local collapseKey = collapse.keyIn(flags)
  local latest = collapseKey and collapse.latest(collapseKey)
  local rival = latest and ids.find(latest)
  if collapseKey and not (rival and rival.serial > step.serial) then admit.supersede(collapseKey, id, meta.resultMs) end
end

-- If Redis has lost a request's campaign too, the request brings it back, so that it is still counted there.
local function restoreCampaign(step)
  local bufferName, tag = tags.split(step.lane)
  local number = tags.campaign(tag)
  if not (number and rollback.isLost(tonumber(number))) then return end
  step.lane = bufferName .. tags.of(tags.rank(tag), campaigns.restore(line.campaign(step.line), meta.resultMs))
end

-- Gives the take in which a request is open, if it is one of these, and the request.
local function findAmong(takeIds, id, serial)
  for _, takeId in ipairs(takeIds) do
    local request = takes.find(takeId, id, serial)
    if request then return takeId, request end
  end
end

-- Takes a request away from another take that is not running it: one that came before the lost take, one that is being
-- partitioned, or one that was made after a report had said that the request has run.
local function withdraw(id, serial, lostSerial)
  local holder, request = findAmong(holders, id, serial)
  if not holder then
    holder, request = findAmong(call('HKEYS', keys.takes), id, serial)
    if not holder then return false end
    holders[#holders + 1] = holder
  end
  local takeSerial = takes.summary(holder).serial
  local isReported = takeSerial > meta.reportsVersion and rollback.mayHaveRun(serial, request.readyAt)
  if not (takeSerial < lostSerial or holder == meta.partition or isReported) then return false end
  takes.withdraw(holder, { request })
  return true
end

-- A revoke that came too late is noted under the serial that Redis has. That is not the step's if a retry was lost.
local function carryRevoke(id, serial, step)
  local isRevoked = call('HDEL', keys.noRetry, bulk.digits(serial)) == 1
  if isRevoked then call('HSET', keys.noRetry, bulk.digits(step.serial), id) end
end

-- Takes a step's request away from wherever Redis has it now. `lostSerial` is that of the take which Redis lost. It
-- gives false if the step's outcome must not apply: the request is running again, or has ended since.
function M.request(step, lostSerial)
  restoreCampaign(step)
  local id, flags = line.header(step.line)
  local place = ids.find(id)
  if place then
    if not isSameRequest(place.serial, step) then return false end
    local isRetaken = lanes.holds(place) and lanes.remove(place) or withdraw(id, place.serial, lostSerial)
    if isRetaken then carryRevoke(id, place.serial, step) end
    return isRetaken
  end
  local letter = letters.latest(id)
  if not letter or isOfEarlierRequest(letter, step, flags) then
    if results.read(id) then return false end
    readmit(step)
    return true
  end
  local isReplay = line.has(flags, format.REPLAYED) and letter.serial < step.serial
  if not (isReplay or (letter.request and isSameRequest(letter.request.serial, step))) then return false end
  if isReplay then
    reopen(campaigns.ofLane(letter.tag))
  else
    carryRevoke(id, letter.request.serial, step)
  end
  finish.undo(letter)
  return true
end

return M
