-- Let a full hash replace the one before it. Both go after a day without a write.
--
-- KEYS[1]  the newer hash
-- KEYS[2]  the older
-- ARGV[1]  how many entries fill one

redis.call('EXPIRE', KEYS[1], 86400)
if redis.call('HLEN', KEYS[1]) >= tonumber(ARGV[1]) then
  redis.call('UNLINK', KEYS[2])
  redis.call('RENAME', KEYS[1], KEYS[2])
end
