-- The shared start of the scripts in each_call.lua: the provider's state, brought up to now.
--
-- given.rpm and the like  each bucket's limit a minute
-- given.burst, given.max_concurrency, given.max_outage
-- given.first_concurrency  set in place of max_concurrency if that is learned
-- given.key  the id of the worker's key
-- given.now  unset for Redis's clock

local now = given.now and math.max(given.now, state.at or 0) or clock()

-- A rate learned from 429s rises slowly, then faster, and is forgotten after two quiet minutes.
local function learned_rate()
  if not state.learned then return nil end
  local quiet = math.max(0, now - state.paused_until)
  if quiet > 120 then
    state.learned = nil
    return nil
  end
  return state.learned * (1 + 0.005 * quiet + (quiet / 30) ^ 3)
end

-- Each bucket's refill a second. A limit in the settings beats one that the provider stated.
local rates = {}
for _, name in ipairs({ 'rpm', 'tpm', 'input_tpm', 'output_tpm' }) do
  local per_minute = given[name] or state['stated_' .. name]
  rates[name] = per_minute and per_minute / 60
end
local learned = learned_rate()
if learned then rates.rpm = math.min(rates.rpm or learned, learned) end

-- Refill each bucket, whose level is state[name]. A new bucket is full.
local elapsed = math.max(0, now - (state.at or now))
state.at = now
for limit, rate in pairs(rates) do
  local capacity = rate * given.burst
  state[limit] = math.min(capacity, (state[limit] or capacity) + rate * elapsed)
end

local pause = math.max(0, (state.paused_until or 0) - now)

-- Calls take uneven times from here to the provider, and so arrive closer together than they were
-- admitted. Small ones therefore leave a little in the bucket, which costs none of the rate.
local function headroom(limit)
  return rates[limit] * math.min(given.burst, 1) / 2
end

-- The level at which a request may go. One that is larger than the bucket leaves a debt.
local function needed(limit, amount)
  return math.min(math.max(amount, headroom(limit)), rates[limit] * given.burst)
end

-- Add to `sent` or `refused` in the tallies of learn.lua, for a call that was admitted `at`.
local function count(field, amount, at)
  for _, name in ipairs({ 'latest', 'window' }) do
    local tally = state[name]
    if tally and at >= tally.since then tally[field] = tally[field] + amount end
  end
end

local max_concurrency, learned_from = given.max_concurrency, nil
if given.first_concurrency then
  max_concurrency = state.concurrency or given.first_concurrency
  learned_from = state.concurrency_source or 'start'
end

local function in_flight()
  redis.call('ZREMRANGEBYSCORE', KEYS[2], '-inf', now)
  return redis.call('ZCARD', KEYS[2])
end
