"""The first schema."""

import sqlalchemy as sa
from alembic import context, op

from beatstore.model import new_id
from beatstore.schema import Types, sparse

revision = "0001"
down_revision = None


def upgrade() -> None:
    prefix, types = context.config.attributes["prefix"], Types(op.get_bind().dialect)
    op.create_table(
        f"{prefix}triggers",
        sa.Column("id", types.string(36), primary_key=True),
        sa.Column("grp", types.string(150), nullable=False),
        sa.Column("name", types.string(255), nullable=False),
        sa.Column("task", types.string(255), nullable=False),
        sa.Column("message", types.text(), nullable=False),
        sa.Column("description", types.text(), nullable=False),
        sa.Column("delay", sa.BigInteger(), nullable=False),
        sa.Column("jitter", sa.BigInteger(), nullable=False),
        sa.Column("priority", sa.Integer(), nullable=False),
        sa.Column("overlap", types.string(16), nullable=False),
        sa.Column("misfire", types.string(16), nullable=False),
        sa.Column("recover", sa.Boolean(), nullable=False),
        sa.Column("payload", types.text(), nullable=False),
        sa.Column("keep_payload", sa.Boolean(), nullable=False),
        sa.Column("pass_result", sa.Boolean(), nullable=False),
        sa.Column("released_on", sa.Integer(), nullable=False),
        sa.Column("is_job", sa.Boolean(), nullable=False),
        sa.Column("tracked", sa.Boolean(), nullable=False),
        sa.Column("entry", sa.Integer(), nullable=False),
        sa.Column("stage", types.string(16), nullable=False),
        sa.Column("paused", sa.Integer(), nullable=False),
        sa.Column("has_children", sa.Boolean(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("state", types.string(16), nullable=False),
        sa.Column("schedule", types.text()),
        sa.Column("live_schedule", types.text()),
        sa.Column("start_at", sa.BigInteger()),
        sa.Column("end_at", sa.BigInteger()),
        sa.Column("calendar", types.string(255)),
        sa.Column("own_calendar", types.text()),
        sa.Column("deadline", sa.BigInteger()),
        sa.Column("exclusive_name", types.string(255)),
        sa.Column("parent_kind", types.string(16)),
        sa.Column("parent_id", types.string(255)),
        sa.Column("parent_grp", types.string(150)),
        sa.Column("parent_name", types.string(255)),
        sa.Column("app", types.string(255)),
        sa.Column("batch_id", types.string(36)),
        sa.Column("batch_index", sa.Integer()),
        sa.Column("paused_at", sa.BigInteger()),
        sa.Column("blocked", types.string(16)),
        sa.Column("origin", sa.BigInteger()),
        sa.Column("slot_at", sa.BigInteger()),
        sa.Column("last_slot_at", sa.BigInteger()),
        sa.Column("excused_until", sa.BigInteger()),
        sa.Column("extra_slots", types.text()),
        sa.Column("turn_at", sa.BigInteger()),
        sa.Column("released_by", types.string(255)),
        sa.Column("root_id", types.string(255)),
        sa.Column("inherited", types.text()),
        sa.Column("reason", types.text()),
        sa.Column("due_at", sa.BigInteger()),
        **types.options,
    )
    op.create_index(
        f"{prefix}triggers_batch_id", f"{prefix}triggers", ["batch_id", "batch_index"], **sparse("batch_id")
    )
    op.create_index(f"{prefix}triggers_calendar", f"{prefix}triggers", ["calendar"], **sparse("calendar"))
    op.create_index(f"{prefix}triggers_due_at", f"{prefix}triggers", ["due_at"], **sparse("due_at"))
    op.create_index(
        f"{prefix}triggers_exclusive_name",
        f"{prefix}triggers",
        ["exclusive_name", "turn_at", "id"],
        **sparse("exclusive_name"),
    )
    op.create_index(f"{prefix}triggers_grp", f"{prefix}triggers", ["grp", "name"], unique=True)
    op.create_index(f"{prefix}triggers_parent_id", f"{prefix}triggers", ["parent_id"], **sparse("parent_id"))
    op.create_index(f"{prefix}triggers_state", f"{prefix}triggers", ["state", "grp", "name"])
    op.create_index(f"{prefix}triggers_task", f"{prefix}triggers", ["task", "grp", "name"])
    op.create_table(
        f"{prefix}firings",
        sa.Column("id", types.string(255), primary_key=True),
        sa.Column("task", types.string(255), nullable=False),
        sa.Column("scheduled_at", sa.BigInteger(), nullable=False),
        sa.Column("payload", types.text(), nullable=False),
        sa.Column("recover", sa.Boolean(), nullable=False),
        sa.Column("keep_result", sa.Boolean(), nullable=False),
        sa.Column("alone", sa.Boolean(), nullable=False),
        sa.Column("tracked", sa.Boolean(), nullable=False),
        sa.Column("entry", sa.Integer(), nullable=False),
        sa.Column("state", types.string(16), nullable=False),
        sa.Column("attempt", sa.Integer(), nullable=False),
        sa.Column("retries", sa.Integer(), nullable=False),
        sa.Column("recoveries", sa.Integer(), nullable=False),
        sa.Column("refusals", sa.Integer(), nullable=False),
        sa.Column("resends", sa.Integer(), nullable=False),
        sa.Column("sends", sa.Integer(), nullable=False),
        sa.Column("suspect", sa.Boolean(), nullable=False),
        sa.Column("queue_priority", sa.Integer(), nullable=False),
        sa.Column("cancel", sa.Integer(), nullable=False),
        sa.Column("trigger_id", types.string(36)),
        sa.Column("grp", types.string(150)),
        sa.Column("name", types.string(255)),
        sa.Column("message", types.text()),
        sa.Column("next_message", types.text()),
        sa.Column("inherited", types.text()),
        sa.Column("parent_id", types.string(255)),
        sa.Column("root_id", types.string(255)),
        sa.Column("batch_id", types.string(36)),
        sa.Column("batch_index", sa.Integer()),
        sa.Column("exclusive_name", types.string(255)),
        sa.Column("app", types.string(255)),
        sa.Column("send_at", sa.BigInteger()),
        sa.Column("sent_at", sa.BigInteger()),
        sa.Column("check_at", sa.BigInteger()),
        sa.Column("expires_at", sa.BigInteger()),
        sa.Column("queue", types.string(255)),
        sa.Column("token", types.string(36)),
        sa.Column("node", types.string(36)),
        sa.Column("started_at", sa.BigInteger()),
        sa.Column("claimed_at", sa.BigInteger()),
        sa.Column("reason", types.text()),
        **types.options,
    )
    op.create_index(f"{prefix}firings_check_at", f"{prefix}firings", ["check_at"], **sparse("check_at"))
    op.create_index(f"{prefix}firings_expires_at", f"{prefix}firings", ["expires_at"], **sparse("expires_at"))
    op.create_index(f"{prefix}firings_node", f"{prefix}firings", ["node"], **sparse("node"))
    op.create_index(f"{prefix}firings_send_at", f"{prefix}firings", ["send_at"], **sparse("send_at"))
    op.create_index(f"{prefix}firings_trigger_id", f"{prefix}firings", ["trigger_id"], **sparse("trigger_id"))
    op.create_table(
        f"{prefix}history",
        sa.Column("seq", types.serial(), primary_key=True),
        sa.Column("id", types.string(255), nullable=False),
        sa.Column("task", types.string(255), nullable=False),
        sa.Column("outcome", types.string(16), nullable=False),
        sa.Column("finished_at", sa.BigInteger(), nullable=False),
        sa.Column("attempts", sa.Integer(), nullable=False),
        sa.Column("payload", types.text(), nullable=False),
        sa.Column("trigger_id", types.string(36)),
        sa.Column("grp", types.string(150)),
        sa.Column("name", types.string(255)),
        sa.Column("reason", types.text()),
        sa.Column("scheduled_at", sa.BigInteger()),
        sa.Column("started_at", sa.BigInteger()),
        sa.Column("parent_id", types.string(255)),
        sa.Column("root_id", types.string(255)),
        sa.Column("batch_id", types.string(36)),
        sa.Column("batch_index", sa.Integer()),
        sa.Column("message", types.text()),
        sa.Column("result", types.text()),
        sa.Column("payload_error", types.text()),
        sa.Column("result_error", types.text()),
        sa.Column("definition", types.text()),
        **types.options,
    )
    op.create_index(f"{prefix}history_batch_id", f"{prefix}history", ["batch_id", "batch_index"], **sparse("batch_id"))
    op.create_index(f"{prefix}history_id", f"{prefix}history", ["id"])
    op.create_index(f"{prefix}history_name", f"{prefix}history", ["name", "grp", "seq"])
    op.create_index(f"{prefix}history_outcome", f"{prefix}history", ["outcome", "seq"])
    op.create_index(f"{prefix}history_parent_id", f"{prefix}history", ["parent_id"], **sparse("parent_id"))
    op.create_index(f"{prefix}history_task", f"{prefix}history", ["task", "seq"])
    op.create_table(
        f"{prefix}misfires",
        sa.Column("seq", types.serial(), primary_key=True),
        sa.Column("id", types.string(36), nullable=False),
        sa.Column("grp", types.string(150), nullable=False),
        sa.Column("name", types.string(255), nullable=False),
        sa.Column("task", types.string(255), nullable=False),
        sa.Column("reason", types.string(16), nullable=False),
        sa.Column("scheduled_at", sa.BigInteger(), nullable=False),
        sa.Column("last_slot_at", sa.BigInteger(), nullable=False),
        sa.Column("slots", sa.BigInteger(), nullable=False),
        sa.Column("recorded_at", sa.BigInteger(), nullable=False),
        **types.options,
    )
    op.create_index(f"{prefix}misfires_name", f"{prefix}misfires", ["name", "grp", "seq"])
    op.create_table(
        f"{prefix}batches",
        sa.Column("id", types.string(36), primary_key=True),
        sa.Column("total", sa.Integer(), nullable=False),
        sa.Column("succeeded", sa.Integer(), nullable=False),
        sa.Column("failed", sa.Integer(), nullable=False),
        sa.Column("created_at", sa.BigInteger(), nullable=False),
        sa.Column("name", types.string(255)),
        sa.Column("finished_at", sa.BigInteger()),
        **types.options,
    )
    op.create_index(f"{prefix}batches_finished_at", f"{prefix}batches", ["finished_at", "id"])
    op.create_table(
        f"{prefix}links",
        sa.Column("id", types.string(64), primary_key=True),
        sa.Column("parent", types.string(255), nullable=False),
        sa.Column("child", types.string(255), nullable=False),
        sa.Column("released_on", sa.Integer(), nullable=False),
        sa.Column("message", types.text(), nullable=False),
        sa.Column("pass_result", sa.Boolean(), nullable=False),
        sa.Column("delay", sa.BigInteger(), nullable=False),
        sa.Column("declared_at", sa.BigInteger(), nullable=False),
        sa.Column("trigger_grp", types.string(150)),
        sa.Column("trigger_name", types.string(255)),
        sa.Column("exclusive_name", types.string(255)),
        sa.Column("app", types.string(255)),
        sa.Column("module", types.text()),
        **types.options,
    )
    op.create_index(f"{prefix}links_parent", f"{prefix}links", ["parent"])
    op.create_table(
        f"{prefix}declarations",
        sa.Column("id", types.string(64), primary_key=True),
        sa.Column("grp", types.string(150), nullable=False),
        sa.Column("name", types.string(255), nullable=False),
        sa.Column("digest", types.string(64), nullable=False),
        sa.Column("trigger_id", types.string(36), nullable=False),
        sa.Column("source", types.text(), nullable=False),
        sa.Column("app", types.string(255)),
        **types.options,
    )
    op.create_index(f"{prefix}declarations_app", f"{prefix}declarations", ["app"])
    op.create_table(
        f"{prefix}nodes",
        sa.Column("id", types.string(36), primary_key=True),
        sa.Column("kind", types.string(16), nullable=False),
        sa.Column("name", types.string(255), nullable=False),
        sa.Column("app", types.string(255), nullable=False),
        sa.Column("lost_after", sa.BigInteger(), nullable=False),
        sa.Column("started_at", sa.BigInteger(), nullable=False),
        sa.Column("seen_at", sa.BigInteger(), nullable=False),
        sa.Column("heard_since", sa.BigInteger(), nullable=False),
        sa.Column("tasks", types.text(), nullable=False),
        sa.Column("queues", types.text(), nullable=False),
        **types.options,
    )
    op.create_table(
        f"{prefix}node_declarations",
        sa.Column("id", types.string(36), primary_key=True),
        sa.Column("triggers", types.text(), nullable=False),
        sa.Column("links", types.text(), nullable=False),
        **types.options,
    )
    op.create_table(
        f"{prefix}exclusives",
        sa.Column("id", types.string(255), primary_key=True),
        sa.Column("firing_id", types.string(255)),
        sa.Column("trigger_id", types.string(36)),
        **types.options,
    )
    op.create_table(
        f"{prefix}queues",
        sa.Column("name", types.string(255), primary_key=True),
        sa.Column("priority", sa.Integer(), primary_key=True),
        sa.Column("reached_at", sa.BigInteger(), nullable=False),
        **types.options,
    )
    op.create_table(
        f"{prefix}calendars",
        sa.Column("id", types.string(255), primary_key=True),
        sa.Column("definition", types.text(), nullable=False),
        **types.options,
    )
    op.create_table(
        f"{prefix}paused_groups",
        sa.Column("id", types.string(150), primary_key=True),
        **types.options,
    )
    op.create_table(
        f"{prefix}meta",
        sa.Column("id", types.string(64), primary_key=True),
        sa.Column("content", types.string(255), nullable=False),
        **types.options,
    )
    op.execute(f"INSERT INTO {prefix}meta (id, content) VALUES ('identity', '{new_id()}')")
