"""Real nodes under load and faults, audited from the tasks' own journal. docs/chaos.md has the method.

app       the tasks, which note each start and end
cluster   schedulers, workers and a client of that app
workload  the jobs and recurring triggers that are asked for
faults    what is done to the processes and servers
audit     what the journal says went wrong
rounds    one round from start to audit; `python -m tests.chaos` runs one on each broker
figures   how long recovery takes with default settings
"""
