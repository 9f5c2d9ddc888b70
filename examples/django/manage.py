"""A small SaaS with organisations and users of its own. In this directory:

pip install django djangorestframework gunicorn
export SECRET_KEY=$(openssl rand -hex 32)
python manage.py migrate
gunicorn saas.wsgi --workers 2  # or: uvicorn saas.asgi:application

curl localhost:8000/signup -d organisation=acme -d email=ana@example.com -d password=correct-horse
curl localhost:8000/v1/reports -H "Authorization: Bearer TOKEN" -d title=January
comporta statement

It uses PostgreSQL if PGDATABASE is set, and SQLite otherwise.
"""

import os
import sys

from django.core.management import execute_from_command_line

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "saas.settings")
execute_from_command_line(sys.argv)
