-- Stored results, and the notification that wakes `get()`. store/results.ts has the form of a record. The short
-- result of an own id is usually in its claim instead.
--
-- An `error` here is a table with its `json`, and its `group` if it may go into a dead letter.
local bulk = require('bulk')
local claims = require('claims')
local format = require('format')
local keys = require('keys')
local outcomes = require('outcomes')
local task = require('task')

local M = {}
local call = redis.call

-- An error up to this length is cheaper to repeat than to store by itself.
local SHORT_ERROR = 150

local groups, isTouched, lifetime, announced = {}, {}, nil, {}

-- Ids that end in a dot and two hex digits share a hash with the others that start alike.
local function placeOf(id)
  local group, field = id:match('^(.*)(%.[0-9a-f][0-9a-f])$')
  return keys.result .. (group or id), field or '', group or id
end

-- Only ever longer, since another app may keep its results for less time.
local function keep(key, forMs)
  if call('PEXPIRE', key, forMs, 'GT') == 0 then call('PEXPIRE', key, forMs, 'NX') end
end

local function publish()
  for _, group in ipairs(groups) do
    keep(keys.result .. group, lifetime)
  end
  redis.pcall('PUBLISH', keys.resultsChannel, table.concat(announced, '\n'))
end

-- Wakes the callers who wait for a group of ids, or for several on separate lines.
function M.announce(group)
  announced[#announced + 1] = group
  task.onExit(publish)
end

-- The start of a record.
function M.head(code, forMs)
  return code .. string.format('%013d', task.wall + forMs)
end

-- Takes a field and then its record, for each result of one group.
function M.writeGroup(group, values, forMs)
  bulk.write('HSET', keys.result .. group, values)
  if isTouched[group] then return end
  groups[#groups + 1], isTouched[group], lifetime = group, true, bulk.digits(forMs)
  M.announce(group)
end

-- Takes the name of each group, and then a field and its value for each success in it.
function M.writeSuccesses(byGroup, forMs)
  local head = M.head('S', forMs)
  for _, group in ipairs(byGroup) do
    local values = group[2]
    for i = 2, #values, 2 do
      values[i] = head .. values[i]
    end
    M.writeGroup(group[1], values, forMs)
  end
end

-- What a record holds for an error. A long one is stored once, however many requests it fails.
local function errorBody(error, forMs)
  if #error.json <= SHORT_ERROR then return error.json end
  if not error.body then
    local hash = redis.sha1hex(error.json):sub(1, 16)
    call('SET', keys.error .. hash, error.json, 'NX')
    keep(keys.error .. hash, bulk.digits(forMs))
    error.body = format.ERROR_MARK .. hash
  end
  return error.body
end

function M.write(id, code, value, error, forMs)
  local _, field, group = placeOf(id)
  M.writeGroup(group, { field, M.head(code, forMs) .. (error and errorBody(error, forMs) or value or '') }, forMs)
end

-- Gives a record that has not expired, and its code. The outcome of a campaign's request is given as one too.
function M.read(id)
  local code, body = outcomes.find(id)
  if code then return M.head(code, 0) .. body, code end
  local key, field = placeOf(id)
  local record, claimed = call('HGET', key, field), field == '' and claims.result(id)
  -- Celery may have sent the same id since.
  local isLater = claimed and record and record:find('^[SUFX]') and claims.endOf(record) > claims.endOf(claimed)
  if claimed and not isLater then record = claimed end
  if record and claims.endOf(record) > task.wall then return record, record:sub(1, 1) end
end

-- The hash of the error that a record names, if it does.
function M.errorHash(record)
  local markAt = 2 + format.TIME_DIGITS
  return record:sub(markAt, markAt) == format.ERROR_MARK and record:sub(markAt + 1) or nil
end

-- Leaves a result that is in a claim or with a campaign.
function M.deleteRecord(id)
  local key, field = placeOf(id)
  call('HDEL', key, field)
end

-- For a result that has gone to a campaign: removes any note of a retry or a start, and wakes those who wait for it.
function M.noteMovedToCampaign(id)
  local key, field, group = placeOf(id)
  call('HDEL', key, field)
  if group ~= announced[#announced] then M.announce(group) end
end

function M.delete(id)
  M.deleteRecord(id)
  claims.dropResult(id)
end

return M
