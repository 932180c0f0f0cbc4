-- Which request is the latest for each collapse key. `admit` replaces that request, and no earlier one runs again.
--
-- A field of `collapses` is the hash of a key. Its value is the id of the latest request until that has ended. If it
-- failed, the value is then a tab and the serial of its dead letter, which a later request supersedes.
local format = require('format')
local keys = require('keys')

local M = {}
local call = redis.call

-- The hash of a request's collapse key, if its flags have one.
function M.keyIn(flags)
  return flags ~= '' and flags:match(format.COLLAPSES .. '([0-9A-F]+)') or nil
end

-- Gives the id of a key's latest request; or nothing, and the serial of its letter if it has one.
function M.latest(key)
  local value = call('HGET', keys.collapses, key)
  if value and value:sub(1, 1) == '\t' then return nil, tonumber(value:sub(2)) end
  return value or nil
end

function M.set(key, id)
  call('HSET', keys.collapses, key, id)
end

-- For a request that ends. Gives false if it was not the latest.
function M.release(key, id, letterSerial)
  if M.latest(key) ~= id then return false end
  if letterSerial then
    M.set(key, string.format('\t%d', letterSerial))
  else
    call('HDEL', keys.collapses, key)
  end
  return true
end

-- For a dead letter that goes.
function M.releaseLetter(key, serial)
  local _, latestSerial = M.latest(key)
  if latestSerial == serial then call('HDEL', keys.collapses, key) end
end

return M
