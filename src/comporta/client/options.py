"""The options that every transport and adapter takes, and what the wait hook receives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from comporta.client.clock import Clock


@dataclass(frozen=True, slots=True)
class Wait:
    """A wait that is about to begin. It holds no API key, query string or path parameter."""

    reason: Literal["pacing", "queue", "retry"]
    resume_after: float  # 0 for "queue", which ends when another request is answered
    host: str
    route: str
    attempt: int  # the attempt that is waiting, from 1
    status: int | None = None  # of the response that is being retried, if there was one
    code: str | None = None


class Options(TypedDict, total=False):
    max_wait: float
    max_retries: int
    max_concurrency: int
    first_retry_after: float
    server_deduplicates: bool
    on_wait: Callable[[Wait], object] | None
    clock: Clock


@dataclass(frozen=True, slots=True)
class Settings:
    """`Options`, checked and with the defaults filled in."""

    max_wait: float = 120.0
    max_retries: int = 5
    max_concurrency: int = 100
    first_retry_after: float = 0.5
    server_deduplicates: bool = False
    on_wait: Callable[[Wait], object] | None = None
    clock: Clock = field(default_factory=Clock)

    def __post_init__(self) -> None:
        for name, least in (("max_wait", 0), ("max_retries", 0), ("max_concurrency", 1)):
            if not getattr(self, name) >= least:
                raise ValueError(f"{name} must be at least {least}, not {getattr(self, name)}.")
        if not self.first_retry_after > 0:
            raise ValueError(f"first_retry_after must be above 0, not {self.first_retry_after}.")
