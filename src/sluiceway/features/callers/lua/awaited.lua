-- Say whether a job has a caller.
--
-- ARGV[2]  the job
-- ARGV[3]  the seconds for which a repeat may join a lost server's job
--
-- Returns 'unknown' or 'present'; or, if the caller has gone, until when a repeat may join the job.

local score = redis.call('ZSCORE', jobs, ARGV[2])

if not score then
  return 'unknown'
elseif tonumber(score) < 0 then
  return string.sub(score, 2)
elseif is_listening(score) then
  return 'present'
end
redis.call('HSETNX', lost_servers, score, now)
redis.call('EXPIRE', lost_servers, DAY)
return tostring(redis.call('HGET', lost_servers, score) + ARGV[3])
