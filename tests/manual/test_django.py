"""A Django project that is put together from its page's blocks."""

import shlex
import textwrap

from tests.manual.pages import runs
from tests.support.brokers import new_broker
from tests.support.project import Project

SETTINGS = """
SECRET_KEY, ROOT_URLCONF, ALLOWED_HOSTS, USE_TZ = "test", "mysite.urls", ["testserver"], True
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "site.sqlite3"}}
DATABASES["default"]["OPTIONS"] = {"transaction_mode": "IMMEDIATE"}
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
MIGRATION_MODULES = {"django_celery_beat": None}  # its tables are built in one step
"""
APP = """
from celery import Celery
from celery_chains import Chains

app = Celery("mysite")
app.config_from_object("django.conf:settings", namespace="CELERY")
chains = Chains(app)
"""
MODELS = """
from django.db import models

class Order(models.Model):
    item = models.IntegerField()
    state = models.TextField(default="new")
"""
URLS = """
from django import forms, http, urls
from django.db import transaction
from mysite import app, chains
from mysite.models import Order
try:
    from django.tasks import task
except ImportError:
    from django_tasks import task

@app.task
def charge(order): Order.objects.filter(id=order).update(state="charged")

@app.task
def ship(order): Order.objects.filter(id=order, state="charged").update(state="shipped")

@task(queue_name="mail")
def greet(): return "Hello"

def view(request):
    form = forms.modelform_factory(Order, fields=["item"])(request.POST)
{view}
    return http.HttpResponse()

urlpatterns = [urls.path("orders/", view)]
"""
#: It runs the tests and then becomes beat, since setting Django up is most of the cost.
MAIN = """
import sys, unittest, django
django.setup()
from celery.bin.celery import celery
from celery_chains.testing import Simulation
from django.core.management import call_command
from django.test import TestCase
from django_celery_beat.models import IntervalSchedule, PeriodicTask
from mysite import app
from mysite.models import Order
from mysite.urls import greet

class Tests(TestCase):
{test}
    def test_the_tasks_backend(self):
        with Simulation(app, store_url="django") as sim:
            result = greet.enqueue()
            sim.advance()
            self.assertEqual(greet.get_result(result.id).return_value, "Hello")

call_command("migrate", run_syncdb=True, verbosity=0)
result = unittest.TextTestRunner().run(unittest.defaultTestLoader.loadTestsFromTestCase(Tests))
assert result.wasSuccessful() and result.testsRun == 2
often = IntervalSchedule.objects.create(every=200_000, period="microseconds")
PeriodicTask.objects.create(name="a row", task="mysite.urls.ship", args="[1]", interval=often)
celery(sys.argv[1:])
"""


@runs("docs/django.md", "INSTALLED_APPS", "TASKS =", "atomic()", "def test_", "mysite beat")
def test_the_page_makes_a_project(code):
    settings, tasks, view, test, beat = code
    env = {"DJANGO_SETTINGS_MODULE": "mysite.settings"}
    with new_broker("filesystem") as broker, Project("app = None", None, broker, env=env) as project:
        ours = "".join(f"CELERY_{name.upper()} = {value!r}\n" for name, value in broker.settings.items())
        files = {
            "settings": SETTINGS + ours + settings.replace("...", '"mysite", "django_celery_beat"') + tasks,
            "__init__": APP,
            "models": MODELS,
            "urls": URLS.format(view=textwrap.indent(view, "    ")),
            "__main__": MAIN.format(test=textwrap.indent(test, "    ")),
        }
        (project.dir / "mysite").mkdir()
        for name, text in files.items():
            (project.dir / "mysite" / f"{name}.py").write_text(text)
        process = project.python("-m", "mysite", *shlex.split(beat)[1:], "--loglevel=INFO")
        process.wait_for_log("Sending due task a row (mysite.urls.ship)")
