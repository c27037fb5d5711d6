# Prometheus alert rules. They expect the agents to be scraped under the job name lbaas-agent.
groups:
  - name: lbaas-agent
    rules:
      - alert: LbaasAgentDown
        expr: up{job="lbaas-agent"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer
          description: Its load balancers serve on, but nothing changes or repairs them. Run `lbaas-agent doctor` there.

      - alert: LbaasBrokerUnusable
        expr: lbaas_broker_connected == 0 or lbaas_broker_blocked == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot use the broker
          description: Tenants' changes stay PENDING until it can. `lbaas-agent doctor` gives the cause.

      - alert: LbaasCallsFailing
        expr: sum by (instance) (increase(lbaas_rpc_failures_total[10m])) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Calls from {{ $labels.instance }} to the server keep failing
          description: The agent's log names the calls. Look at the server's load and its RPC workers.

      - alert: LbaasQueueStuck
        expr: lbaas_queue_depth > 0 and on (instance) increase(lbaas_pass_duration_seconds_count[5m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Work waits on {{ $labels.instance }} and none finishes
          description: See what the agent waits for in its log.

      - alert: LbaasHaproxyKeepsDying
        expr: increase(lbaas_respawns_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: haproxy keeps dying on {{ $labels.instance }}
          description: The agent's log names the load balancer. A memory limit that is too low is the usual cause.

      - alert: LbaasLogLinesDropped
        expr: increase(lbaas_log_lines_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Log lines are dropped at {{ $labels.at }} on {{ $labels.instance }}
          description: The log's reader or disk is stalled, full or too slow, or an access log floods it.

      - alert: LbaasChangeNotServed
        expr: lbaas_load_balancer_faults > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Load balancer {{ $labels.lb_id }} is not as its owner asked
          description: Run `lbaas-agent status {{ $labels.lb_id }}` on {{ $labels.instance }} for the reason.

      - alert: LbaasListenerDown
        expr: lbaas_listener_status{status="ERROR"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Listener {{ $labels.listener }} of {{ $labels.lb_id }} cannot serve
          description: All its members are down, or its haproxy is. Run `lbaas-agent status {{ $labels.lb_id }}`.

      - alert: LbaasTwoActiveInstances
        # The second half holds where the hosts cannot hear each other.
        expr: >-
          max by (lb_id, vip) (lbaas_load_balancer_active_instances) > 1
          or count by (lb_id, vip) (lbaas_load_balancer_role{role="active"} and on (instance, lb_id) lbaas_load_balancer_active_instances) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: More than one instance of {{ $labels.lb_id }} has {{ $labels.vip }}
          description: A host is cut off from that network, or VRRP does not pass. Run `lbaas-agent status {{ $labels.lb_id }}` on each.

      - alert: LbaasNoStandby
        expr: lbaas_load_balancer_standby_instances == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Load balancer {{ $labels.lb_id }} has no standby, as seen from {{ $labels.instance }}
          description: One more failure stops it. Run `lbaas-agent status {{ $labels.lb_id }}` on each of its hosts.

      - alert: LbaasTakeover
        expr: increase(lbaas_load_balancer_takeovers_total[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: Load balancer {{ $labels.lb_id }} has moved to {{ $labels.instance }}
          description: Unless that was a drain, the log of the host that had it says why.

      - alert: LbaasVersionsDiffer
        expr: lbaas_peer_version_differs == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Load balancer {{ $labels.lb_id }} differs between {{ $labels.instance }} and {{ $labels.peer }}
          description: A takeover would change what is served. Give both hosts the same file and certificates.

      - alert: LbaasMemberDown
        expr: lbaas_member_status{status="ERROR"} == 1
        for: 10m
        labels: {severity: info}
        annotations:
          summary: Member {{ $labels.member }} of {{ $labels.lb_id }} fails its checks
          description: Run `lbaas-agent status {{ $labels.lb_id }}` for the last check's result.

      - alert: LbaasCertificateExpiring
        expr: lbaas_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: A certificate of {{ $labels.lb_id }} has less than two weeks left
          description: Run `lbaas-agent status {{ $labels.lb_id }}` to see which. Renewal drops no connection.
