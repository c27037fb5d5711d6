# Prometheus alert rules for the Octavia provider. They expect the controllers' metrics_address to be scraped under the
# job name octavia-haproxy-ns.
groups:
  - name: octavia-haproxy-ns
    rules:
      - alert: HaproxyNsNoLeader
        expr: absent(haproxy_ns_load_balancers)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No controller leads the haproxy_ns provider
          description: Load balancers serve on, but changes wait and no host is replaced. Run `octavia-haproxy-ns doctor`.

      - alert: HaproxyNsControllerUnfit
        expr: up{job="octavia-haproxy-ns"} == 0 or haproxy_ns_broker_up == 0 or haproxy_ns_schema_known == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The controller {{ $labels.instance }} could not lead
          description: It is down, deaf to the broker, or does not know Octavia's schema. Run `octavia-haproxy-ns doctor` there.

      - alert: HaproxyNsLoadBalancerDown
        expr: haproxy_ns_load_balancer_unserved_seconds > 60
        labels: {severity: critical}
        annotations:
          summary: No instance has the VIPs of {{ $labels.lb_id }}
          description: "`octavia-haproxy-ns show {{ $labels.lb_id }}` says why."

      - alert: HaproxyNsEvacuationHeld
        expr: haproxy_ns_evacuation_held == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: So many hosts have failed that none is evacuated
          description: Look for a common cause. `openstack loadbalancer failover` moves a load balancer all the same.

      - alert: HaproxyNsHostDown
        expr: haproxy_ns_host_up == 0 unless (haproxy_ns_host_draining == 1 and haproxy_ns_host_instances == 0)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The host {{ $labels.host }} is not up
          description: "`octavia-haproxy-ns hosts` says why."

      - alert: HaproxyNsPairWithoutStandby
        expr: haproxy_ns_load_balancer_without_standby == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The pair {{ $labels.lb_id }} has no standby
          description: "`octavia-haproxy-ns show {{ $labels.lb_id }}` says why."

      - alert: HaproxyNsChangeStuck
        expr: haproxy_ns_load_balancer_pending_seconds > 120
        labels: {severity: warning}
        annotations:
          summary: A change to {{ $labels.lb_id }} has been PENDING for two minutes
          description: "`octavia-haproxy-ns show {{ $labels.lb_id }}` says what it waits for."

      - alert: HaproxyNsStepsFailing
        expr: increase(haproxy_ns_steps_failed_total[10m]) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The leader's work keeps being broken off
          description: Its log names the calls to Neutron or the database that fail.

      - alert: HaproxyNsDrainStuck
        expr: haproxy_ns_host_draining == 1 and haproxy_ns_host_instances > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The draining host {{ $labels.host }} still has instances
          description: "`octavia-haproxy-ns drain {{ $labels.host }}` tries again and gives the reasons."

      # A zone in which some host has no capacity set is never full.
      - alert: HaproxyNsZoneNearlyFull
        expr: >-
          sum by (zone) (haproxy_ns_host_load) + max by (zone) (haproxy_ns_host_capacity)
          > sum by (zone) (haproxy_ns_host_capacity * (1 - haproxy_ns_host_draining) * haproxy_ns_host_up)
          unless on (zone) (haproxy_ns_host_up == 1 unless haproxy_ns_host_capacity)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Zone {{ $labels.zone }} has no room for the loss of its largest host
          description: Add a host, or raise `capacity`.
