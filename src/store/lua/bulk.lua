-- Redis commands on lists of any length, since `unpack` fails at 8,000 values; and other plumbing.
local format = require('format')

local M = {}
local call = redis.call

-- It is even, so that no pair of values is parted.
local PART = 2000

-- What one script reads at most, where it may choose, so that it never holds Redis for long.
M.MOST_BYTES = 4000000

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

-- The first member of a sorted set, and its score.
function M.first(key)
  local found = call('ZRANGE', key, '0', '0', 'WITHSCORES')
  return found[1], tonumber(found[2]) or format.NEVER
end

-- A whole number as text. Lua's own conversion keeps 14 digits, and Redis's is slow.
function M.digits(number)
  return string.format('%d', number)
end

return M
