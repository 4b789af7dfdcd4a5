# Prometheus alert rules for the metrics on Flower's /metrics. Add this file to `rule_files`.
# Several Flowers on one store each export the same figures, so the rules take the maximum and never the sum.
# With several stores, add the label that tells them apart to each `by`.
groups:
  - name: celery-chains
    rules:
      - alert: ChainsStoreDown
        expr: max by (job) (chains_store_up) == 0 or absent(chains_store_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Flower cannot read the store, or is down itself. No other rule here can fire meanwhile.

      - alert: ChainsNoScheduler
        expr: max by (job) (chains_live_schedulers) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No scheduler is running, so nothing that falls due is fired.

      - alert: ChainsTriggerOverdue
        expr: max by (job) (chains_oldest_overdue_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A trigger is {{ $value | humanizeDuration }} overdue. `chains doctor` names it.

      - alert: ChainsFiringsNotSent
        expr: max by (job) (chains_oldest_unsent_seconds) > 60
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Firings are waiting in the store. The broker may be down.

      - alert: ChainsTriggersParked
        expr: max by (job) (chains_triggers{state="error"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Triggers are parked until an operator acts. See `chains list --state error`.

      - alert: ChainsFiringsFailing
        expr: max by (job, outcome) (increase(chains_firings_total{outcome=~"failed|lost|not_executed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Firings ended as {{ $labels.outcome }}. See `chains history --outcome {{ $labels.outcome }}`.

      - alert: ChainsSlotsMissed
        expr: max by (job) (increase(chains_misfires_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Slots were later than the misfire threshold. See `chains misfires --reason missed`.

      - alert: ChainsSlotsKeepBeingSkipped
        expr: max by (job) (increase(chains_overlap_skips_total[1h])) > 10
        labels: {severity: info}
        annotations:
          summary: A task keeps outlasting its interval. See `chains misfires --reason overlap`.

      - alert: ChainsFiringsStartLate
        expr: histogram_quantile(0.95, max by (job, le) (rate(chains_lateness_seconds_bucket[15m]))) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One firing in twenty starts over a minute after its slot. The workers may be too few.
