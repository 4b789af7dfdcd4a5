"""What things are called: a trigger's key, and ids."""

import os
import re
import time
from dataclasses import dataclass

DEFAULT_GROUP = "default"
MAX_NAME = 255
MAX_GROUP = 150


def new_id() -> str:
    """A version 7 UUID. Ids that sort by age keep indexes compact and break ties first come, first served."""
    milliseconds, rest = divmod(time.time_ns(), 1_000_000)
    clock, noise = f"{milliseconds:012x}", os.urandom(8).hex()
    return f"{clock[:8]}-{clock[8:]}-7{rest * 4096 // 1_000_000:03x}-a{noise[:3]}-{noise[3:15]}"


def is_random(id: str) -> bool:
    """Whether it is an id as Celery or the store draws them, which no second call will have."""
    return bool(re.fullmatch(r"[0-9a-f]{8}-[0-9a-f]{4}-[47][0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}", id))


def is_drawn_by_a_store(id: str) -> bool:
    """Whether `new_id` may have made it, as it has none of Celery's."""
    return is_random(id) and id[14] == "7"


@dataclass(frozen=True, slots=True, eq=False)
class Key:
    """The name of a trigger. A key in the default group equals its bare name."""

    name: str
    group: str = DEFAULT_GROUP

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            other = Key(other)
        return isinstance(other, Key) and self.name == other.name and self.group == other.group

    def __hash__(self) -> int:
        return hash(self.name if self.group == DEFAULT_GROUP else (self.name, self.group))

    def __str__(self) -> str:
        return self.name if self.group == DEFAULT_GROUP else f"{self.group}/{self.name}"
