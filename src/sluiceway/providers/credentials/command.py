"""Getting a token from the operator's own command."""

import base64
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from sluiceway.providers.credentials.token import FETCH_TIMEOUT_S, NoToken, Token
from sluiceway.providers.http.limits import delay
from sluiceway.providers.lenient import as_object, as_text, parse

# The members of a JSON output: OAuth's names, then those of common tools.
TOKEN_NAMES = ("access_token", "accessToken", "token")
EXPIRY_NAMES = ("expires_in", "expires_on", "expires_at")
TIMEOUT_S = FETCH_TIMEOUT_S - 1  # So that the command is ended before its caller gives up.


def fetch(words: list[str]) -> Token:
    """Run the command, which prints a token alone or in a JSON object. This blocks."""
    output = _run(words).decode("utf-8-sig", errors="replace").strip()
    members = as_object(parse(output)) if output.startswith("{") else {"token": output}
    value = as_text(next(filter(None, map(members.get, TOKEN_NAMES)), None))
    expiry = next(filter(None, map(members.get, EXPIRY_NAMES)), None) or _expiry_claim(value)
    now = time.time()
    seconds = delay(str(expiry), now) if expiry else None
    return Token.bearer(value, seconds and now + seconds)


def _run(words: list[str]) -> bytes:
    """Return the command's output. Its errors are discarded, since they may repeat a token."""
    program = Path(words[0]).name
    try:
        return subprocess.check_output(
            words, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, timeout=TIMEOUT_S
        )
    except subprocess.CalledProcessError as error:
        problem = f"exited with status {error.returncode}"
    except subprocess.TimeoutExpired:
        problem = f"did not end within {TIMEOUT_S} s"
    except OSError as error:
        problem = f"could not be started ({error.strerror})"
    raise NoToken(f"`{program}` {problem}. Run it as the worker's user to see why")


def _expiry_claim(token: str) -> object:
    """The time at which a JSON Web Token says that it expires. None for any other token."""
    with suppress(ValueError):
        _, claims, _ = token.split(".")
        return as_object(parse(base64.urlsafe_b64decode(claims + "==").decode())).get("exp")
    return None
