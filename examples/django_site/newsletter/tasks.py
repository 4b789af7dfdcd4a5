from celery import shared_task
from django.core.mail import send_mail
from django.core.validators import validate_email

from celery_chains import current
from newsletter.models import Mailing


@shared_task
def send(mailing_id, address):
    validate_email(address)
    mailing = Mailing.objects.get(id=mailing_id)  # it is there, since this job was committed with it
    send_mail(mailing.subject, "News from the shop.", "shop@example.com", [address])


@shared_task
def report(mailing_id):
    batch = current().parent
    sent = sum(member.outcome == "succeeded" for member in batch.members())
    Mailing.objects.filter(id=mailing_id).update(report=f"Sent {sent}. {batch.error or 'None failed.'}")
