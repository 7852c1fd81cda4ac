-- Learn a rate from 429s that keep coming under load. Runs before admit.lua.
--
-- An episode is a 429 and the pause after it. The provider's own bucket is empty at the start of
-- each, so what it accepted between two of them, over the time between them, is its rate.
--
-- Two tallies count the calls sent since some pause ended, and those of them that got a 429:
-- state.latest since the latest pause, and state.window over several. They are read when a pause
-- has ended, by when most of that episode's 429s have come in.

local WINDOW_S, MARGIN = 3, 0.95

local function tally()
  return { since = now, episode_at = state.episode_at, episodes = 0, sent = 0, refused = 0 }
end

local function measure(window)
  local rate = MARGIN * (window.sent - window.refused) / (state.episode_at - window.episode_at)
  -- A few stray 429s say nothing about the rate, and following them would spiral down.
  if window.episodes >= 2 and window.refused / window.sent >= (state.learned and 0.03 or 0.1) then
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
  local latest, window = state.latest, state.window
  local none_served = latest and latest.sent <= latest.refused
  state.empty_episodes = none_served and (state.empty_episodes or 0) + 1 or 0
  state.in_episode, state.latest = nil, tally()

  if window then
    window.episodes = window.episodes + 1
    if state.episode_at - window.episode_at >= WINDOW_S then
      if window.sent > window.refused then measure(window) end
      window = nil
    end
  end
  state.window = window or tally()
end
