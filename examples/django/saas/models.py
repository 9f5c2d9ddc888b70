from django.contrib.auth.models import AbstractUser
from django.db import models


class Organisation(models.Model):
    slug = models.SlugField(unique=True)
    plan = models.CharField(max_length=20, default="default")  # one of the policy's


class User(AbstractUser):
    organisation = models.ForeignKey(Organisation, models.CASCADE)


class Report(models.Model):
    organisation = models.ForeignKey(Organisation, models.CASCADE)
    title = models.CharField(max_length=200)
