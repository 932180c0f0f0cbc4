-- Redis commands on lists of any length, since `unpack` fails at 8,000 values; and other plumbing.
local format = require('format')

local M = {}
local call = redis.call

-- It is even, so that no pair of values is parted.
local PART = 2000

-- What one script reads at most, where it may choose, so that it never holds Redis for long.
M.MOST_BYTES = 4000000

local spelled = {}

function M.write(command, key, values)
  if #values <= PART then return #values > 0 and call(command, key, unpack(values)) end
  for from = 1, #values, PART do
    call(command, key, unpack(values, from, math.min(from + PART - 1, #values)))
  end
end

-- For a command that gives one value for each that it is given.
function M.read(command, key, values)
  if #values <= PART then return #values > 0 and call(command, key, unpack(values)) or {} end
  local found = {}
  for from = 1, #values, PART do
    for i, value in ipairs(call(command, key, unpack(values, from, math.min(from + PART - 1, #values)))) do
      found[from + i - 1] = value
    end
  end
  return found
end

-- Reads the fields of a hash that are not `loaded` yet, and puts there what `parse(name, value)` makes of each.
function M.load(key, names, loaded, parse)
  local missing, count = {}, 0
  for i = 1, #names do
    if not loaded[names[i]] then
      count = count + 1
      missing[count] = names[i]
    end
  end
  local values = M.read('HMGET', key, missing)
  for i = 1, count do
    loaded[missing[i]] = parse(missing[i], values[i])
  end
end

function M.addPair(list, first, second)
  local length = #list
  list[length + 1], list[length + 2] = first, second
end

-- The lowest score in a sorted set that is `least` or more.
function M.firstFrom(key, least)
  local found = call('ZRANGE', key, M.digits(least), '+inf', 'BYSCORE', 'LIMIT', '0', '1', 'WITHSCORES')
  return tonumber(found[2]) or format.NEVER
end

-- The first member of a sorted set, and its score.
function M.first(key)
  local found = call('ZRANGE', key, '0', '0', 'WITHSCORES')
  return found[1], tonumber(found[2]) or format.NEVER
end

-- A whole number as text. Lua's own conversion keeps 14 digits, and Redis's is slow.
function M.digits(number)
  return string.format('%d', number)
end

-- Adds a score and its member to the arguments of a ZADD. Many members share a score, which is spelled only once.
function M.addScore(list, score, member)
  local length, text = #list, spelled[score] or M.digits(score)
  list[length + 1], list[length + 2], spelled[score] = text, member, text
end

return M
