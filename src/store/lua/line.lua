-- A request is one line of text, `id <tab> flags <tab> …`. Scripts read only the id and the flags; the rest is the
-- worker's (batch/envelope.ts). A request's size is its line and a newline.
local format = require('format')

local M = {}

function M.header(line)
  return line:match('^([^\t]*)\t([^\t]*)')
end

function M.has(flags, flag)
  return flags:find(flag, 1, true) ~= nil
end

-- The name of a request's campaign, as it starts the id.
function M.campaign(line)
  local id, flags = M.header(line)
  return M.has(flags, format.IN_CAMPAIGN) and id:match('^[^/]*') or nil
end

-- Splits text of one line or more.
function M.split(text)
  local lines, from = {}, 1
  repeat
    local stop = text:find('\n', from, true)
    lines[#lines + 1] = text:sub(from, stop and stop - 1)
    from = stop and stop + 1
  until not from
  return lines
end

-- The id of each line. It copies no payload, which costs Lua a hash of every byte.
function M.ids(text)
  local list, count, from, find, sub = {}, 0, 0, string.find, string.sub
  repeat
    local idEnd = find(text, '\t', from + 1, true)
    count = count + 1
    list[count], from = sub(text, from + 1, idEnd - 1), find(text, '\n', idEnd, true)
  until not from
  return list
end

-- Finds the most lines that start after `offset` and fit both limits. Gives the offset after them, and their count.
function M.fit(text, offset, mostCount, mostBytes)
  local count, stop = 0, offset
  while count < mostCount and stop <= #text do
    local lineEnd = text:find('\n', stop + 1, true) or #text + 1
    if lineEnd - offset > mostBytes then break end
    count, stop = count + 1, lineEnd
  end
  return stop, count
end

-- The line of a request that starts afresh: it has all its retries, and no time of expiry.
function M.replayed(line)
  local id, flags, rest = line:match('^([^\t]*)\t([^\t]*)\t([^\t]*\t?[^\t]*)')
  return id .. '\t' .. (M.has(flags, format.REPLAYED) and flags or flags .. format.REPLAYED) .. '\t' .. rest
end

return M
