-- Dead letters. They are the entries of a stream, each under a serial of its own. A letter names its error, which is
-- stored once for all the letters that have it.
--
-- `letterIds` gives the serial of an id's newest letter, with a minus once the id has been accepted again. An older
-- letter is named `<id>#<serial>`. `letterRuns` lists, for each selection and each lost take, the runs of
-- consecutive serials that are its letters: `<hash of the name><first><last>`. A selection is a group, a campaign, or
-- one group within a campaign.
local bulk = require('bulk')
local campaigns = require('campaigns')
local collapse = require('collapse')
local format = require('format')
local keys = require('keys')
local line = require('line')
local tags = require('tags')
local task = require('task')

local M = {}
local call = redis.call

local HASH_LENGTH = 12

local openRuns, errors = {}, {}

local function hashOf(text)
  return redis.sha1hex(text):sub(1, HASH_LENGTH)
end

local function saveRun(name)
  local run = openRuns[name]
  call('ZADD', keys.letterRuns, '0', hashOf(name) .. string.format('%016d%016d', run.first, run.last))
  openRuns[name] = nil
end

local function saveRuns()
  for name in pairs(openRuns) do
    saveRun(name)
  end
end

local function addToRun(name, serial)
  if openRuns[name] and openRuns[name].last + 1 ~= serial then saveRun(name) end
  openRuns[name] = openRuns[name] or { first = serial }
  openRuns[name].last = serial
  task.onExit(saveRuns)
end

local function boundsOf(run)
  local firstEnd = HASH_LENGTH + format.SERIAL_DIGITS
  return tonumber(run:sub(HASH_LENGTH + 1, firstEnd)), tonumber(run:sub(firstEnd + 1))
end

-- The last run of a name that starts at or before a serial.
local function runUpTo(name, serial)
  local hash = hashOf(name)
  local before = '(' .. hash .. string.format('%016d', serial + 1)
  return call('ZREVRANGEBYLEX', keys.letterRuns, before, '[' .. hash, 'LIMIT', '0', '1')[1]
end

local function dropRunIfEmpty(name, serial)
  local run = runUpTo(name, serial)
  local first, last = boundsOf(run)
  if not call('XRANGE', keys.letters, bulk.digits(first), bulk.digits(last), 'COUNT', '1')[1] then
    call('ZREM', keys.letterRuns, run)
  end
end

local function lossName(takeId)
  return '\n' .. takeId
end

-- A campaign's letters are listed twice: under its number, and under its name for when it has expired. So a name
-- selects only the letters of the campaign that has it now, if one has.
local function scopeOf(name)
  local campaign = name and campaigns.named(name)
  return campaign and '/' .. campaign.number or name
end

local function selectionIn(scope, group)
  return scope and '\t' .. scope .. '\t' .. (group or '') or group
end

local function groupsIn(scope)
  return scope and keys.campaignLetterGroups .. hashOf(scope) or keys.letterGroups
end

-- The name of a selection. With neither part, there is none.
function M.selection(group, campaignName)
  return selectionIn(scopeOf(campaignName), group)
end

-- The sorted set that counts letters by group, among all or in one campaign.
function M.groupsKey(campaignName)
  return groupsIn(scopeOf(campaignName))
end

-- The selections that a request's letter is in, and the sets that count it.
local function indexesOf(text, tag, group)
  local selections, groupKeys, number = { group }, { keys.letterGroups }, tags.campaign(tag)
  for _, scope in ipairs({ line.campaign(text), number and '/' .. number }) do
    bulk.addPair(selections, selectionIn(scope), selectionIn(scope, group))
    groupKeys[#groupKeys + 1] = groupsIn(scope)
  end
  return selections, groupKeys
end

-- Gives the `group` and the `json` of an error.
function M.error(hash)
  if not errors[hash] then
    local group, json = call('HGET', keys.letterErrors, hash):match('^([^\n]*)\n(.*)')
    errors[hash] = { group = group, json = json }
  end
  return errors[hash]
end

-- Keeps a failed request. `failure` has the `error`, `mayHaveRun`, and `lostIn`, which is the take whose owner may yet
-- give the true outcome. Such a letter is provisional. Gives its serial.
function M.add(request, failure)
  local serial, error, lostIn = task.serials(1), failure.error, failure.lostIn
  error.hash = error.hash or hashOf(error.group .. error.json)
  if call('HINCRBY', keys.letterErrorUses, error.hash, '1') == 1 then
    call('HSET', keys.letterErrors, error.hash, error.group .. '\n' .. error.json)
  end
  -- Only a provisional letter can go back to its old place.
  local origin = lostIn and cmsgpack.pack(lostIn, request.lane, request.serial, request.age, request.offset) or ''
  local readyAt, failedAt = bulk.digits(request.readyAt - request.offset), bulk.digits(failure.at or task.wall)
  local tag = tags.tagOf(request.lane or format.MAIN_LANE)
  -- stylua: ignore
  call('XADD', keys.letters, bulk.digits(serial), 'error', error.hash, 'failedAt', failedAt, 'readyAt', readyAt,
    'mayHaveRun', failure.mayHaveRun and '1' or '0', 'origin', origin, 'line', request.line, 'tag', tag)
  call('HSET', keys.letterIds, (line.header(request.line)), bulk.digits(serial))
  local selections, groupKeys = indexesOf(request.line, tag, error.group)
  for _, key in ipairs(groupKeys) do
    call('ZINCRBY', key, '1', error.group)
  end
  for _, selection in ipairs(selections) do
    addToRun(selection, serial)
  end
  if lostIn then addToRun(lossName(lostIn), serial) end
  return serial
end

local function parse(entry)
  local _, errorHash, _, failedAt, _, readyAt, _, mayHaveRun, _, origin, _, text, _, tag = unpack(entry[2])
  local serial, id, flags = tonumber(entry[1]:match('^%d+')), line.header(text)
  local newest = tonumber(call('HGET', keys.letterIds, id)) or 0
  local letter = {
    id = id,
    name = math.abs(newest) == serial and id or string.format('%s#%d', id, serial),
    serial = serial,
    line = text,
    tag = tag,
    collapseKey = collapse.keyIn(flags),
    errorHash = errorHash,
    failedAt = tonumber(failedAt),
    readyAt = tonumber(readyAt),
    mayHaveRun = mayHaveRun == '1',
    isSuperseded = newest ~= serial,
  }
  if origin ~= '' then
    local request = { line = text }
    letter.lostIn, request.lane, request.serial, request.age, request.offset = cmsgpack.unpack(origin)
    letter.request, request.readyAt = request, letter.readyAt + request.offset
  end
  return letter
end

local function at(serial)
  local entry = call('XRANGE', keys.letters, bulk.digits(serial), bulk.digits(serial))[1]
  return entry and parse(entry)
end

function M.named(name)
  local newest = call('HGET', keys.letterIds, name)
  if newest then return at(math.abs(tonumber(newest))) end
  local serial = name:match('#(%d+)$')
  local letter = serial and #serial <= format.SERIAL_DIGITS and at(tonumber(serial))
  return letter and letter.name == name and letter or nil
end

-- The letter of an id's latest request, if that failed.
function M.latest(id)
  local newest = tonumber(call('HGET', keys.letterIds, id))
  return newest and newest > 0 and at(newest) or nil
end

-- Notes that these ids have been accepted again, so that their letters are never replayed.
function M.supersede(list)
  if call('EXISTS', keys.letterIds) == 0 then return end
  for i, newest in ipairs(bulk.read('HMGET', keys.letterIds, list)) do
    if newest and tonumber(newest) > 0 then call('HSET', keys.letterIds, list[i], '-' .. newest) end
  end
end

-- The same for one letter, whose collapse key has a later request.
function M.supersedeAt(serial)
  local letter = at(serial)
  if letter and not letter.isSuperseded then M.supersede({ letter.id }) end
end

function M.remove(letter)
  if letter.collapseKey then collapse.releaseLetter(letter.collapseKey, letter.serial) end
  saveRuns()
  local group = M.error(letter.errorHash).group
  call('XDEL', keys.letters, bulk.digits(letter.serial))
  if letter.name == letter.id then call('HDEL', keys.letterIds, letter.id) end
  if call('HINCRBY', keys.letterErrorUses, letter.errorHash, '-1') == 0 then
    call('HDEL', keys.letterErrorUses, letter.errorHash)
    call('HDEL', keys.letterErrors, letter.errorHash)
  end
  local selections, groupKeys = indexesOf(letter.line, letter.tag, group)
  for _, selection in ipairs(selections) do
    dropRunIfEmpty(selection, letter.serial)
  end
  if letter.lostIn then dropRunIfEmpty(lossName(letter.lostIn), letter.serial) end
  for _, key in ipairs(groupKeys) do
    if call('ZINCRBY', key, '-1', group) == '0' then call('ZREM', key, group) end
  end
  if M.count() == 0 then call('UNLINK', keys.letters, keys.cancelledCampaigns) end
end

function M.count()
  return call('XLEN', keys.letters)
end

-- The oldest letter after a serial, among all or in one selection.
function M.after(serial, selection)
  local from, to = serial + 1, '+'
  local run = selection and runUpTo(selection, from)
  while true do
    local entry
    if run then
      local first, last = boundsOf(run)
      from, to = math.max(from, first), bulk.digits(last)
    end
    if run or not selection then entry = call('XRANGE', keys.letters, bulk.digits(from), to, 'COUNT', '1')[1] end
    if entry or not selection then return entry and parse(entry) end
    local hash = hashOf(selection)
    run = call('ZRANGEBYLEX', keys.letterRuns, '(' .. (run or hash), '(' .. hash .. ':', 'LIMIT', '0', '1')[1]
    if not run then return nil end
  end
end

-- The newest letter before a serial, among all or in one selection.
function M.before(serial, selection)
  while true do
    local from, to = serial - 1, 0
    if selection then
      local run = runUpTo(selection, from)
      if not run then return nil end
      local first, last = boundsOf(run)
      from, to = math.min(from, last), first
    end
    local entry = call('XREVRANGE', keys.letters, bulk.digits(from), bulk.digits(to), 'COUNT', '1')[1]
    if entry or not selection then return entry and parse(entry) end
    serial = to
  end
end

-- The provisional letters of a take that its owner may still correct, oldest first.
function M.lostIn(takeId)
  local found, hash = {}, hashOf(lossName(takeId))
  for _, run in ipairs(call('ZRANGEBYLEX', keys.letterRuns, '[' .. hash, '(' .. hash .. ':')) do
    local first, last = boundsOf(run)
    for _, entry in ipairs(call('XRANGE', keys.letters, bulk.digits(first), bulk.digits(last))) do
      local letter = parse(entry)
      found[#found + 1] = (letter.collapseKey or not letter.isSuperseded) and letter or nil
    end
  end
  return found
end

return M
