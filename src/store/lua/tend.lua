-- What callers and workers do to campaigns, apart from adding to them.
--
-- A campaign may have a lane under each of a million keys. So a pause, a resume, a seal or a cancel changes its record
-- and its lanes in the task's own buffer at once, and then sweeps the others in bounded steps. Until that is over,
-- `select` looks at the campaign before it takes from a key.
local admit = require('admit')
local bulk = require('bulk')
local campaigns = require('campaigns')
local format = require('format')
local history = require('history')
local inspect = require('inspect')
local keys = require('keys')
local lanes = require('lanes')
local limit = require('limit')
local purge = require('purge')
local rollback = require('rollback')
local select = require('select')
local tags = require('tags')
local task = require('task')
local turns = require('turns')
local wake = require('wake')

local M = {}
local call = redis.call

local CHORES_PER_STEP = 100

-- After Redis has gone back in time, a cancel waits until the workers have said which requests ran.
local function mustWait(campaign)
  return campaigns.isCancelled(campaign) and rollback.awaitsReports()
end

-- Goes on with a campaign's sweep until `budget` is spent, and gives what is left of that.
local function sweep(campaign, budget)
  if mustWait(campaign) then return budget end
  local listed = campaign.sweep
  while listed and budget > 0 do
    local lane = turns.listedAfter(listed, campaign.number .. ':')
    if lane then
      if campaigns.isCancelled(campaign) then budget = purge.cancelLane(lane, budget) end
      if budget <= 0 or not campaigns.isCancelled(campaign) then lanes.align(lane, campaign) end
    end
    if budget > 0 then listed = lane and turns.listing(lane) end
    budget = budget - purge.LANE_COST
  end
  campaigns.setSweep(campaign, listed)
  if campaigns.isStopped(campaign) then
    limit.noteShrink()
  else
    wake.announce(task.now)
  end
  return budget
end

local function startSweep(campaign)
  for rank = format.HIGH, format.LOW do
    local lane = lanes.get(format.MAIN_BUFFER, tags.of(rank, campaign))
    local wasAside = lane.isAside
    lanes.align(lane, campaign)
    if wasAside and not lane.isAside and turns.isReady(lane) then select.awaitPartition(rank, turns.age(lane)) end
  end
  campaigns.setSweep(campaign, campaign.number)
end

-- Makes a campaign's last, short batches due. The clock moves on, so that later requests are not due with them.
local function flush(campaign)
  campaign.flushedAt = task.now
  task.tick()
end

-- Gives whether the action changed anything.
local function act(campaign, action)
  if campaign.endedAt or campaigns.isCancelled(campaign) then return false end
  if action == 'seal' and not campaign.closesAs then
    campaign.closesAs = 'finished'
    flush(campaign)
  elseif action == 'cancel' then
    campaign.closesAs, campaign.isPaused = 'cancelled', false
    history.noteBacklog()
  elseif action == (campaign.isPaused and 'resume' or 'pause') then
    campaign.isPaused = not campaign.isPaused
    campaigns.restartPace(campaign)
  else
    return false
  end
  return true
end

-- Seals, pauses, resumes or cancels a campaign, and makes a step of its sweep. The action `sweep` only makes another
-- step.
function M.steer(args)
  local campaign, refusal = campaigns.named(args.campaign.name), nil
  -- A remnant needs its callback before it ends.
  if args.action == 'seal' or (args.action == 'cancel' and campaign and campaign.isRemnant) then
    campaign, refusal = campaigns.open(args.campaign)
  end
  if not campaign then return { refusal = refusal or 'unknown' } end
  if act(campaign, args.action) then startSweep(campaign) end
  if campaign.sweep then sweep(campaign, purge.STEP_COST) end
  local hasCallback = campaigns.save()
  return { isSweeping = campaign.sweep ~= nil, hasCallback = hasCallback, mustWait = mustWait(campaign) }
end

-- Does some of what time has made due: it ends the campaigns that are abandoned, removes those that have expired, and
-- goes on with sweeps whose callers have gone.
function M.chores()
  local due = call('ZRANGE', keys.campaignChores, '-inf', task.now, 'BYSCORE', 'LIMIT', '0', CHORES_PER_STEP)
  local budget, sweeping = purge.STEP_COST, nil
  for _, number in ipairs(due) do
    local campaign = campaigns.get(number)
    if campaign then
      if campaigns.needsLastFlush(campaign) then
        flush(campaign)
        startSweep(campaign)
      end
      if campaign.sweep then budget = sweep(campaign, budget) end
      campaigns.change(campaign)
      sweeping = campaign.sweep and campaign.name
    end
    if budget <= 0 then break end
  end
  return { hasMore = budget <= 0 or #due == CHORES_PER_STEP, sweeping = sweeping, hasCallback = campaigns.save() }
end

-- Reads one campaign, or a page of all or of the active ones, newest first.
function M.read(args)
  local found, numbers = { args.name and campaigns.named(args.name) }, {}
  if not args.name then
    local before = args.before and '(' .. args.before or '+'
    local index = args.isActive and keys.activeCampaigns or keys.campaignOrder
    numbers = call('ZREVRANGEBYLEX', index, before, '-', 'LIMIT', '0', bulk.digits(args.limit + 1))
  end
  for i = 1, math.min(#numbers, args.limit) do
    local campaign = campaigns.get(numbers[i])
    found[#found + 1] = campaign and not (args.isActive and campaign.endedAt) and campaign or nil
  end
  local hasCallback = campaigns.save()
  local isHeldUp = #found > 0 and inspect.isHeldUp()
  for i, campaign in ipairs(found) do
    local description = campaigns.describe(campaign)
    if isHeldUp then description.lately = nil end
    found[i] = cjson.encode(description)
  end
  return { campaigns = found, cursor = numbers[args.limit + 1] and numbers[args.limit], hasCallback = hasCallback }
end

-- Admits the callbacks that another task's campaigns have sent. That task's outbox is delivered in order and at least
-- once, so the last serial that came from it is enough to know a repeat, however late.
function M.callBack(args)
  local lastSerial = tonumber(call('HGET', keys.callbackMarks, args.source)) or 0
  for _, callback in ipairs(args.callbacks) do
    if callback.serial > lastSerial then admit.run({ count = 1, lines = callback.line }, format.NEVER) end
    lastSerial = math.max(lastSerial, callback.serial)
  end
  call('HSET', keys.callbackMarks, args.source, bulk.digits(lastSerial))
end

return M
