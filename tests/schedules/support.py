from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

SECOND = timedelta(seconds=1)
MINUTE = timedelta(minutes=1)
HOUR = timedelta(hours=1)
DAY = timedelta(days=1)
TICK = timedelta(microseconds=1)


def at(text, tz="UTC"):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(tz)).astimezone(UTC)


def walls(slots, tz="UTC", form="%Y-%m-%d %H:%M"):
    return [slot.astimezone(ZoneInfo(tz)).strftime(form) for slot in slots]


def stepped(timetable, after, until):
    slots = []
    while (slot := timetable.next_after(after)) and slot <= until:
        assert slot > after
        slots.append(after := slot)
    return slots


# The instant of each change, and what is special about it.
CHANGES = [
    ("America/New_York", at("2026-03-08 07:00")),
    ("America/New_York", at("2026-11-01 06:00")),
    ("Europe/Dublin", at("2026-10-25 01:00")),  # winter is the exception to standard time
    ("Australia/Lord_Howe", at("2024-04-06 15:00")),  # half an hour
    ("Australia/Lord_Howe", at("2024-10-05 15:30")),
    ("America/Santiago", at("2024-04-07 03:00")),  # midnight goes back to 23:00
    ("America/Santiago", at("2024-09-08 04:00")),  # no midnight
    ("America/Havana", at("2024-11-03 05:00")),  # two midnights
    ("America/Nuuk", at("2024-03-31 01:00")),  # the gap ends on the next day
    ("America/St_Johns", at("2010-11-07 02:31")),  # 00:01 goes back to the day before
    ("Pacific/Chatham", at("2024-09-28 14:00")),  # at 02:45
    ("Antarctica/Troll", at("2024-10-27 01:00")),  # two hours
    ("Pacific/Apia", at("2011-12-30 10:00")),  # a whole day is skipped
]
