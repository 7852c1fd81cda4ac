-- Note partitions that have gained a job, and wake the dispatcher unless it has been woken already.
--
-- KEYS[1]    the partitions; also the dispatcher's channel
-- ARGV[1..]  a partition each
local is_first = redis.call('EXISTS', KEYS[1]) == 0
for i = 1, #ARGV do redis.call('SADD', KEYS[1], ARGV[i]) end
if is_first then
  redis.call('EXPIRE', KEYS[1], 60)
  redis.call('PUBLISH', KEYS[1], '')
end
return 0
