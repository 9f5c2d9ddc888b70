#!lua
-- Carries out a group of changes (see comporta/operations.py), each decided on its own.
-- The first line makes Redis refuse the whole script when it is full or read-only.
-- Where the server `evicts`, no name gets a time to live: an index says when it ends (see cleanup.lua).
-- Every call makes its functions anew, which costs as much as a command. So there are few, and those for
-- leases and for records are made only when needed.
local prefix, now, late_at, index, evicts, counter_count, with_leases, with_puts, changes =
  unpack(cmsgpack.unpack(ARGV[1]))
local call, format = redis.call, string.format

local time = call('TIME')
time = time[1] + time[2] / 1e6
-- The sender has given up and answered 503, so a Redis that thaws must not count these.
if time > late_at then return cmsgpack.pack({time, false}) end

-- Redis is slow to turn a number into an argument, and the names of one call share few ends.
local lives = {}
local function life_until(expires_at)
  local life = lives[expires_at]
  if not life then
    life = format('%d', expires_at > now and math.ceil(expires_at - now) or 1)
    lives[expires_at] = life
  end
  return life
end

-- The counters come first among the KEYS.
local counters, expiries = {}, {}
for first = 1, counter_count, 1000 do
  local values = call('MGET', unpack(KEYS, first, math.min(first + 999, counter_count)))
  for i = 1, #values do counters[KEYS[first + i - 1]] = values[i] and tonumber(values[i]) or 0 end
end

-- A name with many leases keeps their sum beside them, so that a decision need not read them all:
-- {the live amounts, how many leases there are, the times from which and until which that holds}.
-- It is stored as a lease that ended at 0.
local SUM, MANY_LEASES, RECOUNT_AFTER, LAPSED_LEASE_KEPT = '#sum', 16, 1, 3600
local sums, stored_sums, last_ends, sum_of, include
if with_leases then
  sums, stored_sums, last_ends = {}, {}, {}

  -- Adds a lease to a sum, or with a `sign` of -1 takes it out.
  function include(sum, sign, amount, ends_at)
    sum[2] = sum[2] + sign
    if ends_at > now then
      sum[1] = sum[1] + sign * amount
      if ends_at < sum[4] then sum[4] = ends_at end
    elseif ends_at > sum[3] then
      sum[3] = ends_at
    end
  end

  function sum_of(key, stored)
    local size = call('HLEN', key)
    stored = size > MANY_LEASES and (stored or call('HGET', key, SUM))
    local sum = stored and cmsgpack.unpack(stored)
    if sum and sum[2] == size - 1 and sum[3] <= now and now < sum[4] then
      stored_sums[key] = true
    else
      sum = {0, 0, 0, now + RECOUNT_AFTER}
      local fields = size > 0 and call('HGETALL', key)
      for i = 1, 2 * size, 2 do
        local amount, ends_at = cmsgpack.unpack(fields[i + 1])
        if ends_at + LAPSED_LEASE_KEPT < now or fields[i] == SUM then
          call('HDEL', key, fields[i])
        else
          include(sum, 1, amount, ends_at)
        end
      end
    end
    sums[key] = sum
    return sum
  end
end

local put
if with_puts then
  local enlisted_until = {}

  -- Redis expires a record but not its place in a collection. A second set says when each place ends,
  -- and every new member clears up to two, so that a collection in steady use does not grow.
  function put(key, tag, value, expires_at)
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

    local slash = string.find(key, '/', #prefix + 1, true)
    if not slash then return end
    local collection, member = string.sub(key, 1, slash - 1), string.sub(key, slash + 1)
    local members, ends = collection .. '/', collection .. ':expiries'
    if tag == '' then
      call('ZREM', members, member)
      call('ZREM', ends, member)
      enlisted_until[members] = nil
      return
    elseif expires_at == 0 then
      call('ZADD', members, '0', member)
      call('PERSIST', members)
      call('PERSIST', ends)
      call('ZREM', ends, member)
      return
    end
    -- Once this call has found none ended and has set as late an expiry, a member needs only adding.
    local needs_upkeep, life = evicts or expires_at <= now or expires_at > (enlisted_until[members] or 0), nil
    if needs_upkeep then
      local ended = call('ZRANGE', ends, '-inf', format('%d', now), 'BYSCORE', 'LIMIT', '0', '2')
      if ended[1] then
        call('ZREM', members, unpack(ended))
        call('ZREM', ends, unpack(ended))
      end
      enlisted_until[members], life = not ended[1] and expires_at, call('TTL', members)
    end
    local score = format('%d', expires_at)
    call('ZADD', members, '0', member)
    call('ZADD', ends, score, member)
    if evicts then
      if life >= 0 then
        call('PERSIST', members)
        call('PERSIST', ends)
      end
      call('ZADD', index, 'LT', score, ends)
    elseif needs_upkeep and life ~= -1 then
      local longest = life > expires_at - now and format('%d', life) or life_until(expires_at)
      call('EXPIRE', members, longest)
      call('EXPIRE', ends, longest)
    end
  end
end

local ADVANCE, LEASE, EXTEND, PUT, NAMES = 1, 2, 3, 5, 6
local replies = {}
for place = 1, #changes do
  local change = changes[place]
  local ops, peek, seen, holds = change[1], change[3], {}, true
  local first, last = 1, change[2] > 0 and change[2] or #ops  -- the lead alone, and then the rest
  while holds and first <= last do
    -- Look: does each condition hold, and what does each operation see?
    for i = first, last do
      local op = ops[i]
      local kind, key = op[1], prefix .. op[2]
      op[2] = key
      if kind == ADVANCE then
        local value = counters[key]
        if value < op[3] then value = op[3] end
        holds, seen[i] = holds and value + op[4] <= op[5], value
      elseif kind == LEASE then
        local total = (sums[key] or sum_of(key))[1]
        local beside = prefix .. op[7]
        local used = counters[beside] or 0
        for lead = 1, first - 1 do
          if ops[lead][1] == ADVANCE and ops[lead][2] == beside then used = ops[lead][3] end
        end
        holds, seen[i] = holds and total + used + op[4] <= op[5], total
      elseif kind == EXTEND then
        local found = call('HMGET', key, op[3], SUM)
        if found[2] and not sums[key] then sum_of(key, found[2]) end
        seen[i] = found[1] ~= false
        holds, op[5] = holds and (seen[i] or not op[5]), found[1]  -- `required` makes way for the lease
      elseif kind == NAMES then
        seen[i] = call('ZRANGE', key, '(' .. op[3], '+', 'BYLEX', 'LIMIT', '0', op[4])
      elseif kind == PUT and op[3] == nil then
        seen[i] = false
      else
        local record = call('HMGET', key, 'tag', 'value')
        holds, seen[i] = holds and (op[3] == nil or op[3] == (record[1] or '')), record[1] and record
      end
    end

    -- Write.
    for i = first, holds and not peek and last or 0 do
      local op = ops[i]
      local kind, key = op[1], op[2]
      if kind == ADVANCE then
        local value = seen[i] + op[4]
        if value < 0 then value = 0 end
        op[3] = counters[key]  -- `floor` makes way for the value before the change, which a lease may count
        if value ~= counters[key] then counters[key], expiries[key] = value, op[6] end
      elseif kind == PUT then
        put(key, op[4], op[5], op[6])
      elseif kind == EXTEND and seen[i] and op[4] == 0 then
        if call('HDEL', key, op[3]) == 1 and sums[key] then
          include(sums[key], -1, cmsgpack.unpack(op[5]))
        end
      elseif kind == EXTEND and seen[i] or kind == LEASE and op[4] > 0 then
        local amount, ends_at, sum = op[4], op[6], sums[key]
        if kind == EXTEND then amount, ends_at = cmsgpack.unpack(op[5]), op[4] end
        local lease = cmsgpack.pack(amount, ends_at)
        if call('HSETNX', key, op[3], lease) == 0 then
          if sum then include(sum, -1, cmsgpack.unpack(call('HGET', key, op[3]))) end
          call('HSET', key, op[3], lease)
        end
        if sum then include(sum, 1, amount, ends_at) end
        if ends_at > (last_ends[key] or 0) then last_ends[key] = ends_at end
      end
    end
    first, last = last + 1, #ops
  end
  replies[place] = {holds, seen}
end

-- One sum and one expiry for each name, however many leases changed. An expiry is never brought forward.
if with_leases then
  for key, sum in pairs(sums) do
    if sum[2] >= MANY_LEASES then
      call('HSET', key, SUM, cmsgpack.pack(sum, 0))
    elseif stored_sums[key] then
      call('HDEL', key, SUM)
    end
  end
  for key, ends_at in pairs(last_ends) do
    local expires_at = math.ceil(ends_at) + LAPSED_LEASE_KEPT
    if evicts then
      local life = call('TTL', key)
      if life >= 0 then call('PERSIST', key) end
      call('ZADD', index, 'GT', format('%d', math.max(expires_at, now + life)), key)
    elseif call('EXPIRE', key, life_until(expires_at), 'NX') == 0 then
      call('EXPIRE', key, life_until(expires_at), 'GT')
    end
  end
end

-- One write for each counter, however many changes moved it.
for key, expires_at in pairs(expiries) do
  local value = format('%d', counters[key])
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
