-- Give up a role, unless another worker has it by now.
--
-- KEYS[1]  the leader's name
-- ARGV[1]  this worker's name
return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('DEL', KEYS[1])
