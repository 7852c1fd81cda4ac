"""The services that a command works with."""

from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import Concatenate, ParamSpec

from redis import RedisError

from sluiceway.errors import Unavailable
from sluiceway.queue.services import Services
from sluiceway.queue.session import open_services

Options = ParamSpec("Options")


def pass_services(
    command: Callable[Concatenate[Services, Options], None],
) -> Callable[Options, None]:
    """For a command that does one thing and ends."""

    @wraps(command)
    def with_services(*args: Options.args, **options: Options.kwargs) -> None:
        with closing(open_services()) as services:
            try:
                command(services, *args, **options)
            except RedisError as error:
                raise Unavailable(f"Redis is unavailable: {error}") from None

    return with_services
