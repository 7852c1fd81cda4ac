-- Read a learned concurrency and how it is used, and take the calls that have ended since the last
-- time. Follows provider.lua.
--
-- KEYS[4]  the ended calls
-- KEYS[5]  exists while the limit holds jobs back

local ended = redis.call('LRANGE', KEYS[4], 0, -1)
redis.call('DEL', KEYS[4])
return { max_concurrency, learned_from, in_flight(), redis.call('EXISTS', KEYS[5]), unpack(ended) }
