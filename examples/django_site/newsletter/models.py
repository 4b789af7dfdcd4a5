from django.db import models


class Mailing(models.Model):
    subject = models.CharField(max_length=200, unique=True)
    report = models.TextField(default="Sending.")
