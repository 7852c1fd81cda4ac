-- Record how an admitted call went. Follows breakers.lua, and judge.lua gives the answer.
--
-- given.job, given.account, given.amounts, given.at  as admitted
-- given.result       served, rejected (as a bad request), failed, throttled,
--                    or unused (it showed nothing about the provider)
-- given.cause        the kind of failure
-- given.used         what the call really took from each bucket
-- given.output       its output tokens, if the provider reported them
-- given.cap          the most that it could have had
-- given.overrun      how far its bill went beyond its cap and the listed rates
-- given.unsent       the request was never made
-- given.retry_after, given.stated  from the reply's headers

local result = given.result
if max_concurrency then redis.call('ZREM', KEYS[2], given.job) end
for name, limit in pairs(given.stated) do state['stated_' .. name] = limit end
for name in pairs(rates) do
  state[name] = state[name] + given.amounts[name] - (given.used[name] or 0)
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

if result == 'throttled' then
  throttle()
elseif result == 'served' or result == 'rejected' then
  state.empty_episodes, state.throttled_since = 0, nil
  if result == 'served' then state.has_answered = true end
end
