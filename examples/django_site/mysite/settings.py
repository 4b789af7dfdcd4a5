import os
import secrets
from pathlib import Path

BASE_DIR = Path(__file__).resolve().parent.parent

SECRET_KEY = secrets.token_hex()  # nothing signed outlives the process
DEBUG = True
ROOT_URLCONF = "mysite.urls"
INSTALLED_APPS = ["celery_chains.django", "newsletter"]
MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware"]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ.get("SITE_DATABASE", BASE_DIR / "site.sqlite3"),
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},  # wait for the workers, who write to the same file
    }
}
if "PGDATABASE" in os.environ:  # libpq reads PGHOST, PGUSER and the rest by itself
    DATABASES["default"] = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
    DATABASES["default"]["TEST"] = {"NAME": f"{os.environ['PGDATABASE']}_test"}

CELERY_BROKER_URL = "redis://localhost"
CELERY_CHAINS_STORE_URL = "django"
