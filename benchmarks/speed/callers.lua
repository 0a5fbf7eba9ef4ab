-- For wrk: sends whole passes over the requests in a folder until the time is up, then waits for the last answer.
-- So no work is abandoned, and a batch that straddles the end counts in full. Every distinct answer is kept.
local ffi = require("ffi")
ffi.cdef("typedef struct { long s, ns; } moment; int clock_gettime(int, moment *);")
local moment = ffi.new("moment")

local function now()
  ffi.C.clock_gettime(1, moment)
  return tonumber(moment.s) + tonumber(moment.ns) / 1e9
end

local requests, answers, gaps = {}, {}, {}
local sent, answered = -1, 0
-- In turn, a request is sent again only once it has been answered. These are their numbers, in the order of sending.
local turns
local seconds, is_alone, started, cpu_before, sent_at

function init(args)
  for number = 1, tonumber(args[2]) do
    local file = io.open(args[1] .. "/" .. number, "rb")
    requests[number] = file:read("*a")
    file:close()
  end
  seconds, is_alone = tonumber(args[3]), args[4] == "1"
  turns = args[5] and {}
end

local function finish()
  print("finished", answered, now() - started, os.clock() - cpu_before)
  print(table.concat(gaps, " "))
  for answer in pairs(answers) do print(answer) end
  os.exit(0)
end

function request()
  -- wrk asks once only to see that the request is well formed.
  if sent < 0 then
    sent = 0
    return requests[1]
  end
  sent_at = now()
  if sent == 0 then started, cpu_before = sent_at, os.clock() end
  if sent % #requests == 0 and sent_at - started > seconds then
    -- The time may have run out since the last answer.
    if answered == sent then finish() end
    return ""
  end
  sent = sent + 1
  if turns and sent > #requests then return requests[turns[sent - #requests]] end
  return requests[(sent - 1) % #requests + 1]
end

function response(status, _, body)
  if status ~= 200 then
    print(status, body)
    os.exit(1)
  end
  answered, answers[body] = answered + 1, true
  if turns then turns[answered] = body:match('"id":"(%d+)"') + 1 end
  if is_alone then gaps[answered] = now() - sent_at end
  if answered == sent and sent % #requests == 0 and now() - started > seconds then finish() end
end
