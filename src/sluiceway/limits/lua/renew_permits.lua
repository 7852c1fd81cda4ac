-- Renew the permits of calls that are still in flight, also in a Redis that has come back empty.
--
-- KEYS[1]  the calls in flight, scored by when their permit expires
-- ARGV[1]  seconds for which a permit lasts
-- ARGV[2+] job ids

local expires = tonumber(redis.call('TIME')[1]) + 1 + tonumber(ARGV[1])
for i = 2, #ARGV do redis.call('ZADD', KEYS[1], expires, ARGV[i]) end
return redis.call('EXPIRE', KEYS[1], math.ceil(2 * tonumber(ARGV[1])))
