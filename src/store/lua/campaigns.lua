-- The record of each campaign, from its first request until it has expired. `admit` raises its total and `finish` its
-- other counts, each once for a request, and what is pending is the difference. A record has:
--
--     number, name       a serial, which its lanes and its outcomes are named by; its name, percent-encoded
--     rank, abandonMs    its options. The callback is stored apart, since it may be large
--     total, succeeded, failed, revoked, round, isPaused
--     closesAs           once nothing may be added: the state in which it ends
--     addedAt            when requests were last added
--     flushedAt          its requests that were ready by this time are due
--     sweep              how far its lanes have been brought in line with it (tend.lua)
--     createdAt, endedAt on Redis's clock, for display
--     pace               two marks, each a time on that clock and how many had run by then. A young one has none
--     expiresAt          once it has ended
--     isRemnant          Redis lost it, and its running requests have brought it back without its options
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local outbox = require('outbox')
local tags = require('tags')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

-- Whoever began a sweep goes on with it. Workers take it over if it stands still for this long.
local SWEEP_PATIENCE_MS = 1000
-- The pace is measured from the older of two marks, which are at least this far apart.
local PACE_MS = 30000

local loaded, numbers, changed, beingStopped = {}, {}, {}, nil

local function pending(campaign)
  return campaign.total - campaign.succeeded - campaign.failed - campaign.revoked
end

function M.isCancelled(campaign)
  return campaign ~= nil and campaign.closesAs == 'cancelled'
end

-- Whether none of its requests may be taken.
function M.isStopped(campaign)
  return M.isCancelled(campaign) or (campaign ~= nil and campaign.isPaused)
end

local function ran(campaign)
  return campaign.succeeded + campaign.failed
end

-- Leaves the time before now, such as a pause, out of the campaign's pace.
function M.restartPace(campaign)
  campaign.pace = { task.wall, ran(campaign), task.wall, ran(campaign) }
end

local function markPace(campaign)
  local lastAt = campaign.pace and campaign.pace[3] or campaign.createdAt
  if task.wall - lastAt < PACE_MS then return end
  campaign.pace = { lastAt, campaign.pace and campaign.pace[4] or 0, task.wall, ran(campaign) }
end

-- What callers are told of a campaign. store/campaigns.ts reads it.
function M.describe(campaign)
  local markedAt, ranBefore = unpack(campaign.pace or { campaign.createdAt, 0 })
  return {
    name = campaign.name,
    number = campaign.number,
    state = campaign.endedAt and campaign.closesAs or campaign.closesAs and 'sealed' or 'open',
    total = campaign.total,
    pending = pending(campaign),
    succeeded = campaign.succeeded,
    failed = campaign.failed,
    revoked = campaign.revoked,
    paused = campaign.isPaused,
    isCancelled = M.isCancelled(campaign),
    isRemnant = campaign.isRemnant,
    lately = { count = ran(campaign) - ranBefore, ms = task.wall - markedAt },
    round = campaign.round,
    rank = campaign.rank,
    createdAtMs = campaign.createdAt,
    endedAtMs = campaign.endedAt,
    choreInMs = campaign.choreAt and math.max(campaign.choreAt - task.now, 0),
  }
end

-- Notes how far a sweep has got, or with nothing, that it is over.
function M.setSweep(campaign, sweep)
  local command = sweep and M.isStopped(campaign) and 'SADD' or 'SREM'
  if call(command, keys.campaignStops, campaign.number) == 1 then meta.stopping = call('SCARD', keys.campaignStops) end
  campaign.sweep = sweep
  M.change(campaign)
end

local function isIdle(campaign)
  return task.now >= campaign.addedAt + campaign.abandonMs
end

-- A replay goes in steps, and the round that it opened must not end between two of them.
local function isBeingReplayed(campaign)
  return campaign.round > 1 and task.now < meta.replayingUntil
end

local function canEnd(campaign)
  if campaign.endedAt or pending(campaign) > 0 or isBeingReplayed(campaign) then return false end
  return campaign.closesAs ~= nil or isIdle(campaign)
end

local function keep(campaign)
  campaign.expiresAt = task.now + (meta.resultMs > 0 and meta.resultMs or campaign.resultMs)
end

local function conclude(campaign)
  campaign.closesAs, campaign.endedAt, campaign.isPaused = campaign.closesAs or 'abandoned', task.wall, false
  keep(campaign)
  M.setSweep(campaign, nil)
  call('ZREM', keys.activeCampaigns, campaign.number)
  redis.pcall('PUBLISH', keys.campaignsChannel, campaign.name)
  local callback = call('HGET', keys.campaignCallbacks, campaign.number)
  if not callback then return end
  outbox.addCallback(string.format('%d\t', task.serials(1)) .. cjson.encode(M.describe(campaign)) .. '\t' .. callback)
end

-- When something is next to be done for a campaign that no request or caller will prompt.
local function nextChoreAt(campaign)
  if campaign.sweep then return task.now + SWEEP_PATIENCE_MS end
  local isPending = pending(campaign) > 0
  if campaign.endedAt then return not isPending and campaign.expiresAt or nil end
  if campaign.closesAs then return not isPending and task.now + SWEEP_PATIENCE_MS or nil end
  if isPending and campaign.flushedAt >= campaign.addedAt then return nil end
  return campaign.addedAt + campaign.abandonMs
end

-- Ends the campaigns that can end, and writes all that have changed. Gives true if a callback waits to be delivered.
function M.save()
  for _, campaign in ipairs(changed) do
    if canEnd(campaign) then conclude(campaign) end
    local choreAt = nextChoreAt(campaign)
    if choreAt and choreAt ~= campaign.choreAt then
      call('ZADD', keys.campaignChores, bulk.digits(choreAt), campaign.number)
    elseif campaign.choreAt and not choreAt then
      call('ZREM', keys.campaignChores, campaign.number)
    end
    campaign.choreAt, changed[campaign] = choreAt, nil
    call('HSET', keys.campaigns, campaign.number, cmsgpack.pack(campaign))
  end
  changed = {}
  return meta.hasCallbacks == 1
end

function M.change(campaign)
  if changed[campaign] then return end
  changed[#changed + 1], changed[campaign] = campaign, true
  task.onExit(M.save)
end

-- Redis frees the outcomes on another thread, so their number does not matter.
local function remove(campaign)
  local number = campaign.number
  call('HDEL', keys.campaigns, number)
  call('HDEL', keys.campaignNames, campaign.name)
  call('HDEL', keys.campaignCallbacks, number)
  call('ZREM', keys.campaignOrder, number)
  call('ZREM', keys.campaignChores, number)
  call('SREM', keys.campaignStops, number)
  call('UNLINK', keys.outcomes .. number)
  if M.isCancelled(campaign) and campaign.failed > 0 and call('EXISTS', keys.letters) == 1 then
    call('SADD', keys.cancelledCampaigns, number)
  end
  meta.campaignCount = meta.campaignCount - 1
end

-- Removes up to `count` campaigns before their time, and gives whether there were any. All must have ended.
function M.removeSome(count)
  local some = call('ZRANGE', keys.campaignOrder, '0', count - 1)
  for _, number in ipairs(some) do
    remove(cmsgpack.unpack(call('HGET', keys.campaigns, number)))
  end
  return #some > 0
end

-- Gives a campaign unless it has expired. Whoever looks at it first does what time has made due.
function M.get(number)
  if loaded[number] == nil then
    local record = call('HGET', keys.campaigns, number)
    local campaign = record and cmsgpack.unpack(record)
    if campaign and campaign.endedAt and pending(campaign) == 0 and task.now >= campaign.expiresAt then
      remove(campaign)
      campaign = false
    elseif campaign and canEnd(campaign) then
      conclude(campaign)
    end
    loaded[number] = campaign
  end
  return loaded[number] or nil
end

function M.named(name)
  if numbers[name] == nil then numbers[name] = meta.campaignCount > 0 and call('HGET', keys.campaignNames, name) end
  return numbers[name] and M.get(numbers[name]) or nil
end

-- The campaign of a lane, from its name or its tag.
function M.ofLane(name)
  local number = tags.campaign(name)
  return number and M.get(number)
end

-- Whether a dead letter from a lane with this tag is of a campaign that was cancelled, which may have expired since.
function M.wasCancelled(tag)
  local number = tags.campaign(tag)
  return number ~= nil and (M.isCancelled(M.get(number)) or call('SISMEMBER', keys.cancelledCampaigns, number) == 1)
end

local function setOptions(campaign, given)
  campaign.rank = given.rank or given.defaultRank or task.defaultRank()
  campaign.abandonMs, campaign.resultMs = given.abandonMs or format.ABANDON_MS, given.resultMs
  campaign.isRemnant = given.isRemnant
  if given.onEnd then call('HSET', keys.campaignCallbacks, campaign.number, given.onEnd) end
  M.change(campaign)
end

local function create(given)
  local number = string.format('%016d', task.serials(1))
  local campaign = {
    number = number,
    name = given.name,
    total = 0,
    succeeded = 0,
    failed = 0,
    revoked = 0,
    round = 1,
    isPaused = false,
    createdAt = task.wall,
    addedAt = task.now,
    flushedAt = 0,
    largestOutcome = 0,
  }
  call('HSET', keys.campaignNames, given.name, number)
  call('ZADD', keys.campaignOrder, '0', number)
  call('ZADD', keys.activeCampaigns, '0', number)
  loaded[number], numbers[given.name], meta.campaignCount = campaign, number, meta.campaignCount + 1
  setOptions(campaign, given)
  return campaign
end

-- Gives the campaign for a running request whose own Redis has lost: the one of that name, or else a remnant.
function M.restore(name, resultMs)
  return M.named(name) or create({ name = name, resultMs = resultMs, isRemnant = true })
end

-- Gives the campaign that a caller names, and creates it if need be. If the caller has `given` other options than it
-- was created with, it gives nothing, and the name of such an option. A remnant takes the caller's.
function M.open(given)
  local campaign = M.named(given.name)
  if not campaign then return create(given) end
  if campaign.isRemnant then setOptions(campaign, given) end
  if given.rank and given.rank ~= campaign.rank then return nil, 'priority' end
  if given.abandonMs and given.abandonMs ~= campaign.abandonMs then return nil, 'abandonAfter' end
  if given.onEnd and given.onEnd ~= call('HGET', keys.campaignCallbacks, campaign.number) then return nil, 'onEnd' end
  return campaign
end

-- Adds to `total`, `succeeded`, `failed` or `revoked`.
function M.count(campaign, name, count)
  if name ~= 'total' then markPace(campaign) end
  campaign[name] = campaign[name] + count
  if count < 0 then M.restartPace(campaign) end
  if campaign.endedAt then keep(campaign) end
  M.change(campaign)
end

-- For a replay, or a request that Redis had lost. A campaign that has ended starts its next round.
function M.reopen(campaign)
  if not campaign.endedAt then return end
  campaign.endedAt, campaign.expiresAt, campaign.round = nil, nil, campaign.round + 1
  call('ZADD', keys.activeCampaigns, '0', campaign.number)
  M.change(campaign)
end

-- Whether it is open, nobody has added to it for `abandonAfter`, and its last short batch is not due yet.
function M.needsLastFlush(campaign)
  return not campaign.closesAs and isIdle(campaign) and campaign.flushedAt < campaign.addedAt
end

-- The campaigns that are paused or cancelled, and some of whose lanes may not be set aside yet.
function M.beingStopped()
  if beingStopped then return beingStopped end
  beingStopped = {}
  for _, number in ipairs(call('SMEMBERS', keys.campaignStops)) do
    beingStopped[#beingStopped + 1] = M.get(number)
  end
  return beingStopped
end

-- Whether a worker should tend the task's campaigns.
function M.needTending()
  if meta.hasCallbacks == 1 then return true end
  if meta.campaignCount == 0 then return false end
  local _, choreAt = bulk.first(keys.campaignChores)
  return choreAt <= task.now
end

return M
