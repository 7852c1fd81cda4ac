-- The frame of the scripts about one provider. It reads the provider's state once, runs the script
-- for each call, and stores the state once. A busy worker sends many calls together.
--
-- KEYS[1]  the state, as JSON
-- KEYS[2]  the calls in flight, scored by when their permit expires
-- KEYS[3]  the highest priority in the backlog for this quota
-- ARGV     JSON for each call, which the script sees as `given`

local stored, waiting_priority = unpack(redis.call('MGET', KEYS[1], KEYS[3]))
local state, has_changed, time = cjson.decode(stored or '{}'), false, nil

-- Whole milliseconds, because cjson writes only 14 digits.
local function clock()
  time = time or redis.call('TIME')
  return tonumber(time[1]) + math.floor(tonumber(time[2]) / 1000) / 1000
end

-- A script that has changed the state returns its result through this.
local function answer(result)
  has_changed = true
  return cjson.encode(result)
end

local function script(given)
  -- THE SCRIPT
end

local answers = {}
for i, given in ipairs(ARGV) do answers[i] = script(cjson.decode(given)) end
if has_changed then redis.call('SET', KEYS[1], cjson.encode(state)) end
return answers
