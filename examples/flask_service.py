"""A Flask service whose request stores a row and a batch in one transaction.

export CHAINS_STORE_URL=sqlite:///mailings.sqlite3      # the service's database is also the store
flask -A flask_service create-tables
celery -A flask_service.celery beat -S celery_chains.Scheduler
celery -A flask_service.celery worker
flask -A flask_service run
curl localhost:5000/mailings --json '{"subject": "Hello", "to": ["ada@example.com"]}'
curl localhost:5000/mailings/1
"""

import dataclasses
import os

import sqlalchemy as sa
from celery import Celery
from flask import Flask, abort, request
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

from celery_chains import Chains, On, current

web = Flask(__name__)
celery = Celery("flask_service", broker="redis://localhost")
chains = Chains(celery)
engine = sa.create_engine(os.environ["CHAINS_STORE_URL"])
Session = sessionmaker(engine)


class Base(DeclarativeBase):
    pass


class Mailing(Base):
    __tablename__ = "mailings"

    id: Mapped[int] = mapped_column(primary_key=True)
    subject: Mapped[str] = mapped_column(sa.String(200), unique=True)
    batch_id: Mapped[str] = mapped_column(sa.String(36))
    report: Mapped[str | None] = mapped_column(sa.Text)


@celery.task
def send(subject, address):
    if "@" not in address:
        raise ValueError(f"{address!r} is not an address")
    print(f"Sending {subject!r} to {address}")


@celery.task
def report():
    batch = current().parent
    sent = sum(member.outcome == "succeeded" for member in batch.members())
    with Session.begin() as session:
        mailing = session.scalars(sa.select(Mailing).filter_by(batch_id=batch.id)).one()
        mailing.report = f"Sent {sent}. {batch.error or 'None failed.'}"


@web.post("/mailings")
def create():
    match request.get_json():
        case {"subject": str(subject), "to": list(addresses)} if len(subject) <= 200:
            pass
        case _:
            abort(400, 'Send {"subject": "up to 200 characters", "to": ["..."]}.')
    try:
        with Session.begin() as session:
            batch = chains.using(session).batch([send.s(subject, address) for address in addresses])
            batch.then(report, on=On.ALWAYS)
            session.add(mailing := Mailing(subject=subject, batch_id=batch.id))
            session.flush()
            return {"id": mailing.id}, 202
    except sa.exc.IntegrityError:
        abort(409, "That mailing exists.")  # its batch was rolled back with it, so nobody gets it twice


@web.get("/mailings/<int:id>")
def show(id):
    with Session() as session:
        mailing = session.get(Mailing, id) or abort(404)
        progress = chains.get_batch(mailing.batch_id, missing_ok=True).progress()
        return {"report": mailing.report, **dataclasses.asdict(progress)}


@web.cli.command("create-tables")
def create_tables():
    Base.metadata.create_all(engine)
