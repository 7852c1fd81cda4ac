-- Replace the dispatcher's offer, which take_slots.lua describes.
--
-- KEYS[1]    the offer
-- ARGV[1]    milliseconds for which it stands
-- ARGV[2..]  its fields and values
redis.call('DEL', KEYS[1])
for i = 2, #ARGV, 1000 do redis.call('HSET', KEYS[1], unpack(ARGV, i, math.min(i + 999, #ARGV))) end
return redis.call('PEXPIRE', KEYS[1], ARGV[1])
