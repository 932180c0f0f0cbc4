-- A worker may settle a take that Redis lost by going back in time. Redis then has each of its requests as it was
-- before the take, or not at all. This makes the request a taken one again, so that its outcome can be stored as usual.
local admit = require('admit')
local campaigns = require('campaigns')
local collapse = require('collapse')
local finish = require('finish')
local format = require('format')
local ids = require('ids')
local lanes = require('lanes')
local letters = require('letters')
local line = require('line')
local results = require('results')
local rollback = require('rollback')
local tags = require('tags')
local task = require('task')

local M = {}
local meta = task.meta

-- Whether a request that Redis knows by this serial is the step's: the same attempt, or one before a retry that is
-- lost.
local function isSameRequest(serial, step)
  return serial == step.serial or (serial < step.serial and rollback.isLost(step.serial))
end

-- Whether a dead letter is that of an earlier request with the same id, and Redis has lost that the id was used again.
local function isOfEarlierRequest(letter, step, isReplayed)
  if letter.serial > step.serial then return false end
  local campaign = tags.campaign(step.lane)
  return (campaign and campaign ~= tags.campaign(letter.tag)) or not (isReplayed or letter.request)
end

-- For a request that Redis has lost: does again what `admit` did beside storing it.
local function readmit(step)
  local id, flags = line.header(step.line)
  letters.supersede({ id })
  local campaign = campaigns.ofLane(step.lane)
  if campaign then
    if not campaigns.isCancelled(campaign) then campaigns.reopen(campaign) end
    campaigns.count(campaign, 'total', 1)
  end
  local collapseKey = collapse.keyIn(flags)
  local latest = collapseKey and collapse.latest(collapseKey)
  local rival = latest and ids.find(latest)
  if collapseKey and not (rival and rival.serial > step.serial) then admit.supersede(collapseKey, id, meta.resultMs) end
end

-- If Redis has lost a request's campaign too, the request brings it back, so that it is still counted there.
local function restoreCampaign(step, resultMs)
  local bufferName, tag = tags.split(step.lane)
  local number = tags.campaign(tag)
  if not (number and rollback.isLost(tonumber(number))) then return end
  step.lane = bufferName .. tags.of(tags.rank(tag), campaigns.restore(line.campaign(step.line), resultMs))
end

-- Takes a step's request away from wherever Redis has it now, and gives false if its outcome must not apply: another
-- take holds it, or it has ended since.
function M.request(step, resultMs)
  restoreCampaign(step, resultMs)
  local id, flags = line.header(step.line)
  local place = ids.find(id)
  if place then return isSameRequest(place.serial, step) and lanes.holds(place) and lanes.remove(place) end
  local letter, isReplayed = letters.latest(id), line.has(flags, format.REPLAYED)
  if not letter or isOfEarlierRequest(letter, step, isReplayed) then
    if results.read(id) then return false end
    readmit(step)
    return true
  end
  local isReplay = isReplayed and letter.serial < step.serial
  if not (isReplay or (letter.request and isSameRequest(letter.request.serial, step))) then return false end
  finish.undo(letter)
  return true
end

return M
