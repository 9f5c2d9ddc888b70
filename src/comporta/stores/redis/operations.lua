#!lua
-- Carries out a group of changes (see comporta/operations.py), each decided on its own.
-- The first line makes Redis refuse the whole script when it is full or read-only.
-- Where the server `evicts`, no name gets a time to live: `index` says when it ends (see cleanup.lua).
local prefix, now, late_at, counter_count, index, evicts, changes = unpack(cmsgpack.unpack(ARGV[1]))
local call, format, sub, tonumber = redis.call, string.format, string.sub, tonumber
local ADVANCE = 1

local time = call('TIME')
time = time[1] + time[2] / 1e6
-- The sender has given up and answered 503, so a Redis that thaws must not count these.
if time > late_at then return cmsgpack.pack({time, false}) end

local counters, expiries = {}, {}

-- Redis is slow to turn a number into an argument, and the names of one call share few ends.
local lives = {}
local function life_until(expires_at)
  local life = lives[expires_at]
  if not life then
    life = format('%d', math.max(1, math.ceil(expires_at - now)))
    lives[expires_at] = life
  end
  return life
end

-- The counters come first among the KEYS.
for first = 1, counter_count, 1000 do
  local values = call('MGET', unpack(KEYS, first, math.min(first + 999, counter_count)))
  for i = 1, #values do counters[sub(KEYS[first + i - 1], #prefix + 1)] = tonumber(values[i]) or 0 end
end

-- Leases and records. Most calls move only counters, and are spared making these functions.
local look, write, finish
local function prepare_the_rest()
  local LEASE, EXTEND, GET, PUT, NAMES = 2, 3, 4, 5, 6
  local LAPSED_LEASE_KEPT = 3600
  local sums, last_ends, enlisted_until = {}, {}, {}

  -- A name with many leases keeps their sum beside them, so that a decision need not read them all:
  -- {the live amounts, how many leases there are, the times from which and until which that holds}.
  -- It is stored as a lease that ended at 0. An older Comporta deletes that before it adds a lease, and
  -- its releases show in the count.
  local SUM, TOTAL, COUNT, FROM, UNTIL = '#sum', 1, 2, 3, 4
  local MANY_LEASES, RECOUNT_AFTER = 16, 1

  local function include(sum, amount, ends_at)
    sum[COUNT] = sum[COUNT] + 1
    if ends_at > now then
      sum[TOTAL] = sum[TOTAL] + amount
      if ends_at < sum[UNTIL] then sum[UNTIL] = ends_at end
    elseif ends_at > sum[FROM] then
      sum[FROM] = ends_at
    end
  end

  local function exclude(sum, amount, ends_at)
    sum[COUNT] = sum[COUNT] - 1
    if ends_at > now then sum[TOTAL] = sum[TOTAL] - amount end
  end

  local function sum_of(name)
    local sum = sums[name]
    if sum then return sum end
    local key = prefix .. name
    local size = call('HLEN', key)
    local stored = size > MANY_LEASES and call('HGET', key, SUM)
    sum = stored and cmsgpack.unpack(stored)
    if not (sum and sum[COUNT] == size - 1 and sum[FROM] <= now and now < sum[UNTIL]) then
      sum = {0, 0, 0, now + RECOUNT_AFTER}
      local fields = size > 0 and call('HGETALL', key)
      for i = 1, 2 * size, 2 do
        local amount, ends_at = cmsgpack.unpack(fields[i + 1])
        if ends_at + LAPSED_LEASE_KEPT < now or fields[i] == SUM then
          call('HDEL', key, fields[i])
        else
          include(sum, amount, ends_at)
        end
      end
      stored = false
    end
    sums[name], sum.stored = sum, stored
    return sum
  end

  local function set_lease(name, owner, amount, ends_at)
    local key, lease, sum = prefix .. name, cmsgpack.pack(amount, ends_at), sums[name]
    if call('HSETNX', key, owner, lease) == 0 then
      if sum then exclude(sum, cmsgpack.unpack(call('HGET', key, owner))) end
      call('HSET', key, owner, lease)
    end
    if sum then include(sum, amount, ends_at) end
    if ends_at > (last_ends[name] or 0) then last_ends[name] = ends_at end
  end

  -- One sum and one expiry for each name, however many leases changed. An expiry is never brought forward.
  function finish()
    for name, sum in pairs(sums) do
      if sum[COUNT] >= MANY_LEASES then
        call('HSET', prefix .. name, SUM, cmsgpack.pack({unpack(sum)}, 0))
      elseif sum.stored then
        call('HDEL', prefix .. name, SUM)
      end
    end
    for name, ends_at in pairs(last_ends) do
      local key, expires_at = prefix .. name, math.ceil(ends_at) + LAPSED_LEASE_KEPT
      if evicts then
        local life = call('TTL', key)
        if life >= 0 then call('PERSIST', key) end
        call('ZADD', index, 'GT', format('%d', math.max(expires_at, now + life)), key)
      elseif call('EXPIRE', key, life_until(expires_at), 'NX') == 0 then
        call('EXPIRE', key, life_until(expires_at), 'GT')
      end
    end
  end

  -- Returns whether the operation's condition holds, and what it saw.
  function look(op)
    local kind, name = op[1], op[2]
    if kind == LEASE then
      local total = sum_of(name)[TOTAL]
      return total + (counters[op[7]] or 0) + op[4] <= op[5], total
    elseif kind == EXTEND then
      local found = call('HMGET', prefix .. name, op[3], SUM)
      if found[2] then sum_of(name) end
      op.lease = found[1]
      local present = op.lease ~= false
      return present or not op[5], present
    elseif kind == NAMES then
      return true, call('ZRANGE', prefix .. name, '(' .. op[3], '+', 'BYLEX', 'LIMIT', 0, op[4])
    end
    local record = call('HMGET', prefix .. name, 'tag', 'value')
    return op[3] == nil or op[3] == (record[1] or ''), record[1] and record
  end

  -- Redis expires a record but not its place in a collection. A second set says when each place ends,
  -- and every new member clears up to two, so that a collection in steady use does not grow.
  local function enlist(members, ends, member, expires_at)
    if expires_at == 0 then
      call('ZADD', members, '0', member)
      call('PERSIST', members)
      call('PERSIST', ends)
      call('ZREM', ends, member)
      return
    end
    -- Where this call has found none ended and has set as late an expiry, a member needs no more than adding.
    if expires_at <= (enlisted_until[members] or 0) and expires_at > now and not evicts then
      call('ZADD', members, '0', member)
      call('ZADD', ends, format('%d', expires_at), member)
      return
    end
    local ended = call('ZRANGE', ends, '-inf', format('%d', now), 'BYSCORE', 'LIMIT', '0', '2')
    if ended[1] then
      call('ZREM', members, unpack(ended))
      call('ZREM', ends, unpack(ended))
    end
    enlisted_until[members] = not ended[1] and expires_at
    local life = call('TTL', members)
    call('ZADD', members, '0', member)
    call('ZADD', ends, format('%d', expires_at), member)
    if evicts then
      if life >= 0 then
        call('PERSIST', members)
        call('PERSIST', ends)
      end
      call('ZADD', index, 'LT', format('%d', expires_at), ends)
    elseif life ~= -1 then
      local longest = life > expires_at - now and format('%d', life) or life_until(expires_at)
      call('EXPIRE', members, longest)
      call('EXPIRE', ends, longest)
    end
  end

  local function put(name, tag, value, expires_at)
    local key, collection, member = prefix .. name, string.match(name, '^([^/]*)/(.*)$')
    if tag == '' then
      call('UNLINK', key)
      if evicts then call('ZREM', index, key) end
    else
      call('HSET', key, 'tag', tag, 'value', value)
      if expires_at == 0 then
        call('PERSIST', key)
        redis.pcall('ZREM', index, key)  -- also where it was indexed under an earlier policy
      elseif evicts then
        call('PERSIST', key)
        call('ZADD', index, format('%d', expires_at), key)
      else
        call('EXPIRE', key, life_until(expires_at))
      end
    end
    if not collection then return end
    local members, ends = prefix .. collection .. '/', prefix .. collection .. ':expiries'
    if tag == '' then
      call('ZREM', members, member)
      call('ZREM', ends, member)
      enlisted_until[members] = nil
    else
      enlist(members, ends, member, expires_at)
    end
  end

  function write(op, saw)
    local kind, name = op[1], op[2]
    if kind == LEASE and op[4] > 0 then
      set_lease(name, op[3], op[4], op[6])
    elseif kind == EXTEND and saw then
      local amount, ends_at = cmsgpack.unpack(op.lease)
      if op[4] ~= 0 then
        set_lease(name, op[3], amount, op[4])
      elseif call('HDEL', prefix .. name, op[3]) == 1 and sums[name] then
        exclude(sums[name], amount, ends_at)
      end
    elseif kind == PUT then
      put(name, op[4], op[5], op[6])
    end
  end
end

local function decide(ops, first, last, peek, seen)
  local holds = true
  for i = first, last do
    local op = ops[i]
    if op[1] == ADVANCE then
      local value = counters[op[2]]
      if value < op[3] then value = op[3] end
      holds, seen[i] = holds and value + op[4] <= op[5], value
    else
      if not look then prepare_the_rest() end
      local met, saw = look(op)
      holds, seen[i] = holds and met, saw
    end
  end
  if holds and not peek then
    for i = first, last do
      local op = ops[i]
      if op[1] == ADVANCE then
        local name, value = op[2], seen[i] + op[4]
        if value < 0 then value = 0 end
        if value ~= counters[name] then counters[name], expiries[name] = value, op[6] end
      else
        write(op, seen[i])
      end
    end
  end
  return holds
end

local replies = {}
for i, change in ipairs(changes) do
  local ops, lead, peek, seen = change[1], change[2], change[3], {}
  replies[i] = {decide(ops, 1, lead, peek, seen) and decide(ops, lead + 1, #ops, peek, seen), seen}
end

if finish then finish() end

-- One write for each counter, however many changes moved it.
for name, expires_at in pairs(expiries) do
  local key, value = prefix .. name, format('%d', counters[name])
  if expires_at ~= 0 and not evicts then
    call('SET', key, value, 'EX', life_until(expires_at))
  else
    call('SET', key, value)
    if expires_at ~= 0 then
      call('ZADD', index, format('%d', expires_at), key)
    elseif evicts then
      call('ZREM', index, key)
    end
  end
end
return cmsgpack.pack({time, replies})
