-- How each request of a campaign ended. One hash for each campaign holds that until the campaign expires, so it is also
-- what keeps an own id taken. Its fields, which store/campaigns.ts reads too:
--
--     <id, without the campaign>   the code of a result, and then its value, or the mark and the hash of its error
--     <BLOCK_MARK><block>          the requests of that block that were revoked, or succeeded with a short value or
--                                  none. A line is a slot and a count in hex, and the outcome that those slots share
--     <newline><hash>              an error
local bulk = require('bulk')
local campaigns = require('campaigns')
local format = require('format')
local ids = require('ids')
local keys = require('keys')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local PAGE_COUNT = 500
local FORGOTTEN = '{"name":"ResultExpiredError","message":"the result was forgotten"}'

-- Consecutive slots of one block that were revoked alike, and are not written yet.
local stretch = nil

local function keyOf(campaign)
  return keys.outcomes .. campaign.number
end

local function fieldOf(campaign, id)
  return id:sub(#campaign.name + 2)
end

local function errorBody(campaign, error)
  error.outcomeHash = error.outcomeHash or redis.sha1hex(error.json):sub(1, 16)
  if error.storedIn ~= campaign then call('HSETNX', keyOf(campaign), '\n' .. error.outcomeHash, error.json) end
  error.storedIn = campaign
  return format.ERROR_MARK .. error.outcomeHash
end

local function saveStretch()
  if not stretch then return end
  local key, field = keyOf(stretch.campaign), format.BLOCK_MARK .. fieldOf(stretch.campaign, stretch.block)
  local lines = (call('HGET', key, field) or '')
    .. string.format('%02x%02x%s\n', stretch.slot, stretch.count, stretch.outcome)
  call('HSET', key, field, lines)
  stretch = nil
end

-- Cancelling a campaign must free memory, so its requests do not each get a field.
local function addToStretch(campaign, block, slot, outcome)
  if stretch and stretch.block == block and stretch.slot + stretch.count == slot and stretch.outcome == outcome then
    stretch.count = stretch.count + 1
    return
  end
  saveStretch()
  stretch = { campaign = campaign, block = block, slot = slot, count = 1, outcome = outcome }
  task.onExit(saveStretch)
end

-- `ending` is as for `finish`.
function M.add(campaign, id, isOwnId, ending)
  local body = ending.error and errorBody(campaign, ending.error) or ending.value or ''
  if ending.code == 'X' and not isOwnId then
    local block, slot = ids.slotOf(id)
    addToStretch(campaign, block, slot, ending.code .. body)
  else
    call('HSET', keyOf(campaign), fieldOf(campaign, id), ending.code .. body)
  end
  campaign.largestOutcome = math.max(campaign.largestOutcome, #body, ending.error and #ending.error.json or 0)
end

-- Adds successes in bulk. store/bulk-outcomes.ts says what `run` has.
function M.addAll(campaign, run)
  local key, values = keyOf(campaign), run.values
  local length, fields, lines = #values, run.blockFields, run.blockLines
  for i, earlier in ipairs(bulk.read('HMGET', key, fields)) do
    values[length + 2 * i - 1], values[length + 2 * i] = fields[i], earlier and earlier .. lines[i] or lines[i]
  end
  bulk.write('HSET', key, values)
  campaign.largestOutcome = math.max(campaign.largestOutcome, run.largest)
end

function M.remove(campaign, id)
  call('HDEL', keyOf(campaign), fieldOf(campaign, id))
end

-- Gives the outcome of a request that is stored with its block, and that block's field without it.
local function findInBlock(campaign, field)
  local block, slot = field:match('^(%x+)%.(%x%x)$')
  local text = block and call('HGET', keyOf(campaign), format.BLOCK_MARK .. block) or ''
  for at, from, length, outcome, after in text:gmatch('()(%x%x)(%x%x)([^\n]*)\n()') do
    local distance = tonumber(slot, 16) - tonumber(from, 16)
    if distance >= 0 and distance < tonumber(length, 16) then return outcome, text:sub(1, at - 1) .. text:sub(after) end
  end
end

local function errorHash(outcome)
  return outcome:sub(2, 2) == format.ERROR_MARK and outcome:sub(3) or nil
end

-- If an id is that of a campaign's request which has ended, gives the code, the value or the error, and the campaign.
function M.find(id)
  local name = meta.campaignCount > 0 and id:match('^([^/]+)/.')
  local campaign = name and campaigns.named(name)
  if not campaign then return nil end
  local field = fieldOf(campaign, id)
  local outcome = call('HGET', keyOf(campaign), field) or findInBlock(campaign, field)
  if not outcome then return nil end
  local hash = errorHash(outcome)
  return outcome:sub(1, 1), hash and call('HGET', keyOf(campaign), '\n' .. hash) or outcome:sub(2), campaign
end

-- Sets `taken` at the position of each own id that has ended in a campaign. If one is given, all the ids are its.
function M.markTaken(list, taken, campaign)
  if not campaign then
    for i = 1, meta.campaignCount > 0 and #list or 0 do
      taken[i] = taken[i] or M.find(list[i])
    end
    return taken
  end
  if campaign.succeeded + campaign.failed + campaign.revoked == 0 then return taken end
  local fields, from = {}, #campaign.name + 2
  for i = 1, #list do
    fields[i] = list[i]:sub(from)
  end
  -- Reading a value costs Lua as much as its size.
  local areSmall = campaign.largestOutcome * #list < bulk.MOST_BYTES
  local found = areSmall and bulk.read('HMGET', keyOf(campaign), fields)
  for i = 1, #list do
    taken[i] = taken[i] or found and found[i] or not found and call('HEXISTS', keyOf(campaign), fields[i]) == 1
  end
  return taken
end

-- Drops a value. The state stays, since the id does.
function M.forget(id)
  local code, body, campaign = M.find(id)
  if code ~= 'S' or body == '' then return end
  local _, rest = findInBlock(campaign, fieldOf(campaign, id))
  if rest then call('HSET', keyOf(campaign), format.BLOCK_MARK .. fieldOf(campaign, id):sub(1, -4), rest) end
  M.add(campaign, id, false, { code = 'U', error = { json = FORGOTTEN } })
end

local function errorHashesIn(field, text)
  if field:sub(1, 1) ~= format.BLOCK_MARK then return (errorHash(text) or ''):gmatch('.+') end
  return ('\n' .. text):gmatch('\n%x%x%x%xX' .. format.ERROR_MARK .. '(%x+)')
end

-- Reads some of a campaign's outcomes, with the errors that they name.
function M.page(args)
  local campaign = campaigns.named(args.name)
  if not campaign then return {} end
  local count = math.max(1, math.min(PAGE_COUNT, math.floor(bulk.MOST_BYTES / (campaign.largestOutcome + 1))))
  local cursor, found = unpack(call('HSCAN', keyOf(campaign), args.cursor, 'COUNT', bulk.digits(count)))
  local reply = { cursor = cursor, scan = string.format('%s %d', campaign.number, meta.era), fields = {}, errors = {} }
  local isSent = {}
  for i = 1, #found, 2 do
    if found[i]:sub(1, 1) ~= '\n' then
      bulk.addPair(reply.fields, found[i], found[i + 1])
      for hash in errorHashesIn(found[i], found[i + 1]) do
        if not isSent[hash] then bulk.addPair(reply.errors, hash, call('HGET', keyOf(campaign), '\n' .. hash)) end
        isSent[hash] = true
      end
    end
  end
  return reply
end

return M
