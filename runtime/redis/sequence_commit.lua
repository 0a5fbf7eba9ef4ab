-- An instance records a batch of steps before it answers them. Returns 1 for each step that counts.
-- A step counts once, and only while its generation is current: a former owner changes nothing.
-- Nor does any count in a Redis that lacks ARGV[2], a transaction that the router has seen.
local call, records = redis.call, KEYS[1] .. ':id:'
local has_lost_data = tonumber(call('HGET', KEYS[1], 'turn') or 0) < tonumber(ARGV[2])
local counted = {}
for index, step in ipairs(cmsgpack.unpack(ARGV[1])) do
  -- `fields` are the names and values to store, beside those that are set here.
  local key, generation, queue, number, fields = records .. step[1], step[2], step[3], step[4], step[5]
  local stored = call('HMGET', key, 'generation', 'queue', 'applied', 'steps')
  if has_lost_data or stored[1] ~= generation then
    counted[index] = 0
  elseif stored[2] == queue and tonumber(number) <= tonumber(stored[3]) then
    -- The same commit again, after its reply was lost.
    counted[index] = number == stored[3] and 1 or 0
  else
    call('HSET', key, 'queue', queue, 'applied', number, 'steps', string.format('%d', stored[4] + 1), unpack(fields))
    counted[index] = 1
  end
end
return cmsgpack.pack(counted)
