"""Pure time: which instants a schedule names, and which of them a calendar removes."""

from beatstore.schedules.base import Schedule
from beatstore.schedules.calendars import Calendar
from beatstore.schedules.cron import Cron, Crontab
from beatstore.schedules.intervals import CalendarInterval, DailyInterval, Every
from beatstore.schedules.kinds import from_json
from beatstore.schedules.recurrence import RRule
from beatstore.schedules.solar import Solar
from beatstore.schedules.timetable import Timetable
from beatstore.schedules.values import aware, duration, zone

__all__ = [
    "Calendar",
    "CalendarInterval",
    "Cron",
    "Crontab",
    "DailyInterval",
    "Every",
    "RRule",
    "Schedule",
    "Solar",
    "Timetable",
    "aware",
    "duration",
    "from_json",
    "zone",
]
