# A site's alerts, for its own operator. See docs/guides/monitoring.md.
groups:
  - name: fedveil-site
    rules:
      - alert: FedveilSiteDown
        expr: up{job="fedveil-site"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The site's daemon does not answer.
          action: Read its log, and run `fedveil site doctor`.

      - alert: FedveilSiteDisconnected
        expr: fedveil_site_connected == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The site cannot reach the server.
          action: Run `fedveil site doctor`.

      - alert: FedveilBudgetNearlySpent
        expr: fedveil_site_epsilon_left < 0.1 * fedveil_site_epsilon_cap
        labels: { severity: warning }
        annotations:
          summary: Some records of {{ $labels.dataset }} have less than a tenth of their budget left.
          action: The site declines any job that would pass the cap. `fedveil site budget` shows the days.

      - alert: FedveilSiteCertificateExpiring
        expr: fedveil_site_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: { severity: warning }
        annotations:
          summary: The site's certificate has less than 30 days left.
          action: Ask the coordinator to renew it.

      - alert: FedveilSiteRosterExpiring
        expr: fedveil_site_roster_expiry_timestamp_seconds - time() < 30 * 86400
        labels: { severity: warning }
        annotations:
          summary: The site's copy of the roster has less than 30 days left.
          action: Ask the coordinator to renew it.

      - alert: FedveilSiteDiskLow
        expr: fedveil_site_disk_free_bytes < 2 ^ 30
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The site's disk has {{ $value | humanize1024 }}B free.
          action: Make room. A site that cannot write its ledger sends nothing.
