from django import forms
from django.db import transaction
from django.shortcuts import redirect, render
from mysite.celery import chains

from celery_chains import On
from newsletter.models import Mailing
from newsletter.tasks import report, send


class MailingForm(forms.ModelForm):
    to = forms.CharField(widget=forms.Textarea, help_text="One address on each line.")

    class Meta:
        model = Mailing
        fields = ("subject",)


def mailings(request):
    form = MailingForm(request.POST or None)
    if form.is_valid():
        with transaction.atomic():
            mailing = form.save()
            addresses = form.cleaned_data["to"].split()
            batch = chains.batch([send.s(mailing.id, address) for address in addresses])
            batch.then(report.s(mailing.id), on=On.ALWAYS)
        return redirect("/")
    return render(request, "mailings.html", {"form": form, "mailings": Mailing.objects.all()})
