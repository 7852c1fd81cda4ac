-- Stop leading a prefix, unless another job has filled the cache or taken the lead since.
--
-- KEYS[1]  the prefix's entry
-- ARGV[1]  its value while this job leads

if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end
