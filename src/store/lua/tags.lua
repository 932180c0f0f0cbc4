-- A buffer has a lane for each pair of priority and campaign. A lane's name is its buffer's name and then a tag:
--
--     <rank of the priority><the campaign's number, if there is one>/
--
-- So `!2/` is the task's own buffer at normal priority, and `"eu"1/` is the key "eu" at high priority.
local format = require('format')

local M = {}

local ZERO = 48

function M.of(rank, campaign)
  return string.format('%d%s/', rank, campaign and campaign.number or '')
end

-- Gives the name of a lane's buffer, and its tag.
function M.split(name)
  return name:match('^(.*[!"])(.*)')
end

function M.tagOf(name)
  return name:match('^.*[!"](.*)')
end

function M.rank(tag)
  return tag:byte() - ZERO
end

-- The number of the campaign in a tag, or at the end of a lane's name.
function M.campaign(name)
  return #name > format.SERIAL_DIGITS and name:byte(-3) >= ZERO and name:sub(-format.SERIAL_DIGITS - 1, -2) or nil
end

return M
