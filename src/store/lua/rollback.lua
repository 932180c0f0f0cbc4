-- At most once on a Redis that has gone back in time, as after a restart from a snapshot or a failover.
--
-- Such a Redis has requests waiting that have already run. `task.startEra` notices that this may have happened, and
-- takes are then held until every worker has been heard. A worker that has seen a write which is now lost first
-- stores a report of what it ran. Workers check each take against the reports (store/rollback.ts), and so does each
-- script that revokes a request.
local backlog = require('backlog')
local bulk = require('bulk')
local format = require('format')
local keys = require('keys')
local takes = require('takes')
local task = require('task')

local M = {}
local call, meta = redis.call, task.meta

-- Workers that started after the snapshot are not known to Redis, so the hold lasts long enough for them to reconnect.
local LEAST_HOLD_MS, MOST_HOLD_MS = 1000, 3000
-- For this long after a loss, the outcome of an unknown id is still waited for.
local DOUBT_MS = 600000

local decoded = nil

-- Whether workers may still be on their way to say what Redis has forgotten.
function M.isRecent()
  return meta.isHeld == 1 and task.now < meta.eraAt + MOST_HOLD_MS
end

local function areAllHeard()
  for _, worker in ipairs(call('ZRANGE', keys.leases, '0', '-1')) do
    if tonumber(call('HGET', keys.worker .. worker, 'era')) ~= meta.era then return false end
  end
  return true
end

-- Whether more reports may come soon. The hold may last longer, since only a worker with a free slot ends it. Only a
-- live worker can remove one that is dead, and it is given a minute for that.
function M.awaitsReports()
  if meta.isHeld == 0 or task.now > meta.eraAt + 60000 then return false end
  return M.isRecent() or (call('ZCOUNT', keys.leases, task.now, '+inf') > 0 and not areAllHeard())
end

-- If the write that drew a serial was lost, gives the last serial that was kept before it, and the first after the gap.
local function keptBefore(serial)
  if serial > meta.lastSerial then task.startEra(serial) end
  if serial == 0 or (serial >= meta.era and meta.era > 0) then return nil end
  for kept, resumed in task.gaps():gmatch('(%d+)-(%d+)') do
    if serial > tonumber(kept) and serial < tonumber(resumed) then return tonumber(kept), tonumber(resumed) end
  end
  -- A task with no era has no keys.
  if meta.era == 0 then return 0, task.micros end
end

function M.isLost(serial)
  local kept = keptBefore(serial)
  if not kept then return false end
  -- A task that has lost all its keys looks like a new one until now, so nothing has started the hold.
  if kept == 0 and (meta.era == 0 or task.now < meta.eraAt + MOST_HOLD_MS) then meta.isHeld = 1 end
  meta.lossAt = task.now
  return true
end

-- Whether a worker may be running a request that Redis knows nothing of.
function M.mayHaveForgotten()
  return meta.era == 0 or M.isRecent() or task.now < meta.lossAt + DOUBT_MS
end

function M.progress()
  return { era = meta.era, serial = meta.lastSerial }
end

local function noteHeard(worker)
  if meta.isHeld == 1 and call('EXISTS', keys.worker .. worker) == 1 then
    call('HSET', keys.worker .. worker, 'era', bulk.digits(meta.era))
  end
end

-- Hears the last serial that a worker has seen. Gives true if the worker must report before it counts as heard.
function M.mustReport(worker, seenSerial)
  local isLost = M.isLost(seenSerial)
  -- It may have been heard before it read the reply whose write is lost.
  if isLost then
    call('HDEL', keys.worker .. worker, 'era')
  else
    noteHeard(worker)
  end
  return isLost
end

-- Gives true while takes must wait. A worker that is dead or frozen holds them until its lease has run out.
function M.holdsTakes(leaseMs)
  if meta.isHeld == 0 then return false end
  if task.now < meta.eraAt + math.min(math.max(leaseMs / 4, LEAST_HOLD_MS), MOST_HOLD_MS) then return true end
  if not areAllHeard() then return true end
  meta.isHeld = 0
  backlog.recount()
  return false
end

local function addReport(json, upTo)
  call('RPUSH', keys.reports, json)
  meta.reportsVersion, meta.reportsUpTo = task.serials(1), math.max(meta.reportsUpTo, upTo)
end

-- Stores what a worker has run, if its task is at most once, and restores the locks of its running batches.
function M.report(args)
  local kept, resumed = keptBefore(args.seenSerial)
  if args.ran and kept then
    local json = '{"worker":%s,"era":%d,"beforeSerial":%d,"ran":%s}'
    addReport(json:format(cjson.encode(args.worker), meta.era, resumed, args.ran), args.ranUpToMs)
  end
  for _, lock in ipairs(call('EXISTS', keys.worker .. args.worker) == 1 and args.locks or {}) do
    if not (takes.summary(lock.take) or takes.summary(lock.holder)) then
      takes.open({ id = lock.holder, out = { format.BATCH_MARK .. 'manual' }, count = 0, oldest = task.now }, {})
      takes.lock(lock.holder, lock.name)
    end
  end
  task.serials(1)
  noteHeard(args.worker)
  return { keptUpToMs = kept and kept > 0 and meta.keptUpTo or 0, progress = M.progress() }
end

-- Notes that the requests just admitted were sent before, at `sentAt`. Redis may have stored that copy and lost it, and
-- then a worker may have run it. Each request of that copy was ready `lagMs` earlier at most, so the report matters to
-- those that are delayed by up to that much too.
--
-- With `takenAt`, it is about the retries of a take that was made then. A request which that take handed back may have
-- a new serial too, but was ready before now, and is left out.
function M.noteResend(firstSerial, sentAt, takenAt)
  if (meta.era > 0 and meta.eraAt < sentAt) or firstSerial > meta.lastSerial then return end
  local json = '{"resent":{"firstSerial":%d,"lastSerial":%d,"readyFromMs":%d,"lagMs":%d,"ranUpToMs":%d}}'
  local readyFrom, lagMs = takenAt and task.now or 0, math.max(task.now - math.max(sentAt, takenAt or 0), 0)
  addReport(json:format(firstSerial, meta.lastSerial, readyFrom, lagMs, meta.ranUpTo), task.now + lagMs)
end

function M.reports()
  return { reports = call('LRANGE', keys.reports, '0', '-1') }
end

local function readReports()
  local reports = { ran = {}, resent = {}, ranUpTo = 0 }
  for _, text in ipairs(M.reports().reports) do
    local report = cjson.decode(text)
    table.insert(report.ran and reports.ran or reports.resent, report.resent or report)
    reports.ranUpTo = math.max(reports.ranUpTo, report.ran and report.ran.upToMs or report.resent.ranUpToMs)
  end
  return reports
end

local function hasBit(pages, serial)
  local place = serial % format.REPORT_PAGE_BITS
  local page, byteAt = pages[bulk.digits((serial - place) / format.REPORT_PAGE_BITS)], math.floor(place / 8) * 2
  return page and math.floor(tonumber(page:sub(byteAt + 1, byteAt + 2), 16) / 2 ^ (place % 8)) % 2 == 1
end

-- Whether a request that looks as if it were waiting may have run. `readReports` in store/rollback.ts must agree.
-- With a `settlement`, it leaves out what that take's owner has reported since it took it.
function M.mayHaveRun(serial, readyAt, settlement)
  if meta.reportsVersion == 0 then return false end
  decoded = decoded or readReports()
  for _, report in ipairs(decoded.ran) do
    local isLeftOut = settlement and settlement.serial < report.era and takes.ownerOf(settlement.take) == report.worker
    local isNamed = readyAt < report.ran.endedBeforeMs or hasBit(report.ran.pages, serial)
    if serial < report.beforeSerial and isNamed and not isLeftOut then return true end
  end
  for _, resent in ipairs(decoded.resent) do
    local isNamed = serial >= resent.firstSerial and serial <= resent.lastSerial and readyAt >= resent.readyFromMs
    if isNamed and decoded.ranUpTo >= readyAt - resent.lagMs then return true end
  end
  return false
end

-- Whether a take's owner may have reported its requests, because it was running them when Redis went back.
function M.mayBeReported(settlement)
  return meta.reportsVersion > 0
    and settlement.serial < meta.era
    and not (settlement.isRecovery or settlement.isPartition)
end

-- Whether a request that its owner hands back is named only because that worker reported while it held the request.
function M.isReportedInVain(request, settlement)
  return M.mayBeReported(settlement)
    and M.mayHaveRun(request.serial, request.readyAt)
    and not M.mayHaveRun(request.serial, request.readyAt, settlement)
end

-- Whether a request that is handed back again may have run after an earlier copy, which Redis stored and lost. The
-- reports that would say so have been swept.
function M.mayHaveRunUnreported(request, settlement, resent)
  if not resent or settlement.isRecovery or settlement.serial >= meta.era then return false end
  return task.now - resent.agoMs <= meta.eraAt and meta.ranUpTo >= request.readyAt
end

-- Drops the reports once every request that they could be about has ended. A resend may still come, and needs to know
-- how far the workers had got.
function M.sweepReports(endedBefore)
  if meta.reportsVersion == 0 or meta.isHeld == 1 or endedBefore <= meta.reportsUpTo then return end
  meta.ranUpTo = math.max(meta.ranUpTo, readReports().ranUpTo)
  call('UNLINK', keys.reports)
  meta.reportsVersion, meta.reportsUpTo = 0, 0
end

return M
