-- One look-up or one store. Only keys under the cache's own prefix are ever deleted.
-- KEYS: the entry; entries by their last use; the size of each, with their sum as "total".
-- ARGV: nothing to look up; or the value, its lifetime in seconds, and the most bytes that the cache may hold.
local entry, uses, sizes = KEYS[1], KEYS[2], KEYS[3]
-- What Redis spends on an entry besides its value: its key three times, and their bookkeeping.
local OVERHEAD = 512
local time = redis.call('TIME')
local now = time[1] .. string.format('%06d', tonumber(time[2]))

local function forget(key)
  local size = redis.call('HGET', sizes, key)
  redis.call('UNLINK', key)
  redis.call('ZREM', uses, key)
  if size then
    redis.call('HDEL', sizes, key)
    redis.call('HINCRBY', sizes, 'total', -size)
  end
end

if #ARGV == 0 then
  local value = redis.call('GET', entry)
  if value then redis.call('ZADD', uses, 'XX', now, entry) end
  return value
end

local size, limit = #ARGV[1] + OVERHEAD, tonumber(ARGV[3])
if size > limit then return end
-- First, because a full Redis refuses only a script's first write.
redis.call('HINCRBY', sizes, 'total', 0)
forget(entry)
-- An entry that has expired is counted until it is evicted here.
while tonumber(redis.call('HGET', sizes, 'total') or 0) + size > limit do
  local oldest = redis.call('ZRANGE', uses, 0, 0)[1]
  if oldest then forget(oldest) else redis.call('DEL', sizes) end
end
redis.call('SET', entry, ARGV[1], 'EX', ARGV[2])
redis.call('ZADD', uses, now, entry)
redis.call('HSET', sizes, entry, size)
redis.call('HINCRBY', sizes, 'total', size)
redis.call('EXPIRE', uses, ARGV[2])
redis.call('EXPIRE', sizes, ARGV[2])
