-- Record that a job's caller has gone, unless a caller on another server has joined the job.
--
-- ARGV[2]  this server
-- ARGV[3]  the job
-- ARGV[4]  until when a repeat may join it

local server, job, joinable_until = ARGV[2], ARGV[3], ARGV[4]

if (redis.call('ZSCORE', jobs, job) or server) == server then
  put(job, '-' .. joinable_until)
end
