// The Lua functions and variables that nearly every send, take or settlement uses, by module. A script makes those
// that it reaches through each other as it starts, which takes a third of the time of making them on first use.
//
// Only speed depends on this list. A name belongs here if a third of the scripts that reach it use it.
export const HOT_LUA = {
  bulk: 'M.digits M.write M.read M.load M.addPair',
  task: 'exitHooks decodedRule isRemoved M.serials M.rule M.setRule M.onExit M.open M.save',
  receipts: 'M.once',
  admit: 'M.enqueuePlain admitPlainRun',
  ids: 'blocks M.addRun readBlock writeBlock M.dropPlaced M.dropFromBlocks',
  wake: 'M.isPending wakeOne M.blockUntil M.unblock M.afterTake',
  stream: 'keyOf M.append describe M.open readGroup peek M.take M.close',
  lanes: 'M.append M.nameOf M.noteChange M.open M.read M.close M.takeAll',
  backlog: 'M.catchUp M.nextDueAt uncounted M.waiting',
  history: 'counts keyOf place raisePeak save M.add M.noteBacklog',
  results: 'groups isTouched announced keep publish M.announce M.head M.writeGroup M.writeSuccesses',
  finish: 'M.successes M.endCampaigns',
  rollback: 'keptBefore M.isLost M.progress noteHeard M.mustReport M.holdsTakes',
  takes: 'M.saveSummary parseSummary M.summary M.toReply M.open M.isLocked M.close M.standing',
  settle: 'applyWhole addCounts noteProgress apply M.apply',
  lease: 'M.renew M.useNumber',
  limit: 'M.mayHoldKeys',
  unpark: 'M.takeAll',
  turns: 'changed M.isReady M.save',
  keyed: 'loaded changed withDefaults M.ranks parse M.load M.get M.save M.roundKey touch M.change M.listFrom',
  buffers: 'M.size nextLane M.topRank M.open readyAtOf readLane M.read M.close M.onlyLane M.readKey',
  select: `rounds passedCount fullness mainBufferDue unpartitionedRank M.horizon putTurnsBack roundOf
    M.likelyCount M.nextInRound nextOfKeys M.catchUp M.next M.endTurn M.hasTurnsLeft M.mayPartition M.startsPartition`,
  take: 'estimate nextBatch goesAlone addBatch takeFromMainBuffer takeBatches M.next',
};
