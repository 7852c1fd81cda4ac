-- What the scripts of the registry share. registry.py describes the keys.
--
-- KEYS[1]  one request's jobs
-- KEYS[2]  the job of that request that failed last
-- KEYS[3]  when each lost server was first missed
-- ARGV[1]  the time

local jobs, failed, lost_servers, now = KEYS[1], KEYS[2], KEYS[3], ARGV[1]
local DAY = 86400

local function is_listening(server)
  return redis.call('PUBSUB', 'NUMSUB', 'sluiceway:server:' .. server)[2] > 0
end

local function put(job, score)
  redis.call('ZADD', jobs, score, job)
  redis.call('EXPIRE', jobs, 7 * DAY)
end
