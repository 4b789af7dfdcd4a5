"""What the two formats mean, and what is refused."""

import json
import re
from datetime import datetime, timedelta

import pytest

from celery_chains import (
    Calendar,
    CalendarInterval,
    Cron,
    DailyInterval,
    Every,
    InvalidSchedule,
    InvalidTrigger,
    Key,
    On,
    ParentNotFound,
    RRule,
)
from tests.quartz.conftest import JOB, as_json, as_xml, every, trigger, xml_trigger
from tests.support.needs import shared_data
from tests.support.simulated import T0, at

PARIS = "Europe/Paris"
KINDS = {
    "one-off": ({"Simple": {}}, ("simple", ""), None, 0),
    "counted": (
        {"Simple": {"RepeatCount": 2, "Interval": "1.00:00:01.5"}},
        ("simple", "<repeat-count>2</repeat-count><repeat-interval>86401500</repeat-interval>"),
        Every(86_401.5, 3),
        0,
    ),
    "cron": (
        {"Cron": {"Expression": "0 0 9 ? * 2", "TimeZone": "Eastern\xa0Standard time"}},
        ("cron", "<cron-expression>0 0 9 ? * 2</cron-expression><time-zone>america/new_york</time-zone>"),
        Cron("0 0 9 ? * 2", "America/New_York"),
        7200,
    ),
    "months": (
        {"CalendarInterval": {"RepeatInterval": 2, "RepeatIntervalUnit": "Month"}},
        ("calendar-interval", "<repeat-interval>2</repeat-interval><repeat-interval-unit>month</repeat-interval-unit>"),
        CalendarInterval(months=2, tz=PARIS),
        0,
    ),
    "daily by default": ({"CalendarInterval": {}}, ("calendar-interval", ""), CalendarInterval(days=1, tz=PARIS), 0),
    "hours": ({"CalendarInterval": {"RepeatInterval": "3", "RepeatIntervalUnit": "Hour"}}, None, Every(10_800), 0),
    "daily": (
        {"DailyTimeInterval": {"RepeatCount": 1, "StartTimeOfDay": "14:00:00", "DaysOfWeek": ["monday", "Friday"]}},
        None,
        DailyInterval(60, "14:00", "23:59:59", "mon,fri", PARIS, count=2),
        3600,
    ),
    "recurrence": (
        {"Recurrence": {"Rule": "FREQ=DAILY;BYHOUR=15", "TimeZone": "UTC"}},
        None,
        RRule("FREQ=DAILY;BYHOUR=15", "UTC"),
        10_800,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_by_itself_and_as_a_continuation(files, kind):
    fields, xml, schedule, first = KINDS[kind]
    waits = dict(ContinuesAfter={"Name": "j"}, ContinuationCondition="OnFailure, onveto", OverlapPolicy="bufferone")
    files.load(as_json(trigger("j-child", **fields, **waits), trigger("j", **fields)))
    if xml:
        waits = """<continues-after><name>x</name><group/></continues-after><overlap-policy>BufferOne</overlap-policy>
            <continuation-condition>OnFailure|OnVeto</continuation-condition>"""
        files.load(as_xml(xml_trigger(xml[0], waits + xml[1], "x-child"), xml_trigger(*xml, "x")))
    for name in "jx" if xml else "j":
        parent, child = files.chains.get(name), files.chains.get(f"{name}-child")
        assert (parent.task, parent.schedule, parent.next_fire_at) == ("ok", schedule, at(first))
        assert (child.state, child.after, child.schedule) == ("awaiting", name, schedule)
        assert (child.on, child.overlap) == (On.FAILURE | On.VETO, "buffer_one")


def test_a_simple_trigger_fires_at_its_start_and_then_repeats(files):
    files.load(as_json(trigger(Simple={"RepeatCount": 2, "Interval": "00:00:10"}, StartTimeSecondsInFuture=5)))
    files.sim.advance(100)
    assert files.starts() == [5, 15, 25]


def test_a_chain_runs(files):
    jobs = [JOB, {"Name": "breaks", "JobType": "bad"}]
    after = {"ContinuesAfter": {"Name": "import", "Group": "night"}}
    chain = [
        trigger("reconcile", **after),
        every(10, "alert", ContinuationCondition="OnFailure", **after),
        trigger("import", Group="night", JobName="breaks", StartTimeSecondsInFuture=3),
    ]
    files.load(as_json(*chain, jobs=jobs))
    files.sim.advance(15)
    assert (files.starts("bad"), files.starts(), files.outcomes(trigger="reconcile")) == ([3], [3, 13], ["discarded"])


def test_data_maps_and_other_fields(files):
    files.chains.set_calendar("office", Calendar(weekdays="mon"))
    job = JOB | {"Group": "g", "Recover": True, "Description": "d", "JobDataMap": {"a": "1", "b": "2", "B": {"c": [3]}}}
    own = dict(Group="DEFAULT", JobGroup="g", Priority=9, CalendarName="office", JobDataMap={"b": "é", "n": None})
    files.load(as_json(trigger(**own, StartTime="2030/01/07 14:00", EndTime="9999-12-31T23:59:59"), jobs=[job]))
    info = files.chains.get("t")
    assert info.kwargs == {"a": "1", "b": "é", "B": {"c": [3]}, "n": None}
    assert (info.recover, info.description, info.fire_priority, info.calendar) == (True, "d", 9, "office")
    assert (info.start_at, info.next_fire_at, info.end_at) == (at(3600), at(11 * 3600), None)


@pytest.mark.parametrize(
    ("instruction", "count", "policy"),
    [
        (None, -1, "skip"),
        ("SmartPolicy", 3, "fire_once"),
        ("IgnoreMisfirePolicy", -1, "fire_all"),
        ("firenow", -1, "fire_once"),
        ("RescheduleNowWithExistingRepeatCount", -1, "fire_once"),
        ("RescheduleNextWithRemainingCount", 3, "skip"),
        ("DoNothing", 3, "skip"),
    ],
)
def test_misfire_instructions(files, instruction, count, policy):
    files.load(as_json(trigger(Simple={"RepeatCount": count, "Interval": "01:00", "MisfireInstruction": instruction})))
    assert files.chains.get("t").misfire == policy


def test_a_job_name_may_be_a_task_of_the_app(files):
    files.load(as_json(trigger(JobName="bad"), jobs=[]))
    assert files.chains.get("t").task == "bad"


@pytest.mark.parametrize("wrap", [lambda s: s, lambda s: {"Schedulers": {"one": s, "two": {"ThreadPool": {}}}}])
def test_appsettings(files, wrap):
    section = json.loads(as_json(trigger())) | {"quartz.scheduler.instanceId": "AUTO"}
    assert files.load(json.dumps({"Logging": {"a": 1}, "quartz": wrap(section)})).stored == ["t"]


def test_a_hashed_cron_gives_each_trigger_a_time_that_loading_again_keeps(files):
    names = [f"t{n}" for n in range(20)]
    content = as_json(*(trigger(name, Cron={"Expression": "0 H H(0-7) * * ?", "TimeZone": "UTC"}) for name in names))
    files.load(content)
    slots = {files.chains.get(name).next_fire_at for name in names}
    assert len(slots) > 15 and all(slot.hour <= 7 for slot in slots)
    assert files.load(content).unchanged == names


JAVA = """\
<job-scheduling-data xmlns="http://www.quartz-scheduler.org/xml/JobSchedulingData" version="2.0"><schedule>
  <job>
    <name>job</name><job-class>ok</job-class>
    <volatility>false</volatility><durability>true</durability><recover>true</recover>
  </job>
  <job><name>spare</name><job-class>org.shop.Spare</job-class><durability>true</durability></job>
  <trigger><calendar-interval>
    <name>t</name><job-name>job</job-name><volatility>false</volatility>
    <misfire-instruction>MISFIRE_INSTRUCTION_DO_NOTHING</misfire-instruction>
    <repeat-interval>2</repeat-interval><repeat-interval-unit>WEEK</repeat-interval-unit>
  </calendar-interval></trigger>
</schedule></job-scheduling-data>"""


def test_a_file_of_java_quartz(files):
    assert files.load(JAVA).stored == ["t", "spare"]
    info, spare = files.chains.get("t"), files.chains.get("spare")
    assert (info.task, info.recover, info.misfire) == ("ok", True, "skip")
    assert (info.schedule, spare.task, spare.state) == (CalendarInterval(weeks=2, tz=PARIS), "org.shop.Spare", "held")


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"StartTime": "2031-2-1 9:05 UTC"}, {"StartTime": "2031-02-01T09:05:00Z"}),
        ({"StartTime": "2031-02-01 10:05:00.5 +01:00"}, {"StartTime": "2031-02-01T09:05:00.5000000Z"}),
        (
            {"Simple": {"RepeatCount": 1, "Interval": "1:02:03:04"}},
            {"Simple": {"RepeatCount": 1, "Interval": "1.2:3:4"}},
        ),
        (
            {"DailyTimeInterval": {"DaysOfWeek": [0, "6"]}},
            {"DailyTimeInterval": {"DaysOfWeek": ["Sunday", "Saturday"]}},
        ),
        ({"Simple": {"MisfireInstruction": "InstructionNotSet"}}, {}),
        ({"ExecutionGroup": None, "PreferredNode": ""}, {}),
    ],
)
def test_other_spellings_that_dotnet_reads(files, written, clean):
    files.load(as_json(trigger(**clean)))
    assert files.load(as_json(trigger(**written))).unchanged == ["t"]


DATA = "<job-data-map><entry><key>ville</key><value>\n  Besançon </value></entry></job-data-map>"
XML = as_xml(xml_trigger("cron", DATA + "<cron-expression>0 0 9 * * ?</cron-expression>", "été"))
JSON = as_json(trigger("été", JobDataMap={"ville": "Besançon"}, Cron={"Expression": "0 0 9 * * ?"}))


def declaring(encoding):
    return f'<?xml version="1.0" encoding="{encoding}"?>\n{XML}'


SAVED = {
    "XML": XML,
    "XML with a BOM": declaring("utf-8").encode("utf-8-sig"),
    "XML as UTF-16": declaring("utf-16").encode("utf-16"),
    "XML saved again as UTF-16": declaring("utf-8").encode("utf-16"),
    "XML that says UTF-16 and is not": declaring("utf-16"),
    "XML in the code page that it names": declaring("windows-1252").encode("cp1252"),
    "XML in a multi-byte code page": declaring("GB18030").encode("gb18030"),
    "XML after a blank line, CRLF": ("\n" + declaring("utf-8")).replace("\n", "\r\n"),
    "XML with comments and CDATA": XML.replace("été", "<!-- é --><![CDATA[été]]>"),
    "XML in capitals": re.sub(r"</?[a-z-]+", lambda tag: tag[0].upper(), XML),
    "XML with no namespace": re.sub(r' xmlns="[^"]*"', "", XML),
    "XML with a prefix": re.sub(r"<(/?)", r"<\1q:", XML).replace("xmlns", "xmlns:q"),
    "JSON with a BOM": JSON.encode("utf-8-sig"),
    "JSON as UTF-16, CRLF": JSON.replace("\n", "\r\n").encode("utf-16"),
    "JSON as UTF-16 with no BOM": JSON.encode("utf-16-be"),
    "JSON with comments": f"// a\n/* b */{JSON} // c",
    "JSON with trailing commas": re.sub(r"(\n *[}\]])", r",\1", JSON),
    "JSON in small letters": re.sub(r'"\w+":', lambda key: key[0].lower(), JSON),
    "JSON with nulls and a schema": JSON.replace('"Cron"', '"Simple": null, "Group": "", "Cron"').replace(
        "{", '{"$schema": "x",', 1
    ),
}


def test_files_as_people_save_them_are_the_same_file(files):
    files.load(JSON)
    assert files.chains.get("été").kwargs == {"ville": "Besançon"}
    assert {name: files.load(content).unchanged for name, content in SAVED.items()} == {name: ["été"] for name in SAVED}


def bad(**fields):
    return as_json(trigger("fine"), trigger("culprit", **fields))


def bad_xml(kind, inside):
    return as_xml(xml_trigger("simple", name="fine"), xml_trigger(kind, inside, "culprit"))


PARENT = {"ContinuesAfter": {"Name": "fine"}}
REFUSED_TRIGGERS = [
    (bad(**PARENT, ContinuationCondition="OnTuesday"), InvalidTrigger, "Unknown condition"),
    (bad(ContinuationCondition="OnSuccess"), InvalidTrigger, "no parent"),
    (bad(ContinuesAfter={"Name": "fine", "Group": "other"}), ParentNotFound, "other/fine"),
    (bad(ContinuesAfter={"Name": "culprit"}), InvalidTrigger, "cycle"),
    (bad(ContinuesAfter="fine"), InvalidTrigger, "ContinuesAfter: Expected named fields"),
    (bad(OverlapPolicy="Queue"), InvalidTrigger, "Unknown overlap"),
    (bad(CalendarName="holidays"), InvalidTrigger, "calendar 'holidays'"),
    (bad(Cron={"Expression": "0 0 9 * * ?", "TimeZone": "Mars"}), InvalidSchedule, "not a known time zone"),
    (bad(Cron={"Expression": "0 0 9 31 2 ?"}), InvalidSchedule, "31"),
    (bad(Cron={}), InvalidTrigger, "Cron.Expression is missing"),
    (bad(Cron={"Expression": "0 0 9 * * ?"}, Simple={}), InvalidTrigger, "exactly one of"),
    (bad(Priorty=1), InvalidTrigger, "Unknown field 'Priorty'. Did you mean Priority"),
    (bad(Priority=1, priority=2), InvalidTrigger, "given twice"),
    (bad(Priority=True), InvalidTrigger, "whole number"),
    (bad(JobDataMap={"a": 1, "b": 2}).replace('"b"', '"a"'), InvalidTrigger, "'a' is given twice"),
    (bad(JobDataMap={"a": "x" * 2**20}), InvalidTrigger, "1 MiB"),
    (bad(JobName="nobody"), InvalidTrigger, "neither in the file nor a task"),
    (bad(JobGroup="g"), InvalidTrigger, "is in the group default"),
    (bad(ExecutionGroup="batch"), InvalidTrigger, "Celery's queues and retries"),
    (bad(PreferredNode="a"), InvalidTrigger, "Celery's queues and retries"),
    (bad(RetryPolicy={}), InvalidTrigger, "autoretry_for"),
    (bad(Simple={"MisfireInstruction": "Panic"}), InvalidTrigger, "Unknown misfire instruction"),
    (bad(Simple={"RepeatCount": -1}), InvalidSchedule, "needs an interval"),
    (bad(Simple={"RepeatCount": -2}), InvalidTrigger, "RepeatCount"),
    (bad(Simple={"RepeatCount": 1, "Interval": "24:00:00"}), InvalidTrigger, "One day is 1.00:00:00"),
    (bad(DailyTimeInterval={"RepeatIntervalUnit": "Month"}), InvalidSchedule, "within a day"),
    (bad(StartTime="01/02/2030"), InvalidTrigger, "not a time such as"),
    (bad(StartTime="2030-02-01", StartTimeSecondsInFuture=1), InvalidTrigger, "not both"),
    (bad(StartTime="2031-02-01", EndTime="2031-01-01"), InvalidTrigger, "before"),
    (as_json(trigger("culprit"), trigger("culprit", Group="DEFAULT")), InvalidTrigger, "given twice"),
    (as_json(jobs=[{"Name": "culprit", "JobType": "ok"}] * 2), InvalidTrigger, "given twice"),
    (as_json(jobs=[{"Name": "culprit"}]), InvalidTrigger, "JobType is missing"),
    (bad_xml("simple", "<repeat-count>3</repeat-count>"), InvalidTrigger, "RepeatInterval is missing"),
    (bad_xml("simple", "<continues-after/>"), InvalidTrigger, "ContinuesAfter.Name is missing"),
    (bad_xml("simple", "<time-zone>UTC</time-zone>"), InvalidTrigger, "Unknown field 'time-zone'"),
    (bad_xml("simple", "0 0 9 * * ?"), InvalidTrigger, "Unknown field 'text 0 0 9"),
    (bad_xml("weekly", ""), InvalidTrigger, "Unknown field 'weekly'"),
]
REFUSED_FILES = [
    ("", "It is empty"),
    ("{}", 'no "Schedule"'),
    ("[]", "not a list"),
    ('{"Quartz": {"Scheduler": {}}}', 'no "Schedule"'),
    ('{"Quartz": {"Scheduling": {"IgnoreDuplicates": true}}}', 'no "Schedule"'),
    ('{"Quartz": {"Schedule": {}, "Scheduling": {"Overwrite": false}}}', "Scheduling: Unknown field 'Overwrite'"),
    ('{"a":\n NaN}', "line 2, column 2: JSON has no NaN or Infinity"),
    ('{"a": -Infinity}', "JSON has no NaN or Infinity"),
    ('{"é": True}', "column 7: Write true, false and null"),
    ('{"a": None}', "Write true, false and null"),
    ("{'a': 1}", "straight double quotes"),
    ("{\u201ca\u201d: 1}", "straight double quotes"),
    ("{a: 1}", "straight double quotes"),
    ('{"a": daily}', "straight double quotes"),
    ('{"a": "C:\\users"}', "backslash"),
    ('{"a": "x\ny"}', "closing quote"),
    ('{"a":\xa01}', "no-break space"),
    ("{# nightly\n}", "starts with //"),
    (JSON[:-2], "ends too soon"),
    (JSON + JSON, "must not be followed"),
    ("{\n<<<<<<< HEAD\n}", "merge conflict"),
    (f"```json\n{JSON}\n```", "Line 1 is a Markdown code fence"),
    (f"Here it is:\n\n```xml\n{XML}\n```", "Line 3 is a Markdown code fence"),
    (f"{XML}\n~~~\n", "Markdown code fence"),
    ("quartz.scheduler.instanceName = shop", "starts with neither < nor {"),
    ("Schedule:\n  Jobs: []", "starts with neither < nor {"),
    ('{"Schedules": {}}', "Did you mean Schedule"),
    ('{"Schedule": {"Jobs": {"Name": "a"}}}', "must be a list"),
    ('{"Schedule":\n{"é": 1\n"b": 2}}', "line 3"),
    (JSON.encode("cp1252"), "Save it as UTF-8"),
    (XML[:-30], "not well-formed"),
    ("<quartz><job/></quartz>", "Quartz.NET 1.x and of Java Quartz"),
    ('<!DOCTYPE a [<!ENTITY b "c">]>' + XML, "DTD"),
    ("<!DOCTYPE job-scheduling-data>" + XML, "DTD"),
    (XML.replace("été", "&eacute;"), "undefined entity"),
]


def test_a_refusal_names_the_file_the_trigger_and_the_cause_and_stores_nothing(files):
    cases = [(*case, "culprit") for case in REFUSED_TRIGGERS]
    for content, kind, cause, name in cases + [(text, InvalidTrigger, cause, "") for text, cause in REFUSED_FILES]:
        with pytest.raises(kind, match=f"jobs.config: .*{re.escape(cause)}") as refusal:
            files.load(content)
        assert name in str(refusal.value)
        assert files.contents() == [[], [], []]


def test_a_path_that_is_no_file(files):
    for path, cause in ((files.folder / "nowhere.xml", "No such file"), (files.folder, "not a regular file")):
        with pytest.raises(InvalidTrigger, match=cause):
            files.chains.load(path)


def test_real_files(files):
    folder = shared_data("quartz")
    with pytest.raises(InvalidTrigger, match="simpleGroup/simpleName names the calendar"):
        files.chains.load(folder / "rich_configuration.xml")
    files.chains.set_calendar("calendar", Calendar(annual="12-25"))
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        loaded = files.chains.load(folder / name)
        assert len(loaded.stored + loaded.ended) == len(expected["triggers"])
        for item in expected["triggers"]:
            group, _, own = item["key"].partition(".")
            key = Key(own, group.replace("DEFAULT", "default"))
            start, end = (text and datetime.fromisoformat(text) for text in (item["start_time"], item["end_time"]))
            schedule = expected_schedule(item["kind"], item["schedule"])
            spent = start and getattr(schedule, "count", None) and start + schedule.interval * schedule.count < T0
            if spent or (end and end < T0):
                assert key in loaded.ended
                continue
            info = files.chains.get(key)
            assert (info.schedule, info.end_at, info.fire_priority) == (schedule, end, item["priority"])
            assert info.start_at == (start or (T0 if isinstance(schedule, Every) else None))
        for key in loaded.stored + loaded.ended:
            if files.chains.get(key):
                files.chains.remove(key)
        files.sql("DELETE FROM {declarations}")


def expected_schedule(kind, given):
    if kind == "cron":
        return Cron(given["expression"], given["time_zone"] or PARIS)
    count = given["repeat_count"] + 1 or None
    if kind == "simple":
        return None if count == 1 else Every(given["interval_seconds"], count)
    interval = timedelta(**{given["unit"].lower() + "s": given["interval"]})
    hours = given["start_time_of_day"], given["end_time_of_day"]
    return DailyInterval(interval, *hours, given["days_of_week"], given["time_zone"] or PARIS, count=count)
