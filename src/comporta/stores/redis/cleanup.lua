#!lua flags=allow-oom
-- Keeps the expiry index, KEYS[1]. It runs on a full server too, which only this can relieve.
-- With more KEYS, it moves their times to live into the index and returns how many had one.
-- With none, it deletes up to `most` names that have ended and returns how many it looked at.
local call, index, now, most = redis.call, KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])

-- A collection is a sorted set of members, and beside it one of when each ends.
local function members_of(key)
  local collection = string.match(key, '^(.*):expiries$')
  return collection and call('TYPE', key).ok == 'zset' and collection .. '/'
end

local function adopt(key)
  local life = call('TTL', key)
  if life < 0 then return 0 end
  if members_of(key) then
    call('ZADD', index, now, key)
  elseif call('TYPE', key).ok ~= 'zset' then
    call('ZADD', index, math.ceil(now + life + 0.5), key)
  end
  return call('PERSIST', key)
end

local count = 0
if KEYS[2] then
  for i = 2, #KEYS do count = count + adopt(KEYS[i]) end
  return count
end

for _, key in ipairs(call('ZRANGE', index, '-inf', now, 'BYSCORE', 'LIMIT', 0, most)) do
  local members, next_end = members_of(key), nil
  if members then
    local ended = call('ZRANGE', key, '-inf', now, 'BYSCORE', 'LIMIT', 0, most - count)
    if ended[1] then
      call('ZREM', members, unpack(ended))
      call('ZREM', key, unpack(ended))
    end
    count, next_end = count + #ended, call('ZRANGE', key, 0, 0, 'WITHSCORES')[2]
  elseif call('TTL', key) == -1 then  -- with a time to live, it was written since by a worker that gives one
    call('UNLINK', key)
  end
  if next_end then call('ZADD', index, next_end, key) else call('ZREM', index, key) end
  count = count + 1
  if count >= most then break end
end
return count
