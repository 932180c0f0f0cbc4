-- Checks for `admit` the ids that Sheaf did not make. If one is taken, an own id is a duplicate, and a foreign one gets
-- a new name.
local claims = require('claims')
local format = require('format')
local ids = require('ids')
local line = require('line')
local outcomes = require('outcomes')
local parked = require('parked')
local tags = require('tags')
local task = require('task')

local M = {}

-- Another system may send one id twice, and expect both to run. An id names one request here, so the second gets its
-- own.
local function rename(text, id)
  local newId = string.format('%s#%d', id, task.serials(1))
  return newId .. '\t' .. format.RENAMED .. text:sub(#id + 2), newId
end

-- Whether an id is taken by a request that waits or runs outside a campaign, though it starts with that one's name.
local function isOutsider(taken, campaign)
  if type(taken) ~= 'table' then return false end
  return tags.campaign(taken.tag or parked.parse(taken.position).lane) ~= campaign.number
end

-- For each id, whether it is taken, also by one that is earlier in the list. Then whether any is.
local function findRepeats(list, run, isOwn, campaign)
  local areTaken, isSeen, hasRepeat = {}, {}, false
  if not isOwn then
    areTaken = ids.findAll(list)
  elseif not run.isKnown then
    areTaken = outcomes.markTaken(list, campaign and ids.findAll(list) or claims.areTaken(list), campaign)
  end
  for i = 1, #list do
    local id = list[i]
    if isSeen[id] then areTaken[i] = true end
    isSeen[id], hasRepeat = true, hasRepeat or areTaken[i]
  end
  return areTaken, hasRepeat
end

-- For each request of a run that gets no room, whether it has an own id that is taken.
function M.areDuplicates(run)
  local _, flags = line.header(run.lines)
  if not line.has(flags, format.OWN_ID) then return {} end
  local list = line.ids(run.lines)
  return outcomes.markTaken(list, claims.areTaken(list))
end

-- Lets in up to `room` requests of a run, and gives their `lines` and `ids`, and how many requests it has `handled`.
-- Where there are any, it adds the positions of the `duplicates`, from 1, the new ids of those that it `renamed`, and
-- the `refusal` that stopped it.
function M.run(run, room, isOwn, campaign)
  local list = line.ids(run.lines)
  local areTaken, hasRepeat = findRepeats(list, run, isOwn, campaign)
  if #list <= room and not hasRepeat then return { lines = run.lines, ids = list, handled = #list } end

  local screened, lines = { ids = {}, handled = 0, duplicates = {}, renamed = {} }, {}
  for i, text in ipairs(line.split(run.lines)) do
    local id = list[i]
    screened.refusal = campaign and isOutsider(areTaken[i], campaign) and 'idTaken' or nil
    if areTaken[i] and isOwn and not screened.refusal then
      table.insert(screened.duplicates, i)
    elseif #lines >= room or screened.refusal then
      break
    else
      if areTaken[i] then
        text, id = rename(text, id)
        table.insert(screened.renamed, id)
      end
      lines[#lines + 1], screened.ids[#lines + 1] = text, id
    end
    screened.handled = i
  end
  screened.lines = table.concat(lines, '\n')
  return screened
end

return M
