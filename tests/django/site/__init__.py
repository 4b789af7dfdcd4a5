"""A Django project that `tests/django/support.py` configures, and runs in processes of its own."""

from celery import Celery

from celery_chains import Chains

app = Celery("site")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
chains = Chains(app)
