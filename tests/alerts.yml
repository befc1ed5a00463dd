# For .ci/alerts. The spool "bad" has every trouble, and the spool "good" has none.
rule_files: [rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'spool_sync_failed{name="bad"}', values: 1+0x60 }
      - { series: 'spool_sync_failed{name="good"}', values: 0+0x60 }
      - { series: 'spool_full_puts_total{name="bad"}', values: 0+1x60 }
      - { series: 'spool_full_puts_total{name="good"}', values: 7+0x60 }
      - { series: 'spool_waiting_puts{name="bad"}', values: 3+0x60 }
      - { series: 'spool_waiting_puts{name="good"}', values: 0+0x59 1 }
      - { series: 'spool_unread_bytes{name="bad"}', values: 900+0x60 }
      - { series: 'spool_unread_bytes{name="good"}', values: 900+0x60 }
      - { series: 'spool_max_bytes{name="bad"}', values: 1000+0x60 }
      - { series: 'spool_max_bytes{name="good"}', values: Inf+0x60 }
      - { series: 'spool_free_bytes{name="bad"}', values: 10000-100x60 }
      - { series: 'spool_free_bytes{name="good"}', values: 10000+0x60 }
      - { series: 'spool_oldest_unread_age_seconds{name="bad"}', values: 0+60x60 }
      - { series: 'spool_oldest_unread_age_seconds{name="good"}', values: 1+0x60 }
      - { series: 'spool_consumer_lag_records{name="bad", consumer="c"}', values: 0+10000x60 }
      - { series: 'spool_consumer_lag_records{name="good", consumer="c"}', values: 50+0x60 }
    promql_expr_test:
      - expr: count by (name, alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - { labels: '{alertname="SpoolSyncFailed", name="bad"}', value: 1 }
          - { labels: '{alertname="SpoolRefusesPuts", name="bad"}', value: 1 }
          - { labels: '{alertname="SpoolPutsWaiting", name="bad"}', value: 1 }
          - { labels: '{alertname="SpoolNearItsCap", name="bad"}', value: 1 }
          - { labels: '{alertname="SpoolDiskFilling", name="bad"}', value: 1 }
          - { labels: '{alertname="SpoolBacklogOld", name="bad"}', value: 1 }
          - { labels: '{alertname="SpoolConsumerBehind", name="bad"}', value: 1 }
  # The backup "new" is taking its first snapshot, and the backup "stuck" never completes one.
  - interval: 1m
    input_series:
      - { series: 'spool_backup_restorable_age_seconds{instance="bad"}', values: 0+60x400 }
      - { series: 'spool_backup_restorable_age_seconds{instance="good"}', values: 10+0x400 }
      - { series: 'spool_backup_restorable_age_seconds{instance="new"}', values: _x300 Inf+0x100 }
      - { series: 'spool_backup_restorable_age_seconds{instance="stuck"}', values: Inf+0x400 }
      - { series: 'spool_backup_snapshot_age_seconds{instance="bad"}', values: 86400+60x400 }
      - { series: 'spool_backup_snapshot_age_seconds{instance="good"}', values: 80000+60x400 }
      - { series: 'spool_backup_snapshot_age_seconds{instance="new"}', values: _x300 Inf+0x100 }
      - { series: 'spool_backup_snapshot_age_seconds{instance="stuck"}', values: Inf+0x400 }
      - { series: 'spool_backup_uploaded_age_seconds{instance="bad"}', values: 0+120x400 }
      - { series: 'spool_backup_uploaded_age_seconds{instance="good"}', values: 20+0x400 }
    promql_expr_test:
      - expr: count by (instance, alertname) (ALERTS{alertstate="firing"})
        eval_time: 400m
        exp_samples:
          - { labels: '{alertname="BackupNotRestorable", instance="bad"}', value: 1 }
          - { labels: '{alertname="BackupSnapshotOld", instance="bad"}', value: 1 }
          - { labels: '{alertname="BackupSnapshotOld", instance="stuck"}', value: 1 }
          - { labels: '{alertname="BackupUploadBehind", instance="bad"}', value: 1 }
  # The audit server "new" has found a conflict before its first scrape.
  - interval: 1m
    input_series:
      - { series: 'ingest_tenant_conflicts_total{instance="bad"}', values: 0+0x55 1+0x5 }
      - { series: 'ingest_tenant_conflicts_total{instance="new"}', values: _x55 3+0x5 }
      - { series: 'ingest_tenant_conflicts_total{instance="good"}', values: 3+0x60 }
      - { series: 'ingest_conflict_check_failures_total{instance="bad"}', values: 0+1x60 }
      - { series: 'ingest_conflict_check_failures_total{instance="good"}', values: 0+0x58 1 1 }
      - { series: 'ingest_nats_connected{instance="bad"}', values: 0+0x60 }
      - { series: 'ingest_nats_connected{instance="good"}', values: 1+0x60 }
      - { series: 'ingest_lost_events_total{instance="bad"}', values: 0+0x60 }
      - { series: 'ingest_lost_events_total{instance="good"}', values: 2+0x60 }
      - { series: 'ingest_dead_letters_total{instance="bad"}', values: 0+1x60 }
      - { series: 'ingest_dead_letters_total{instance="good"}', values: 2+0x60 }
    promql_expr_test:
      - expr: count by (instance, alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - { labels: '{alertname="AuditTenantConflict", instance="bad"}', value: 1 }
          - { labels: '{alertname="AuditTenantConflict", instance="new"}', value: 1 }
          - { labels: '{alertname="AuditConflictCheckFailing", instance="bad"}', value: 1 }
          - { labels: '{alertname="AuditNatsDisconnected", instance="bad"}', value: 1 }
          - { labels: '{alertname="AuditEventsMissing", instance="bad"}', value: 1 }
