import importlib
import importlib.util
import pickle
from pathlib import Path

SECRET_KEY = "test"
TIME_ZONE = "America/Chicago"
INSTALLED_APPS = ["tests.django.site", "celery_chains.django"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
CELERY_CHAINS_STORE_URL = "django"
globals().update(pickle.loads(Path("django.pickle").read_bytes()))

if "mysql" in str(globals()["DATABASES"]) and not importlib.util.find_spec("MySQLdb"):
    importlib.import_module("pymysql").install_as_MySQLdb()
