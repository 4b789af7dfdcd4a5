"""A Django project whose request stores a row and a batch in one transaction.

python manage.py migrate
celery -A mysite beat -S celery_chains.Scheduler
celery -A mysite worker
python manage.py runserver      # then open http://localhost:8000/
python manage.py test           # or pytest, with pytest-django

It uses SQLite, or PostgreSQL if PGDATABASE is set.
"""

import os
import sys

from django.core.management import execute_from_command_line

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")
    execute_from_command_line(sys.argv)
