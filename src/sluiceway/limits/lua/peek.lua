-- Read the provider's state without changing it. Follows provider.lua.

local buckets = {}
for name, rate in pairs(rates) do
  buckets[name] = {
    rate = rate,
    level = state[name],
    capacity = rate * given.burst,
    floor = needed(name, name == 'rpm' and 1 or 0),
  }
end

return cjson.encode({
  buckets = buckets,
  typical_output = state.typical_output,
  chosen_cap = state.chosen_cap,
  open_cause = open_cause(),
  probe_in = breaker.open_until and math.max(0, breaker.open_until - now),
  pause = pause,
  overrun = now < (state.overrun_until or 0) and state.overrun or {},
  has_answered = state.has_answered,
  in_flight = given.max_concurrency and in_flight(),
})
