"""Real nodes under load and faults, audited from the tasks' own journal. README.md here has the method.

app       the tasks, which note each start and end
cluster   schedulers, workers and a client of that app
workload  the jobs and recurring triggers that are asked for
traffic   plain tasks that keep the queue filled
faults    what is done to the processes and servers; store_faults and site_faults have more kinds
disk      the workers' temporary folder
old_app   the app without Chains, for a worker that is rolled back
watching  copies the store's verdicts to the journal
audit     what the journal says went wrong
excuses   what it proves that no scheduler could have prevented
rounds    one round from start to audit; `python -m tests.chaos` runs one on each broker
figures   how long recovery takes with default settings
"""
