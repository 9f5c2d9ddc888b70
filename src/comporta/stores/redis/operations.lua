#!lua
-- Carries out a group of changes (see comporta/operations.py), each decided on its own.
-- The first line makes Redis refuse the whole script when it is full or read-only.
local prefix, now, late_at, changes = unpack(cmsgpack.unpack(ARGV[1]))
local call, format, sub, tonumber = redis.call, string.format, string.sub, tonumber
local ADVANCE = 1

local time = call('TIME')
time = time[1] + time[2] / 1e6
-- The sender has given up and answered 503, so a Redis that thaws must not count these.
if time > late_at then return cmsgpack.pack({time, false}) end

local counters, expiries = {}, {}

local function seconds_to(expires_at)
  return math.max(1, math.ceil(expires_at - now))
end

-- Every name is among the KEYS. Those that are no counters read as 0 and are never looked at.
for first = 1, #KEYS, 1000 do
  local values = call('MGET', unpack(KEYS, first, math.min(first + 999, #KEYS)))
  for i = 1, #values do counters[sub(KEYS[first + i - 1], #prefix + 1)] = tonumber(values[i]) or 0 end
end

-- Leases and records. Most calls move only counters, and are spared making these functions.
local look, write
local function prepare_the_rest()
  local LEASE, EXTEND, GET, PUT, NAMES = 2, 3, 4, 5, 6
  local LAPSED_LEASE_KEPT = 3600
  local held_totals = {}

  local function keep_at_least(key, expires_at)
    local seconds = seconds_to(expires_at)
    if call('TTL', key) < seconds then call('EXPIRE', key, seconds) end
  end

  local function held(name)
    if not held_totals[name] then
      local total, fields = 0, call('HGETALL', prefix .. name)
      for i = 1, #fields, 2 do
        local amount, ends_at = cmsgpack.unpack(fields[i + 1])
        if ends_at > now then
          total = total + amount
        elseif ends_at + LAPSED_LEASE_KEPT < now then
          call('HDEL', prefix .. name, fields[i])
        end
      end
      held_totals[name] = total
    end
    return held_totals[name]
  end

  local function set_lease(name, owner, amount, ends_at)
    call('HSET', prefix .. name, owner, cmsgpack.pack(amount, ends_at))
    keep_at_least(prefix .. name, ends_at + LAPSED_LEASE_KEPT)
  end

  -- Returns whether the operation's condition holds, and what it saw.
  function look(op)
    local kind, name = op[1], op[2]
    if kind == LEASE then
      return held(name) + (counters[op[7]] or 0) + op[4] <= op[5], held(name)
    elseif kind == EXTEND then
      local present = call('HEXISTS', prefix .. name, op[3]) == 1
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
      call('ZADD', members, 0, member)
      call('PERSIST', members)
      call('PERSIST', ends)
      call('ZREM', ends, member)
      return
    end
    local ended = call('ZRANGE', ends, '-inf', now, 'BYSCORE', 'LIMIT', 0, 2)
    if ended[1] then
      call('ZREM', members, unpack(ended))
      call('ZREM', ends, unpack(ended))
    end
    local life, seconds = call('TTL', members), seconds_to(expires_at)
    call('ZADD', members, 0, member)
    call('ZADD', ends, expires_at, member)
    if life ~= -1 then
      call('EXPIRE', members, math.max(life, seconds))
      call('EXPIRE', ends, math.max(life, seconds))
    end
  end

  local function put(name, tag, value, expires_at)
    local key, collection, member = prefix .. name, string.match(name, '^([^/]*)/(.*)$')
    if tag == '' then
      call('UNLINK', key)
    else
      call('HSET', key, 'tag', tag, 'value', value)
      if expires_at == 0 then call('PERSIST', key) else call('EXPIRE', key, seconds_to(expires_at)) end
    end
    if not collection then return end
    local members, ends = prefix .. collection .. '/', prefix .. collection .. ':expiries'
    if tag == '' then
      call('ZREM', members, member)
      call('ZREM', ends, member)
    else
      enlist(members, ends, member, expires_at)
    end
  end

  function write(op, saw)
    local kind, name = op[1], op[2]
    if kind == LEASE and op[4] > 0 then
      set_lease(name, op[3], op[4], op[6])
      if op[6] > now then held_totals[name] = saw + op[4] end
    elseif kind == EXTEND and saw then
      if op[4] == 0 then
        call('HDEL', prefix .. name, op[3])
      else
        set_lease(name, op[3], (cmsgpack.unpack(call('HGET', prefix .. name, op[3]))), op[4])
      end
      held_totals[name] = nil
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

-- One write for each counter, however many changes moved it.
local lives = {}
for name, expires_at in pairs(expiries) do
  local value = format('%d', counters[name])
  if expires_at == 0 then
    call('SET', prefix .. name, value)
  else
    lives[expires_at] = lives[expires_at] or format('%d', seconds_to(expires_at))
    call('SET', prefix .. name, value, 'EX', lives[expires_at])
  end
end
return cmsgpack.pack({time, replies})
