"""A village whose characters all choose, each tick, what to do next.

python examples/village.py --run monday       # asks the model, and is recorded
python examples/village.py --replay monday    # the same story, with no request sent
"""

import argparse
import sys
from typing import Literal

from pydantic import BaseModel

from sluiceway import Client, Reply

NAMES = (
    "baker brewer carter cook cooper farmer ferryman fisher guard healer "
    "hunter mason miller potter priest scribe shepherd smith tanner weaver"
)
NEWS = {(30, "miller"): "Your mill is on fire."}


class Intention(BaseModel):
    action: Literal["work", "trade", "talk", "rest"]
    place: Literal["square", "mill", "inn", "field"] | None = None
    says: str = ""


def situation(tick: int, name: str, places: dict[str, str]) -> str:
    near = [other for other, place in places.items() if place == places[name] and other != name]
    return (
        f"Hour {tick}. You are the {name}, at the {places[name]} with {', '.join(near) or 'nobody'}"
        f". {NEWS.get((tick, name), 'All is quiet.')} What do you do?"
    )


def play(client: Client, ticks: int, run: str | None, replay: str | None) -> None:
    places = dict.fromkeys(NAMES.split(), "square")
    for tick in range(1, ticks + 1):
        replies = client.map(
            {n: {"prompt": situation(tick, n, places), "key": f"tick {tick}: {n}"} for n in places},
            system="You live in a small village. Stay in character, and say little.",
            schema=Intention,
            fallback=Intention(action="rest"),
            history=3,
            deadline=20,  # The job itself gives up, so that is recorded. A `timeout` would not be.
            run=run,
            replay=replay,
        )
        for name, reply in replies.items():
            if not isinstance(reply, Reply):  # No fallback hides a replay that went astray.
                sys.exit(f"Stopped at tick {tick}, at the {name}. {reply}")
            intention = reply.data
            places[name] = intention.place or places[name]
            remark = f"({reply.cause})" if reply.degraded else repr(intention.says)
            print(f"{tick:3} {name:9} {intention.action:6} {places[name]:7} {remark}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A tick-based simulation that can be replayed.")
    parser.add_argument("--ticks", type=int, default=50)
    parser.add_argument("--run", default="village", help="the name to record under")
    parser.add_argument("--replay", metavar="RUN", help="answer from this recorded run")
    options = parser.parse_args()
    with Client() as client:
        play(client, options.ticks, options.run, options.replay)
