-- Lists the live sequences whose callers named no version, as {id, number of their START, whether they have run}.
-- One that has not run loses its generation, so that its START can go to another version and still run only once.
local found = {}
for _, id in ipairs(redis.call('ZRANGE', KEYS[1] .. ':due', 0, -1)) do
  local key = KEYS[1] .. ':id:' .. id
  local unpinned, opened_by, steps = unpack(redis.call('HMGET', key, 'unpinned', 'opened_by', 'steps'))
  if unpinned == '1' and opened_by then
    if steps == '0' then redis.call('HDEL', key, 'generation') end
    found[#found + 1] = { id, tonumber(string.match(opened_by, '%d+$')), steps ~= '0' }
  end
end
return cmsgpack.pack(found)
