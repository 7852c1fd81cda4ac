"""What an account's recent prompts have in common. These are pure rules over a `Seen`.

A long prompt is noted when its job is accepted. So by the time of its call, it is known what the
jobs behind it share with it, which a gateway that sees one request at a time cannot know.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from sluiceway.requests.outline import MIN_BYTES, Cut, Outline

RECENT_S = 300  # The shortest life of an entry in any vendor's cache.
MAX_JUMP_S = 30  # A job goes ahead of none that arrived longer before it than this.
MIN_GAIN_BYTES = MIN_BYTES // 2  # A longer prefix must add this much to be worth its own mark.
# A write costs a quarter more and a read saves nine tenths, so marks pay from a share of 0.28.
# The counts lag behind the sequels, so a vendor's default of marking is kept on less evidence.
USUALLY, OFTEN = 0.4, 0.15
LONG_LIFE_S = 1800  # Of an entry of OpenAI's, which has that default.
REMEMBERED_TURNS = 200
MANY_JOBS = 10  # With this many to read a prefix, it matters little if a few more write it.
TICK_S = 2e-6  # Keeps the positions of a group's jobs apart.
# The kinds of prompt: a row, which is seldom continued, and a conversation's first and later turns.
ROW, FIRST, LATER = range(3)


@dataclass
class Sighting:
    """What is known of one prefix."""

    seen_at: float
    turn_at: float  # The place in line of the latest job that joined this prefix's group.
    jobs: int = 1
    shared_at: float = 0  # When two jobs last had it within `RECENT_S` of each other.
    ends: str = ""  # The tag of the job whose whole prompt it is, if any.
    turn: int = FIRST  # The kind of that prompt.
    is_continued: bool = False

    def add_job(self, now: float) -> None:
        if now - self.seen_at < RECENT_S:
            self.shared_at = max(now, self.seen_at)
        self.jobs, self.seen_at = self.jobs + 1, max(now, self.seen_at)


@dataclass
class Habits:
    """How many prompts of each kind an account sent, and how many it continued in time.

    The counts start with a guess, which holds until the account shows otherwise: a row has no
    sequel, a later turn has one, and a first turn may have one within `LONG_LIFE_S`.
    """

    sent: list[float] = field(default_factory=lambda: [0, 0, 3])
    continued: list[float] = field(default_factory=lambda: [0, 0, 3])  # Within `RECENT_S`.
    resumed: list[float] = field(default_factory=lambda: [0, 3, 0])  # Within `LONG_LIFE_S`.

    def count(self, turn: int) -> None:
        self.sent[turn] += 1
        if self.sent[turn] > REMEMBERED_TURNS:
            for counts in (self.sent, self.continued, self.resumed):
                counts[turn] /= 2

    def usually_continues(self, turn: int, has_tools: bool) -> bool:
        """A turn that offers tools is likely an agent's, so it has the benefit of the doubt."""
        return self.continued[turn] + has_tools >= USUALLY * self.sent[turn]

    def often_resumes(self, turn: int) -> bool:
        return self.resumed[turn] >= OFTEN * self.sent[turn]


class Sharing(NamedTuple):
    """What one prompt shares with others."""

    shared: list[Cut]  # The ends of the prefixes that other jobs have too, shortest first.
    widely_shared: list[Cut]  # Those of them that `MANY_JOBS` have.
    previous: Cut | None  # The end of the turn that it continues.
    may_be_continued: bool  # Within `RECENT_S`.
    is_conversation: bool  # A later turn, or a prompt of a kind that its account often continues.

    @property
    def worth_a_leader(self) -> Cut | None:
        """The longest shared prefix that is a cache entry's worth beyond the one before it."""
        sizes = [0, *(cut.size for cut in self.shared)]
        steps = zip(self.shared, sizes, strict=False)
        return next((c for c, before in reversed([*steps]) if c.size - before >= MIN_BYTES), None)

    def is_worth_waiting_for(self, cached: Cut) -> bool:
        """Whether to wait for the member that has this prefix, rather than write it on another."""
        common = self.widely_shared[-1].size if self.widely_shared else 0
        return cached.size - common >= MIN_GAIN_BYTES

    def to_keep(self, prompt: Outline, cached: Collection[Cut], marks: str | None) -> list[Cut]:
        """Return the prefixes that a call is to leave in the cache, shortest first.

        `cached` has those that are there already. `marks` is the kind of mark that we place, or
        None if we place none and the vendor decides.
        """
        # What the cache has must be sent as it was written, or it would no longer match. So a text
        # stays split where a cached prefix ends, and gets no new split inside one.
        longest = max((cut.size for cut in cached), default=0)
        kept = {cut for cut in cached if cut.is_inside_text}
        kept |= {cut for cut in self.shared if cut.size > longest or not cut.is_inside_text}
        if self._keeps_whole(cached, marks):
            kept.add(prompt.cuts[-1])
        elif longest > max((cut.size for cut in kept), default=0):
            # A vendor reads a cached prefix only if there is a mark at its end or after it.
            between = (cut for cut in prompt.cuts if cut.place and not cut.is_inside_text)
            kept.add(next((cut for cut in between if cut.size >= longest), prompt.cuts[-1]))
        return sorted(kept, key=lambda cut: cut.size)

    def _keeps_whole(self, cached: Collection[Cut], marks: str | None) -> bool:
        """Whether the whole prompt is left in the cache, for the turn that may follow it."""
        # OpenAI writes it by default, so a conversation that keeps that pays no more than direct.
        is_vendors_default = not marks or (marks == "breakpoint" and self.is_conversation)
        return is_vendors_default or self.may_be_continued or self.previous in cached


@dataclass
class Seen:
    """The part of what is remembered that concerns some prompts."""

    sightings: dict[bytes, Sighting] = field(default_factory=dict)
    habits: dict[bytes, Habits] = field(default_factory=dict)

    def note(self, prompt: Outline, tag: str, now: float) -> float:
        """Count a prompt's prefixes, and return the time that its job counts as arriving at.

        Jobs with one `tag` and one prompt make one call between them, so they share nothing.
        """
        end = prompt.cuts[-1]
        if (same := self._ends(end)) and same.ends == tag:
            return now
        habits, cut_before = self._habits_of(prompt), self._previous_turn(prompt)
        previous = self.sightings[cut_before.name] if cut_before else None
        # A conversation does not share its past with itself. Two sequels to one turn do share it.
        if previous and not previous.is_continued:
            turn, turn_at, cuts = LATER, self._continue(previous, habits, now), [end]
        else:
            turn = ROW if prompt.is_row else FIRST
            turn_at, cuts = self._join_group(prompt, now), prompt.cuts
        for cut in cuts:
            if sighting := self.sightings.get(cut.name):
                sighting.add_job(now)
            else:
                self.sightings[cut.name] = Sighting(now, turn_at)
        whole = self.sightings[end.name]
        whole.ends, whole.turn = tag, turn
        habits.count(turn)
        return turn_at

    def note_if_unknown(self, prompt: Outline, tag: str, now: float) -> bool:
        """Note a prompt that a worker is the first to see, and return whether it was one.

        That is a prompt with a history, which is not whole when its job is accepted, or one that
        Redis has lost.
        """
        if is_unknown := not self._ends(prompt.cuts[-1]):
            self.note(prompt, tag, now)
        return is_unknown

    def sharing(self, prompt: Outline, since: float) -> Sharing:
        """Say what a prompt that has been noted shares with the jobs from the time `since` on."""
        end, found = prompt.cuts[-1], self.sightings.get
        cuts = [cut for cut in prompt.cuts if cut.place or cut is end]
        jobs = [s.jobs if (s := found(cut.name)) and s.shared_at >= since else 0 for cut in cuts]
        # Where fewer jobs share the next cut than this one, some prompts part from the others.
        shared: list[Cut] = []
        for cut, here, further in zip(cuts, jobs, [*jobs[1:], 0], strict=True):
            if here > further and cut.size - (shared[-1].size if shared else 0) >= MIN_GAIN_BYTES:
                shared.append(cut)
        turn = self.sightings[end.name].turn
        previous = self._previous_turn(prompt) if turn == LATER else None
        habits = self._habits_of(prompt)
        return Sharing(
            shared=shared,
            widely_shared=[cut for cut in shared if self.sightings[cut.name].jobs >= MANY_JOBS],
            previous=previous,
            may_be_continued=habits.usually_continues(turn, prompt.has_tools),
            is_conversation=turn == LATER or habits.often_resumes(turn),
        )

    def _ends(self, cut: Cut) -> Sighting | None:
        return found if (found := self.sightings.get(cut.name)) and found.ends else None

    def _habits_of(self, prompt: Outline) -> Habits:
        return self.habits.setdefault(name_of_habits(prompt), Habits())

    def _previous_turn(self, prompt: Outline) -> Cut | None:
        return next(filter(self._ends, reversed(prompt.cuts[:-1])), None)

    def _continue(self, previous: Sighting, habits: Habits, now: float) -> float:
        """Count a turn as continued. The nearer its entry's expiry, the sooner its sequel goes."""
        previous.is_continued, age = True, now - previous.seen_at
        habits.resumed[previous.turn] += age < LONG_LIFE_S
        if age >= RECENT_S:
            return now
        habits.continued[previous.turn] += 1
        return now - MAX_JUMP_S * age / RECENT_S

    def _join_group(self, prompt: Outline, now: float) -> float:
        """Put a job behind the others with its longest known prefix, unless much of it is new."""
        known = next((cut for cut in reversed(prompt.cuts) if cut.name in self.sightings), None)
        if not known or prompt.cuts[-1].size - known.size >= MIN_BYTES:
            return now
        group = self.sightings[known.name]
        group.turn_at = group.turn_at + TICK_S if now - group.turn_at < MAX_JUMP_S else now
        return group.turn_at


def name_of_habits(prompt: Outline) -> bytes:
    return sha256(prompt.scope.encode()).digest()[:10]
