"""celery-chains measured beside its peers. docs/performance.md has the method; `python -m benchmarks -h` the options.

    catalog     the rows and suites
    bursts      triggers and entries that are due at once
    flows       chains, batches, tasks through a worker, commits and round trips
    idling      a scheduler with much stored and nothing due
    lateness    a steady stream of firings, and single jobs
    store_costs churn, a long outage, one member of a batch
    rig         private stores, brokers and processes; apps and launch run inside those processes
    results     figures, targets and their file; rendering makes tables and a chart of them

This file imports nothing, since every measured process imports it.
"""
