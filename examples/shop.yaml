# Two networks, both address families, layer 7 policies, monitors and UDP. tls/ has the rest.
name: Shop
description: The storefront, its API and its name servers
tags: [production]
vip_address: 192.0.2.11
vip_network:
  bridge: br-lb
  cidr: 192.0.2.0/24
  gateway_ip: 192.0.2.1
  mtu: 1450
  host_routes:
    - {destination: 203.0.113.0/24, nexthop: 192.0.2.254}
additional_vips:
  - {ip_address: "2001:db8::11", cidr: "2001:db8::/64", gateway_ip: "2001:db8::1"}
member_networks:
  - {bridge: br-app, cidr: 198.51.100.0/24, address: 198.51.100.2}
tuning: {threads: 2, max_connections: 4000}
access_log: true

listeners:
  - name: storefront
    protocol: HTTP
    protocol_port: 80
    default_pool: web
    connection_limit: 3000
    timeout_client_data: 3600000
    timeout_member_data: 3600000
    insert_headers: {X-Forwarded-For: true, X-Forwarded-Proto: true}
    l7policies:
      - action: REJECT
        rules:
          - {type: PATH, compare_type: STARTS_WITH, value: /admin}
          - {type: HOST_NAME, compare_type: EQUAL_TO, value: admin.shop.example, invert: true}
      - action: REDIRECT_TO_POOL
        redirect_pool: api
        rules:
          - {type: HEADER, key: X-Api-Version, compare_type: REGEX, value: "^[0-9]+$"}
  - name: dns
    protocol: UDP
    protocol_port: 53
    default_pool: dns
  - name: metrics
    protocol: PROMETHEUS
    protocol_port: 9100
    allowed_cidrs: [192.0.2.0/24, "2001:db8::/32"]

pools:
  - name: web
    protocol: HTTP
    lb_algorithm: LEAST_CONNECTIONS
    session_persistence: {type: APP_COOKIE, cookie_name: session}
    healthmonitor:
      type: HTTP
      delay: 2
      timeout: 1
      max_retries: 2
      max_retries_down: 3
      url_path: /health
      expected_codes: 200-204
    members:
      - {address: 198.51.100.21, protocol_port: 8000, weight: 3}
      - {address: 198.51.100.22, protocol_port: 8000, monitor_port: 8001}
      - {address: 198.51.100.23, protocol_port: 8000, backup: true}
  - name: api
    protocol: HTTP
    lb_algorithm: ROUND_ROBIN
    members:
      - {address: 198.51.100.31, protocol_port: 8000}
  - name: dns
    protocol: UDP
    lb_algorithm: SOURCE_IP_PORT
    healthmonitor: {type: UDP-CONNECT, delay: 3, timeout: 1, max_retries: 2}
    members:
      - {address: 198.51.100.41, protocol_port: 53}
