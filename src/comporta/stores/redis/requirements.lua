#!lua flags=no-writes
-- Lists what the other scripts need and this server, or this user, lacks. It is given one of our names.
local name, lacking = KEYS[1] or ARGV[1], {}
if not pcall(function() return cmsgpack.pack end) then lacking[1] = 'cmsgpack' end
-- Redis checks the rights to a command only together with the right number of arguments.
for _, command in ipairs({
  {'EVALSHA', '', '0'}, {'MGET', name}, {'SET', name, '0'}, {'UNLINK', name},
  {'EXPIRE', name, '0'}, {'PERSIST', name}, {'TTL', name}, {'TYPE', name},
  {'HGET', name, ''}, {'HMGET', name, ''}, {'HGETALL', name}, {'HLEN', name},
  {'HSET', name, '', ''}, {'HSETNX', name, '', ''}, {'HDEL', name, ''},
  {'ZADD', name, '0', ''}, {'ZREM', name, ''}, {'ZRANGE', name, '0', '0'}, {'ZCOUNT', name, '0', '0'},
  {'SCAN', '0'},
}) do
  local known, allowed = pcall(redis.acl_check_cmd, unpack(command))
  if not (known and allowed) then lacking[#lacking + 1] = command[1] end
end
return lacking
