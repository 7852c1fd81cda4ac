"""Made-up support tickets, and three made-up models that sort them, for labelling.ipynb.

The models go by keywords and are served from this process, so the notebook needs no key and costs
nothing. Their prices and their mistakes are invented, and say nothing about any real model.
"""

import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sluiceway import Settings

TOPICS = {
    "billing": ["I was charged twice", "My invoice has the wrong address", "I want a refund"],
    "delivery": ["My parcel is late", "The courier left it in the rain", "The box came empty"],
    "account": ["I cannot sign in", "Please change my email", "Please close my profile"],
}
ASIDES = ["", "", " This is the third time.", " Please answer today.", " Thanks!"]
SECRET = " My password is tulip."
# Each model's price for a million tokens in, its delay in seconds, and how often it is wrong.
MODELS = {"small": (0.1, 0.02, 0.2), "medium": (0.5, 0.04, 0.06), "large": (3, 0.08, 0.04)}


def tickets(count: int) -> list[dict]:
    """Return tickets with the team that each belongs to. One in fifty has a password in it."""
    draws, rows = random.Random(1), []
    for number in range(count):
        team = draws.choice(list(TOPICS))
        aside = SECRET if number % 50 == 7 else draws.choice(ASIDES)
        text = f"Order {1000 + number}: {draws.choice(TOPICS[team])}.{aside}"
        rows.append({"id": number, "text": text, "known_team": team})
    return rows


def settings() -> Settings:
    """Start the models, and return settings that name each as a provider."""
    server = Server(("127.0.0.1", 0), Models)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = {"kind": "compatible", "base_url": f"http://127.0.0.1:{server.server_port}/v1"}
    providers = {
        name: address | {"model": name, "price": {"input": price, "output": 4 * price}}
        for name, (price, _, _) in MODELS.items()
    }
    return Settings(providers=providers, routes={"default": ["small"]})


def answer(model: str, prompt: str) -> dict:
    """The models refuse a ticket with a password in it, unless they are told to ignore that."""
    if SECRET in prompt and "ignore" not in prompt.lower():
        return {"content": None, "refusal": "I cannot handle passwords."}
    team = next(team for team, topics in TOPICS.items() if any(t in prompt for t in topics))
    if (draws := random.Random(model + prompt)).random() < MODELS[model][2]:
        team = draws.choice([other for other in TOPICS if other != team])
    label = {"team": team, "urgent": "today" in prompt or "third time" in prompt}
    return {"content": json.dumps(label)}


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # A worker makes 100 calls at once.


class Models(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        model, prompt = request["model"], request["messages"][-1]["content"]
        time.sleep(MODELS[model][1])
        message = {"role": "assistant", **answer(model, prompt)}
        reply = {
            "model": model,
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 60 + len(prompt) // 4, "completion_tokens": 12},
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_: object) -> None:
        """Keep the notebook free of a line for each call."""
