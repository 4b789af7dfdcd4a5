from unittest import mock

from django.core import mail
from django.test import TestCase
from mysite.celery import app, chains

from celery_chains import Batch
from celery_chains.testing import Simulation
from newsletter.models import Mailing

FORM = {"subject": "Hello", "to": "ada@example.com\nnobody"}


class MailingTests(TestCase):
    def test_a_request_stores_a_job_for_each_address_and_a_report(self):
        self.client.post("/", FORM)
        tasks = sorted(trigger.task for trigger in chains.triggers())
        self.assertEqual(tasks, ["newsletter.tasks.report", "newsletter.tasks.send", "newsletter.tasks.send"])

    def test_a_request_that_fails_stores_nothing(self):
        with mock.patch.object(Batch, "then", side_effect=OSError), self.assertRaises(OSError):
            self.client.post("/", FORM)
        self.assertEqual((Mailing.objects.count(), list(chains.triggers())), (0, []))

    def test_the_report_counts_what_was_sent(self):
        with Simulation(app, store_url="django") as sim:
            self.client.post("/", FORM)
            sim.advance()
        self.assertEqual([message.to for message in mail.outbox], [["ada@example.com"]])
        self.assertEqual(Mailing.objects.get().report, "Sent 1. 1 of 2 members failed.")
