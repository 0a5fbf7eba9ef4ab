-- An instance records a batch of steps before it answers them. Returns 1 for each step that counts.
-- A step counts once, and only while its generation is current: a former owner changes nothing.
local counted = {}
for index, step in ipairs(cmsgpack.unpack(ARGV[1])) do
  local id, generation, queue, number, reply, producer, token, answer, state, ending = unpack(step)
  local key = KEYS[1] .. ':id:' .. id
  local current, last_queue, applied, steps = unpack(redis.call('HMGET', key, 'generation', 'queue', 'applied', 'steps'))
  if current ~= generation then
    counted[index] = 0
  elseif last_queue == queue and number <= tonumber(applied) then
    -- The same commit again, after its reply was lost.
    counted[index] = number == tonumber(applied) and 1 or 0
  else
    local fields = { 'queue', queue, 'applied', number, 'steps', steps + 1, 'reply', reply, 'answer', answer }
    local function add(name, value)
      fields[#fields + 1] = name
      fields[#fields + 1] = value
    end
    if producer ~= '' then add('by:' .. producer, token) end
    if state ~= '' then add('state', state) end
    if ending ~= '' then add('ending', ending) end
    redis.call('HSET', key, unpack(fields))
    counted[index] = 1
  end
end
return cmsgpack.pack(counted)
