-- What every script on a task starts from: its `meta` hash, its clock and its serials.
local format = require('format')
local keys = require('keys')

local M = {}
local call = redis.call

-- A step back of Redis's clock up to this size is waited out.
local SMALL_STEP_MS = 1000
local MOST_AHEAD_MS = 25
local GAPS_KEPT = 8

-- The hash has the `format`, the `rule` of the worker that took last, the `server` and the `gaps` of its eras, and
-- `clockShiftMs`, which only tests set. All else is in one field, as MessagePack, which is quicker to read and write.
local fields = call('HMGET', keys.meta, 'format', 'state', 'rule', 'clockShiftMs')

-- A field that is not set is left out of Redis, and reads as 0: the build adds `or 0` to each `meta.name` that is read.
-- The fields here have another default, or are also read as those of a lane or a buffer.
-- stylua: ignore
local DEFAULTS = { __index = { timerAt = format.NEVER, nextDueAt = format.NEVER, lanesDueAt = format.NEVER,
  partition = '', streamed = 0, streamedBytes = 0, largestEntry = 0, head = 0, headBytes = 0, due = 0, dueBytes = 0,
  nextDueSerial = 0, others = 0, othersBytes = 0, turn = 0, flushedUpTo = 0 } }

-- What a script sets here is saved when it returns.
M.meta = setmetatable(fields[2] and cmsgpack.unpack(fields[2]) or {}, DEFAULTS)
local meta = M.meta

-- It is 0 for a task that has no keys.
M.format = fields[1] and tonumber(fields[1]) or 0
M.ruleText = fields[3] or ''

-- Redis's clock, in microseconds and in milliseconds. Only what users give or see is on this clock.
local clock = call('TIME')
M.micros = clock[1] * 1000000 + clock[2] + (fields[4] and fields[4] * 1000 or 0)
M.wall = (M.micros - M.micros % 1000) / 1000

-- When the task last changed, on that clock.
M.lastChangeAt = meta.seenAt - meta.clockOffset

-- The task's clock. It runs with Redis's but never goes back, so no age, timer or lease is ever in the future.
if M.lastChangeAt - M.wall > SMALL_STEP_MS then meta.clockOffset = meta.seenAt - M.wall end
M.now = math.max(M.wall + meta.clockOffset, meta.seenAt)

-- A task that has no keys yet starts its serials at the time, above those of any keys that Redis has lost.
if meta.era == 0 then meta.lastSerial = M.micros end
M.serialAtStart = meta.lastSerial

local exitHooks, decodedRule, isRemoved = false, false, false

-- Gives the first of `count` new serials. Requests, takes and dead letters all draw on them.
function M.serials(count)
  meta.lastSerial = meta.lastSerial + count
  return meta.lastSerial - count + 1
end

-- Has the next script see a later time than this one. However often that is asked, the clock stays close to Redis's.
function M.tick()
  if M.now - (M.wall + meta.clockOffset) < MOST_AHEAD_MS then meta.seenAt = M.now + 1 end
end

-- Gives nothing until a worker has served the task.
function M.rule()
  if decodedRule or M.ruleText == '' then return decodedRule end
  decodedRule = cjson.decode(M.ruleText)
  decodedRule.mostCount = decodedRule.flushEvery == format.UNLIMITED and format.LARGEST_BATCH or decodedRule.flushEvery
  return decodedRule
end

function M.setRule(rule)
  if rule ~= M.ruleText then call('HSET', keys.meta, 'rule', rule) end
  M.ruleText, decodedRule = rule, false
  local decoded = M.rule() or {}
  meta.maxWaiting, meta.ruleRank, meta.quietMs = decoded.maxWaiting, decoded.rank, decoded.flushQuietMs
end

-- The rank of a request whose caller gave it no priority.
function M.defaultRank()
  return meta.ruleRank > 0 and meta.ruleRank or format.NORMAL
end

-- Has `hook` run once the script has its reply. A module uses it to write many small changes in one command.
function M.onExit(hook)
  exitHooks = exitHooks or {}
  if not exitHooks[hook] then
    exitHooks[#exitHooks + 1], exitHooks[hook] = hook, true
  end
end

-- It changes when Redis restarts or a replica takes over. It is empty for a user who may not run INFO.
local function serverId()
  local info = redis.pcall('INFO', 'replication')
  return type(info) == 'string' and info:match('master_replid:(%x+)') or ''
end

-- The serials that each recent era skipped, as `<last before it>-<first in it> `.
function M.gaps()
  return call('HGET', keys.meta, 'gaps') or ''
end

-- Notes that Redis may have gone back in time. The serials jump past any that a lost write could have had, so a
-- serial in the gap shows that its write was lost. See rollback.lua.
function M.startEra(seenSerial)
  local era = math.max(meta.lastSerial, M.micros, seenSerial) + 1
  local gaps = string.format('%d-%d ', meta.lastSerial, era) .. M.gaps()
  call('HSET', keys.meta, 'gaps', gaps:sub(1, GAPS_KEPT * (2 * format.SERIAL_DIGITS + 2)))
  meta.era, meta.lastSerial, meta.eraAt, meta.isHeld = era, era, M.now, 1
  meta.keptUpTo = M.lastChangeAt
end

function M.refuseNewerFormat()
  if M.format <= format.VERSION then return end
  local message = 'SHEAF_FORMAT %s* is stored in format %d, and this release reads format %d.'
  error(redis.error_reply(message:format(keys.base, M.format, format.VERSION)))
end

-- Every connection is new after a restart or a failover, so the first script that follows one notices it.
function M.open(isNewConnection)
  if M.format ~= format.VERSION or meta.migration ~= 0 then
    M.refuseNewerFormat()
    if M.format > 0 and meta.migration ~= format.WAITING then error(redis.error_reply('SHEAF_MIGRATE')) end
  end
  if not isNewConnection or meta.era == 0 then return end
  local server, known = serverId(), call('HGET', keys.meta, 'server')
  if server == '' or server == known then return end
  call('HSET', keys.meta, 'server', server)
  if known ~= '' then M.startEra(0) end
end

function M.setFormat(version)
  call('HSET', keys.meta, 'format', version)
  M.format = version
end

-- For a script that has deleted `meta`, which any change would bring back.
function M.noteRemoved()
  isRemoved = true
end

local function differsFromStored()
  local stored = setmetatable(fields[2] and cmsgpack.unpack(fields[2]) or { lastSerial = M.serialAtStart }, DEFAULTS)
  for _, state in ipairs({ meta, stored }) do
    for field in pairs(state) do
      if (meta[field] or 0) ~= (stored[field] or 0) then return true end
    end
  end
  return false
end

function M.save()
  -- A hook may add another, but none runs twice.
  local position = 1
  while exitHooks and exitHooks[position] do
    exitHooks[position]()
    position = position + 1
  end

  -- Most scripts that change anything draw a serial, which spares them the comparison.
  if isRemoved or (meta.lastSerial == M.serialAtStart and not differsFromStored()) then return end
  if meta.era == 0 then
    meta.era, meta.eraAt = M.micros, M.now
    call('HSET', keys.meta, 'server', serverId(), 'gaps', string.format('%016d-%d ', 0, M.micros))
  end
  -- A script may have moved the clock on.
  if meta.seenAt < M.now then meta.seenAt = M.now end
  call('HSET', keys.meta, 'state', cmsgpack.pack(meta))
  if M.format == 0 then M.setFormat(format.VERSION) end
end

return M
