-- One transaction of a model version's router: every change to who holds which slot, applied atomically.
--
-- The rules:
--   * A sequence is live exactly while it is in DUE, so every live sequence has a deadline.
--   * A live sequence is in BACKLOG or in one owner's slots. Free slots are not stored, so none can leak.
--   * Only `close` ends a sequence, and it removes all three entries. Nothing is visited twice.
--   * A sequence gets a new generation whenever it starts or changes owner. Commits must name the current one.
--
-- Two stored fields: 'turn' is the last transaction's number, and 'doom:REPLY' is why that step was aborted.
-- KEYS[1] is the table's own hash and the start of every other key. Times are milliseconds.
local FORMAT = 2
local MOST_REAPED = 500

local TABLE = KEYS[1]
local DUE, BACKLOG, OWNERS = TABLE .. ':due', TABLE .. ':backlog', TABLE .. ':owners'
-- The streams that have outlived their steps, which only the router reads.
local STREAMS = TABLE .. ':streams'
-- By tenant, the place in BACKLOG of its newest sequence.
local PLACES = TABLE .. ':places'
local args = cmsgpack.unpack(ARGV[1])
local now = args.now
if not now then
  local time = redis.call('TIME')
  now = time[1] * 1000 + math.floor(time[2] / 1000)
end
local events, generations = {}, 0

local function record_of(id) return TABLE .. ':id:' .. id end
local function slots_of(owner) return TABLE .. ':slots:' .. owner end
local function emit(...) events[#events + 1] = { ... } end

local function new_generation()
  generations = generations + 1
  return args.token .. generations
end

-- The key outlasts the deadline so that the reaper gets there first. It expires by itself only if no router runs.
local function set_due(id, when)
  redis.call('ZADD', DUE, when, id)
  redis.call('PEXPIRE', record_of(id), when - now + args.grace)
end

local function vacate(id, owner)
  if redis.call('ZREM', slots_of(owner), id) == 0 then return false end
  if redis.call('EXISTS', slots_of(owner)) == 0 then redis.call('SREM', OWNERS, owner) end
  return true
end

-- A tombstone keeps the reason, the last answer, and what has been applied.
local function bury(id, reason)
  redis.call('HDEL', record_of(id), 'generation', 'owner', 'slot', 'state', 'ending', 'opened_by')
  redis.call('HSET', record_of(id), 'format', FORMAT, 'reason', reason)
  redis.call('PEXPIRE', record_of(id), args.tombstone)
end

local function close(id, reason)
  if redis.call('ZREM', DUE, id) == 0 then return false end
  local generation, owner, ending = unpack(redis.call('HMGET', record_of(id), 'generation', 'owner', 'ending'))
  if redis.call('ZREM', BACKLOG, id) == 0 then
    -- Without its record, a sequence's owner has to be looked for.
    for _, candidate in ipairs(owner and { owner } or redis.call('SMEMBERS', OWNERS)) do
      if vacate(id, candidate) then owner = candidate end
    end
  end
  bury(id, ending or reason)
  emit('ended', id, ending or reason, owner or '', generation or '')
  return true
end

-- Slots 0, 1 and 3 have ranks 0, 1 and 2: the first rank that differs from its slot is free.
local function lowest_free_slot(key, held)
  local low, high = 0, held
  local middle = held - 1
  while low < high do
    if tonumber(redis.call('ZRANGE', key, middle, middle, 'WITHSCORES')[2]) == middle then
      low = middle + 1
    else
      high = middle
    end
    middle = math.floor((low + high) / 2)
  end
  return low
end

local function least_loaded()
  local best, fewest
  for _, instance in ipairs(args.instances) do
    local held = redis.call('ZCARD', slots_of(instance[1]))
    if held < instance[2] and (not best or held < fewest) then best, fewest = instance[1], held end
  end
  return best, fewest
end

local function place(id)
  local owner, held = least_loaded()
  if not owner then return end
  local slot = lowest_free_slot(slots_of(owner), held)
  redis.call('ZADD', slots_of(owner), slot, id)
  redis.call('SADD', OWNERS, owner)
  redis.call('HSET', record_of(id), 'owner', owner, 'slot', slot)
  return owner, slot
end

local function promote()
  while true do
    local id = redis.call('ZRANGE', BACKLOG, 0, 0)[1]
    if not id then return end
    if redis.call('HEXISTS', record_of(id), 'generation') == 0 then
      close(id, 'lost')
    elseif place(id) then
      redis.call('ZREM', BACKLOG, id)
      -- Its idle time starts now.
      set_due(id, now + args.idle)
      emit('placed', id)
    else
      return
    end
  end
end

local function evict(owner)
  for _, id in ipairs(redis.call('ZRANGE', slots_of(owner), 0, -1)) do
    local generation, ending = unpack(redis.call('HMGET', record_of(id), 'generation', 'ending'))
    if args.saves_state and generation and not ending then
      vacate(id, owner)
      redis.call('HDEL', record_of(id), 'owner', 'slot')
      redis.call('HSET', record_of(id), 'generation', new_generation())
      -- It has started, so it goes before those that have not, and the backlog's bound does not apply.
      redis.call('ZADD', BACKLOG, 0, id)
      emit('ended', id, 'moved', owner, generation)
    else
      close(id, 'lost')
    end
  end
end

local function evict_the_absent()
  local present = {}
  for _, instance in ipairs(args.instances) do present[instance[1]] = true end
  for _, owner in ipairs(redis.call('SMEMBERS', OWNERS)) do
    if not present[owner] then evict(owner) end
  end
end

local function is_draining(owner)
  for _, instance in ipairs(args.instances) do
    if instance[1] == owner then return instance[2] == 0 end
  end
  return false
end

local function begin(id, number, is_unpinned)
  local generation = new_generation()
  redis.call('HDEL', record_of(id), 'state', 'reason', 'ending')
  redis.call('HSET', record_of(id), 'format', FORMAT, 'generation', generation, 'opened_by', number, 'steps', 0,
    'unpinned', is_unpinned and 1 or 0)
  return generation
end

-- Returns whether there was room for it, and its owner and slot if it got them.
local function admit(id)
  promote()
  local owner, slot = place(id)
  if owner then return true, owner, slot end
  -- Tenants take turns: each waiting sequence stands one step behind its tenant's last, or behind the backlog's first.
  local count, tenant = redis.call('ZCARD', BACKLOG), string.match(id, '^t([^:]*):') or ''
  local first = tonumber(redis.call('ZRANGE', BACKLOG, 0, 0, 'WITHSCORES')[2]) or 0
  local last = tonumber(redis.call('ZRANGE', BACKLOG, -1, -1, 'WITHSCORES')[2]) or 0
  local own = redis.call('EXISTS', PLACES) == 0 and last or tonumber(redis.call('HGET', PLACES, tenant)) or 0
  local turn = math.max(first, own) + 1 / (args.weights[tenant] or 1)
  -- A backlog that others have filled does not keep a tenant out.
  if count >= args.backlog_size * (turn < last and 2 or 1) then return false end
  redis.call('HSET', PLACES, tenant, turn)
  redis.call('ZADD', BACKLOG, turn, id)
  return true
end

-- Says what becomes of the first step in a sequence's queue. Returns whether that step has left the queue.
local function decide(id, has_next, number, is_start, left, abort_reason, was_tried, reply, is_disowned, wants_answer,
                      producer, token, is_unpinned)
  local key = record_of(id)
  local generation, owner, slot, queue, applied, ending, last_reply, steps, opened_by, reason, noted_abort = unpack(
    redis.call('HMGET', key, 'generation', 'owner', 'slot', 'queue', 'applied', 'ending', 'reply', 'steps', 'opened_by',
      'reason', 'doom:' .. reply))

  if (queue == args.queue and number <= tonumber(applied))
      or (producer ~= '' and token <= tonumber(redis.call('HGET', key, 'by:' .. producer) or -1)) then
    local is_last = reply == last_reply
    local answer = wants_answer and is_last and redis.call('HGET', key, 'answer')
    if generation and (ending or (is_disowned and is_last and steps ~= '0')) then
      close(id, abort_reason)
    elseif generation and not has_next then
      set_due(id, now + args.idle)
    end
    emit('applied', id, answer or '')
    return true
  end

  -- A pack stays queued until all its steps are done, so one that has failed can come again after a later START.
  local opened_in, opened_at = string.match(opened_by or '', '^(.*)/(%d+)$')
  if opened_in == args.queue and number < tonumber(opened_at) then
    emit('unknown', id, '')
    return true
  end

  abort_reason = noted_abort or abort_reason
  if abort_reason ~= '' then
    redis.call('HDEL', key, 'doom:' .. reply)
    if not close(id, abort_reason) and is_start then bury(id, abort_reason) end
    emit('dropped', id, abort_reason)
    return true
  end

  local opener = args.queue .. '/' .. string.format('%d', number)
  if is_start and generation and opened_by ~= opener and is_draining(owner) then
    -- It is a new sequence, so it does not stay with an instance that is leaving.
    close(id, 'restarted')
    generation = false
  end
  if is_start and not generation then
    close(id, 'lost')
    local has_room
    has_room, owner, slot = admit(id)
    if not has_room then
      bury(id, 'refused')
      emit('full', id)
      return true
    end
    generation = begin(id, opener, is_unpinned)
  elseif is_start and (opened_by ~= opener or was_tried) then
    emit('ended', id, 'restarted', owner or '', generation)
    generation = begin(id, opener, is_unpinned)
  elseif not generation or (was_tried and not args.saves_state) then
    -- In the second case the model may have applied the step, and nobody knows.
    emit('unknown', id, close(id, 'lost') and 'lost' or reason or '')
    return true
  elseif was_tried then
    -- Its owner must forget the state that it could not save.
    generation = new_generation()
    redis.call('HSET', key, 'generation', generation)
  end

  -- With a step under way it is not idle. This deadline counts only if the step itself goes missing.
  set_due(id, now + left + args.idle)
  if owner then emit('run', id, owner, tonumber(slot), generation) else emit('wait', id) end
  return false
end

-- Catches up with steps that ran without a transaction: up to `number` they were reported as applied, and one that is
-- under way has `left` to run.
local function note_progress(id, number, left)
  local generation, queue, applied = unpack(redis.call('HMGET', record_of(id), 'generation', 'queue', 'applied'))
  if not generation then return end
  if number > 0 and (queue ~= args.queue or tonumber(applied) < number) then
    close(id, 'lost')
  else
    set_due(id, now + left + args.idle)
  end
end

-- With a `reply`, only a sequence whose last applied step had that reply is ended: never a newer one with its id.
-- Likewise with a `generation`.
local function finish(id, reason, reply, generation)
  if generation and generation ~= '' and redis.call('HGET', record_of(id), 'generation') ~= generation then return end
  if reply ~= '' then
    local last_reply, steps = unpack(redis.call('HMGET', record_of(id), 'reply', 'steps'))
    if last_reply ~= reply or steps == '0' then return end
  end
  if not close(id, reason) and reason == 'lost' then bury(id, reason) end
end

-- A step that was answered as cancelled while it was queued must not run, whichever router gets to it.
local function note_abort(id, reply, reason)
  if redis.call('EXISTS', record_of(id)) == 1 then redis.call('HSET', record_of(id), 'doom:' .. reply, reason) end
end

-- Nothing stays in Redis for ever, even if the model is never served again.
local function expire_the_table()
  if redis.call('EXISTS', BACKLOG) == 0 then redis.call('DEL', PLACES) end
  local last = redis.call('ZRANGE', DUE, -1, -1, 'WITHSCORES')[2]
  local lifetime = last and math.max(last - now, 0) + args.grace or args.tombstone
  for _, key in ipairs({ TABLE, DUE, BACKLOG, PLACES, OWNERS }) do redis.call('PEXPIRE', key, lifetime) end
  for _, owner in ipairs(redis.call('SMEMBERS', OWNERS)) do redis.call('PEXPIRE', slots_of(owner), lifetime) end
  redis.call('PEXPIRE', STREAMS, math.max(lifetime, args.grace))
end

local format, leader, last_number, last_queue = unpack(redis.call('HMGET', TABLE, 'format', 'leader', 'turn', 'queue'))
if format and tonumber(format) > FORMAT then
  return redis.error_reply('a later release wrote these sequences, in format ' .. format)
end
if leader and leader ~= args.leader and not args.takes_over then return false end

-- Format 1 had no tenants. Each sequence that it leaves belongs to the tenant that names its id first.
if format == '1' then
  for _, id in ipairs(redis.call('ZRANGE', DUE, 0, -1)) do redis.call('HSET', TABLE, 'inherited:' .. id, '') end
end
for _, claim in ipairs(args.claims or {}) do
  local field, tenant = 'inherited:' .. claim[1], claim[2]
  if tenant == '' then redis.call('HDEL', TABLE, field) else redis.call('HSET', TABLE, field, tenant) end
end

-- A Redis that lacks a transaction which the router saw has lost writes, and any record may be stale.
last_number = tonumber(last_number or 0)
local has_lost_data = last_number < args.confirmed
local this_number = math.max(last_number + 1, args.confirmed + 1, now * 1000)
redis.call('HSET', TABLE, 'format', FORMAT, 'leader', args.leader, 'turn', this_number, 'queue', args.queue)
-- A queue that the broker forgot may have held a step of any sequence.
if has_lost_data or args.loses_all or last_queue ~= args.queue then
  for _, id in ipairs(redis.call('ZRANGE', DUE, 0, -1)) do close(id, 'lost') end
end

for _, change in ipairs(args.streams or {}) do
  if change[2] == '' then redis.call('HDEL', STREAMS, change[1]) else redis.call('HSET', STREAMS, unpack(change)) end
end
for _, progress in ipairs(args.progress) do note_progress(unpack(progress)) end
for _, ending in ipairs(args.endings) do finish(unpack(ending)) end
if args.evicts then evict_the_absent() end
promote()
for _, steps in ipairs(args.queues) do
  for index = 2, #steps do
    if not decide(steps[1], index < #steps, unpack(steps[index])) then break end
  end
end
for _, abort in ipairs(args.aborts) do note_abort(unpack(abort)) end
if args.reaps_behind then
  local limit = string.format('(%.0f', now - args.reaps_behind)
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', DUE, '-inf', limit, 'LIMIT', 0, MOST_REAPED)) do
    close(id, 'expired')
  end
end
promote()
expire_the_table()

local next_due = redis.call('ZRANGE', DUE, 0, 0, 'WITHSCORES')[2]
local live, waiting = redis.call('ZCARD', DUE), redis.call('ZCARD', BACKLOG)
local streams = args.takes_over and redis.call('HGETALL', STREAMS) or {}
local time_left = next_due and next_due - now or false
return cmsgpack.pack({ this_number, has_lost_data, live, waiting, time_left, events, streams })
