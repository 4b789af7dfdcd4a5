"""Test schedules, chains and policies without waiting for them."""

from celery_chains.testing.simulation import Simulation

__all__ = ["Simulation"]
