-- Record how an admitted call went. Follows provider.lua.
--
-- given.job, given.account, given.amounts, given.at, given.probe  as admitted
-- given.result       served, rejected (for the request's own fault), failed, dead_key,
--                    denied (as if by a dead key, but perhaps for what the request holds),
--                    throttled, or unused (nothing was learned)
-- given.cause        the kind of failure
-- given.used         what the call really took from each bucket
-- given.output       its output tokens, if the provider reported them
-- given.cap          the most that it could have had
-- given.overrun      how far its bill went beyond its cap and the listed rates
-- given.unsent       the request was never made
-- given.retry_after, given.stated  from the reply's headers
-- given.max_failures, given.max_denials, given.open_for  the breaker's settings

local result, opened = given.result, false
if given.max_concurrency then redis.call('ZREM', KEYS[2], given.job) end
for name, limit in pairs(given.stated) do state['stated_' .. name] = limit end
-- A request that is refused leaves no debt of tokens, or a huge one would stop every account.
local is_bad = given.cause == 'too_large' or given.cause == 'bad_request'
local is_refused = is_bad and result == 'rejected'
for name, rate in pairs(rates) do
  local used = given.used[name] or 0
  if is_refused and name ~= 'rpm' then used = math.min(used, rate * given.burst) end
  state[name] = state[name] + given.amounts[name] - used
end
if given.output then
  -- It starts from the cap, since the first answers to come are the shortest.
  state.typical_output = 0.9 * (state.typical_output or given.cap) + 0.1 * given.output
end
if given.overrun then
  -- Only an overrun near the worst renews it, so that one freak does not swell holds for ever.
  local worst, renews = state.overrun or {}, true
  for name, seen in pairs(given.overrun) do
    worst[name] = worst[name] or seen
    renews = renews and 2 * seen >= worst[name]
    if seen > worst[name] then worst[name], state.overrun_until = seen, now + 86400 end
  end
  state.overrun = worst
  if renews then state.overrun_until = now + 86400 end
end
if given.unsent then count('sent', -1, given.at) end

local function throttle()
  count('refused', 1, given.at)
  if not state.throttled_since or now - state.paused_until > 60 then state.throttled_since = now end
  local is_new_episode = given.at > (state.episode_at or 0)
  if is_new_episode then state.episode_at, state.in_episode = now, true end
  -- A pause of our own choosing starts short. In a long one the provider's bucket would overflow,
  -- and the rate that learn.lua measures would come out too low.
  local own_pause = is_new_episode and math.min(30, 0.25 * 2 ^ (state.empty_episodes or 0)) or 0
  pause = math.max(pause, given.retry_after or own_pause)
  state.paused_until = now + pause
  -- The provider's bucket is empty, whatever ours says. Leave room for one call after the pause.
  for limit, amount in pairs(given.amounts) do
    if rates[limit] then
      local level = math.max(0, math.min(amount, needed(limit, amount)) - rates[limit] * pause)
      state[limit] = math.min(state[limit] + amount, level)
    end
  end
end

local function open()
  if result ~= 'failed' and breaker == state then
    if given.probe then state.open_until = nil end -- The provider itself is back.
    for key, old in pairs(state.dead_keys) do
      if old.open_until < now - 86400 then state.dead_keys[key], state.denied_keys[key] = nil, nil end
    end
    breaker = {}
    state.dead_keys[given.key] = breaker
  end
  opened = not breaker.open_until
  if opened then breaker.down_since, breaker.probing = now, nil end
  if opened or given.probe then
    breaker.open_until, breaker.cause = now + given.open_for, given.cause
  end
end

-- One account's prompts may all be blocked by a firewall, so its denials alone are weak evidence.
local function denials_show_a_dead_key()
  local run = state.denied_keys[given.key] or { count = 0, account = given.account }
  run.count, run.mixed = run.count + 1, run.mixed or run.account ~= given.account
  state.denied_keys[given.key] = run
  local is_weak = state.has_answered and not run.mixed
  return run.count >= (is_weak and given.max_denials or given.max_failures)
end

if given.probe then breaker.probing = nil end
if result == 'throttled' then
  throttle()
elseif result == 'dead_key' then
  open()
elseif result == 'denied' then
  if denials_show_a_dead_key() or given.probe then open() end
elseif result == 'failed' then
  state.failures = (state.failures or 0) + 1
  if state.failures >= given.max_failures or given.probe then open() end
elseif result ~= 'unused' then
  state.failures, state.empty_episodes, state.throttled_since = 0, 0, nil
  state.denied_keys[given.key] = nil
  if result == 'served' then state.has_answered = true end
  -- Failures come back sooner than answers, so a late answer closes a breaker that opened too soon.
  -- It does not prove that a dead key works again.
  state.open_until = nil
  if given.probe then state.dead_keys[given.key] = nil end
end
if given.probe and (result == 'throttled' or result == 'unused') and breaker.open_until then
  breaker.open_until = now
end

return answer({
  opened = opened,
  throttled_too_long = throttled_too_long(),
  is_key_dead = breaker ~= state and now < breaker.open_until,
})
