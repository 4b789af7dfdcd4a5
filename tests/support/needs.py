"""Skips for what a machine may lack.

CHAINS_TEST_POSTGRES and CHAINS_TEST_MARIADB (SQLAlchemy URLs), CHAINS_TEST_REDIS and CHAINS_TEST_RABBITMQ
(broker URLs) turn their suites on, as does CHAINS_TEST_DJANGO6 (the path of a Python).
With CHAINS_TEST_REQUIRE_ALL=1, a missing service or program is a failure.
"""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SERVICES = {"postgres": "PostgreSQL", "mariadb": "MariaDB", "redis": "Redis", "rabbitmq": "RabbitMQ"}
SERVICES["django6"] = "a Python with Django 6 and this package"


def need(name, *directories):
    """Return a service's URL or a program's path; skip the test, fixture or module if there is none.

    `need("redis")` is a service (a key of SERVICES). Any other name is a program, as in `need("chromium")`,
    looked for in `directories` and then on PATH.
    """
    __tracebackhide__ = True
    if name in SERVICES:
        variable = f"CHAINS_TEST_{name.upper()}"
        found = os.environ.get(variable)
        reason = f"needs {SERVICES[name]}: set {variable} to its {'path' if name == 'django6' else 'URL'}"
    else:
        found = shutil.which(name, path=os.pathsep.join([*map(str, directories), *os.get_exec_path()]))
        reason = f"needs the program {name}: install it, or put it on PATH"
    if found:
        return found
    if os.environ.get("CHAINS_TEST_REQUIRE_ALL") == "1":
        pytest.fail(f"{reason} (CHAINS_TEST_REQUIRE_ALL=1 forbids skipping)", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def shared_data(name):
    """Return the path of a file or folder in ../shared/data; skip if that folder is absent, even in CI."""
    __tracebackhide__ = True
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the folder ../shared/data beside the checkout", allow_module_level=True)
    return folder / name
