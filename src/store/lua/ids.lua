-- Which ids Sheaf holds, and where each request is. An id is here from `admit` until `finish`, and at no other time.
--
-- A field of `places` is an id. Its value is the position of a parked request; or for one in a stream, the tag of its
-- lane, unless that is plain, and its serial. Taking a request changes nothing here: one that has left its place is in
-- a take.
--
-- That would cost the common request too much, so the ids that Sheaf makes come in blocks of 100, and `blocks` has one
-- field for all of a block's requests that are in a stream or a pack, or were taken from one:
--
--     <how many> <a serial> then any number of  +<slot><count><serial, less that one>  and  -<slot><count>, in hex
--
-- A run that is not in the main stream ends in a colon, the tag of its lane and, if it is packed, its time. The newest
-- run stays in `meta` for as long as it grows, so a caller that sends one request at a time pays only for a count.
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

local DOT, SLASH, ZERO = 46, 47, 48

local blocks = {}

-- Gives the block and the slot of an id that has the form of Sheaf's own, which may follow the name of a campaign.
function M.slotOf(id)
  if #id ~= format.ID_LENGTH and id:byte(-format.ID_LENGTH - 1) ~= SLASH then return nil end
  local slot = id:match('^[0-9a-f]+%.([0-9a-f][0-9a-f])$', -format.ID_LENGTH)
  return slot and id:sub(1, -4), slot and tonumber(slot, 16)
end

-- Gives how many ids a block holds, the serial that its log counts from, and the log.
local function readBlock(name)
  local count, base, log = (call('HGET', keys.blocks, name) or '0 0 '):match('^(%d+) (%d+) (.*)')
  count, base = tonumber(count), tonumber(base)
  if name ~= meta.runBlock then return count, base, log end
  if count == 0 then base = meta.runSerial end
  local run = string.format('+%02x%02x%x', meta.runSlot, meta.runCount, meta.runSerial - base)
  return count + meta.runCount, base, log .. run .. (meta.runTag == '' and '' or ':' .. meta.runTag)
end

local function writeBlock(name, count, base, log)
  if name == meta.runBlock then
    meta.runBlock, meta.runSlot, meta.runCount, meta.runSerial, meta.runTag = nil, nil, nil, nil, nil
  end
  if count > 0 then
    call('HSET', keys.blocks, name, string.format('%d %d ', count, base) .. log)
  else
    call('HDEL', keys.blocks, name)
  end
end

local function saveBlock(name)
  local block = blocks[name]
  if #block.left > 0 then
    writeBlock(
      name,
      next(block.serials) and block.count - #block.left or 0,
      block.base,
      block.log .. table.concat(block.left)
    )
  end
  blocks[name] = nil
end

local function saveBlocks()
  for name in pairs(blocks) do
    saveBlock(name)
  end
end

-- Reads a block for a script that looks up single ids. `serials` and `tags` have each slot that is held.
local function blockNamed(name)
  if blocks[name] then return blocks[name] end
  local count, base, log = readBlock(name)
  local serials, tags = {}, {}
  for sign, slot, length, distance, tag in log:gmatch('([+-])(%x%x)(%x%x)(%x*):?([%d/]*)') do
    slot, distance = tonumber(slot, 16), sign == '+' and tonumber(distance, 16)
    for i = 0, tonumber(length, 16) - 1 do
      serials[slot + i], tags[slot + i] = distance and base + distance + i or nil, tag
    end
  end
  blocks[name] = { count = count, base = base, log = log, serials = serials, tags = tags, left = {} }
  return blocks[name]
end

-- The serial of an id that is held in its block.
local function serialInBlock(id)
  local name, slot = M.slotOf(id)
  if not name then return nil end
  local block = blockNamed(name)
  return block.serials[slot], block, slot
end

-- Notes a run of consecutive ids that Sheaf made, by its first id and serial. `tag` is what follows the colon.
function M.addRun(id, count, serial, tag)
  local name, slot, grown = id:sub(1, -4), tonumber(id:sub(-2), 16), meta.runCount
  -- What this script has read of the block is about to be out of date.
  if blocks[name] then saveBlock(name) end
  if
    name == meta.runBlock
    and slot == meta.runSlot + grown
    and serial == meta.runSerial + grown
    and tag == meta.runTag
  then
    meta.runCount = grown + count
    return
  end
  if meta.runBlock ~= 0 then writeBlock(meta.runBlock, readBlock(meta.runBlock)) end
  meta.runBlock, meta.runSlot, meta.runCount, meta.runSerial, meta.runTag = name, slot, count, serial, tag
end

-- Takes an id and then its place, for each of some requests.
function M.place(values)
  bulk.write('HSET', keys.places, values)
end

-- Places ids whose serials are consecutive, each after the same text. Ten share the slow work of spelling a number.
function M.placeRun(list, start, serial)
  local values, char, tens = {}, string.char, nil
  for i = 1, #list do
    local ones = serial % 10
    if ones == 0 or not tens then tens = start .. string.format('%015d', (serial - ones) / 10) end
    values[2 * i - 1], values[2 * i], serial = list[i], tens .. char(ZERO + ones), serial + 1
  end
  M.place(values)
end

local function inStream(serial, tag)
  return { serial = serial, tag = tag ~= '' and tag or format.PLAIN_TAG }
end

local function toPlace(id, text)
  if not text then
    local serial, block, slot = serialInBlock(id)
    if not serial then return false end
    local tag = block.tags[slot]
    if not tag:find('%d$') then return inStream(serial, tag) end
    return { serial = serial, position = format.MAIN_BUFFER .. tag .. string.format('%016d', serial) }
  end
  local serial = tonumber(text:sub(-format.SERIAL_DIGITS))
  if text:find('^%d') then return inStream(serial, text:sub(1, -format.SERIAL_DIGITS - 1)) end
  return { serial = serial, position = text }
end

-- Gives the `serial` of an id's request, and its `position` if it was parked or else the `tag` of its lane; or false,
-- if Sheaf does not hold it.
function M.find(id)
  return toPlace(id, call('HGET', keys.places, id))
end

function M.findAll(list)
  local places, byte = bulk.read('HMGET', keys.places, list), string.byte
  for i = 1, #list do
    -- Most ids that are looked up in bulk are new, and lack the dot of one that is in a block.
    if places[i] or byte(list[i], -3) == DOT then places[i] = toPlace(list[i], places[i]) end
  end
  return places
end

-- It does nothing for an id that is not held.
function M.drop(id)
  if call('HDEL', keys.places, id) == 1 then return end
  local serial, block, slot = serialInBlock(id)
  if not serial then return end
  block.serials[slot], block.left[#block.left + 1] = nil, string.format('-%02x01', slot)
  task.onExit(saveBlocks)
end

-- Drops ids that are known to be in `places`.
function M.dropPlaced(list)
  bulk.write('HDEL', keys.places, list)
end

-- Takes, for each of some blocks, its name, how many ids leave it, and the log of their slots.
function M.dropFromBlocks(inBlocks)
  for _, dropped in ipairs(inBlocks) do
    local name = dropped[1]
    if blocks[name] then saveBlock(name) end
    local held, base, log = readBlock(name)
    writeBlock(name, held - dropped[2], base, log .. dropped[3])
  end
end

return M
