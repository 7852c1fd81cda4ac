-- Learn a rate from 429s that keep coming under load. Runs before admit.lua.
--
-- An episode is a 429 and the pause after it. The provider's own bucket is empty at the start of
-- each, so what it accepted between two of them, over the time between them, is its rate. The
-- counts are read when a pause has ended, by when the episode's other 429s have come in.

local WINDOW, MARGIN = 3, 0.95

local function measure(window, accepted)
  local span = state.episode_at - window.at
  local rate = MARGIN * math.max(accepted - window.accepted, state.served - window.served) / span
  local refused = (state.refused - window.refused) / math.max(1, state.sent - window.sent)
  -- A few stray 429s say nothing about the rate, and following them would spiral down.
  if window.episodes >= 2 and refused >= (state.learned and 0.03 or 0.1) then
    state.learned = rate
    state.rpm = math.min(state.rpm or 0, 0)
  elseif state.learned then
    state.learned = math.max(state.learned, rate)
  end
end

local idle = now - math.max(state.asked_at or now, state.paused_until or 0)
if idle > 2 / math.min(1, rates.rpm or 1) then state.window = nil end
state.asked_at = now

if state.in_episode and pause == 0 then
  state.in_episode = nil
  local accepted = state.sent - state.refused
  state.fruitless = accepted > (state.accepted or 0) and 0 or (state.fruitless or 0) + 1
  state.accepted = accepted

  local window = state.window
  if window then
    window.episodes = window.episodes + 1
    if state.episode_at - window.at >= WINDOW then
      if accepted > window.accepted then measure(window, accepted) end
      window = nil
    end
  end
  state.window = window or {
    at = state.episode_at,
    episodes = 0,
    accepted = accepted,
    sent = state.sent,
    refused = state.refused,
    served = state.served,
  }
end
