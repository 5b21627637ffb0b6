# Scrapes every replica behind the headless Service, in the namespace "default".
rule_files:
  - rules.yml
scrape_configs:
  - job_name: blockgemm # The rules select by this name.
    scrape_interval: 15s
    dns_sd_configs:
      - names: [_metrics._tcp.blockgemm.default.svc.cluster.local]
