-- What operators do to a task. Each call is one step that leaves every request either as it was or dealt with, so a
-- long job is safe to interrupt.
local admit = require('admit')
local bulk = require('bulk')
local campaigns = require('campaigns')
local finish = require('finish')
local format = require('format')
local ids = require('ids')
local keys = require('keys')
local lanes = require('lanes')
local letters = require('letters')
local limit = require('limit')
local line = require('line')
local outcomes = require('outcomes')
local purge = require('purge')
local receipts = require('receipts')
local results = require('results')
local rollback = require('rollback')
local select = require('select')
local tags = require('tags')
local task = require('task')
local wake = require('wake')

local M = {}
local call, meta = redis.call, task.meta

local CLEAR_COUNT = 250
-- A replay that makes no step for this long has been given up.
local REPLAY_PATIENCE_MS = 15000

-- Flushes, pauses or resumes; or has a worker ask the task's shared limits again, since one has changed.
function M.set(args)
  if args.action == 'flush' then
    select.flush(args.buffer)
    wake.announce(task.now)
  elseif args.action == 'ask' then
    if meta.sharedUntil > 0 then wake.announce(task.now) end
    limit.forgetRefusal()
  else
    select.setPaused(args.action == 'pause')
    wake.restart()
  end
end

function M.revoke(args)
  local place = ids.find(args.id)
  if not place then
    local _, code = results.read(args.id)
    return { isRevoked = code == 'X' }
  end
  local mayHaveRun = meta.reportsVersion > 0 and rollback.mayHaveRun(place.serial, lanes.readyAt(place))
  local request = not mayHaveRun and purge.withdraw(args.id, place) or nil
  if request then
    finish.request(request, finish.revoked(), args.resultMs)
    limit.noteShrink()
  else
    -- Too late for this run, but not for a retry.
    call('HSET', keys.noRetry, bulk.digits(place.serial), args.id)
  end
  return { isRevoked = request ~= nil, hasCallback = finish.endCampaigns() }
end

-- After Redis has gone back in time, a request that looks as if it were waiting may have run. So the caller first waits
-- for the workers' reports.
function M.revokeOnceReported(args)
  if rollback.awaitsReports() and ids.find(args.id) then return { mustWait = true } end
  return M.revoke(args)
end

function M.forget(args)
  results.delete(args.id)
  outcomes.forget(args.id)
end

local function mayReplay(letter, args)
  if letter.isSuperseded or (letter.mayHaveRun and not args.includeMayHaveRun) then return false end
  return not (campaigns.wasCancelled(letter.tag) or ids.find(letter.id))
end

local function replay(letter)
  local campaign = campaigns.ofLane(letter.tag)
  if campaign then campaigns.reopen(campaign) end
  finish.undo(letter)
  local run = { count = 1, lines = line.replayed(letter.line), rank = tags.rank(letter.tag), isKnown = true }
  admit.run(run, format.NEVER, campaign)
end

local function clear(letter, args, reply)
  if not args.replays then
    letters.remove(letter)
  elseif mayReplay(letter, args) then
    replay(letter)
  else
    reply.skipped = reply.skipped + 1
    return
  end
  reply.cleared = reply.cleared + 1
end

-- The cursor has the last letter that was looked at, and the last serial when the job began, so that a request which
-- fails again is not replayed again.
local function clearStep(args)
  local reply, bytes = { cleared = 0, skipped = 0, seen = 0 }, 0
  local after, lastSerial = (args.cursor or string.format('0 %d', meta.lastSerial)):match('(%d+) (%d+)')
  after, lastSerial = tonumber(after), tonumber(lastSerial)
  while reply.seen < CLEAR_COUNT and bytes < bulk.MOST_BYTES do
    local letter
    if #args.ids > 0 then
      if reply.seen == #args.ids then break end
      letter = letters.named(args.ids[reply.seen + 1])
    else
      letter = letters.after(after, letters.selection(args.group, args.campaign))
      if not letter or letter.serial > lastSerial then return reply end
    end
    if letter and letter.serial <= lastSerial then
      clear(letter, args, reply)
      after, bytes = letter.serial, bytes + #letter.line
    end
    reply.seen = reply.seen + 1
  end
  reply.cursor = string.format('%d %d', after, lastSerial)
  return reply
end

-- Replays or removes some dead letters, oldest first.
function M.clearDead(args)
  if meta.era == 0 then return { cleared = 0, skipped = 0, seen = 0 } end
  -- Of replays that run together, one holds the rounds open, and another takes over when that has ended.
  local isFree = meta.replayingUntil <= task.now or meta.replayer == args.caller
  local holdsRounds = args.replays and meta.campaignCount > 0 and isFree
  if holdsRounds then
    meta.replayer, meta.replayingUntil = args.caller, task.now + REPLAY_PATIENCE_MS
  end
  local reply = receipts.once(args, clearStep)
  if holdsRounds and (not reply.cursor or reply.seen == args.idsLeft) then meta.replayingUntil = 0 end
  return reply
end

return M
