# Active and standby. Give this same file to the hosts lb1 and lb2.
vip_address: 192.0.2.13
vip_network: {bridge: br-lb, cidr: 192.0.2.0/24}
additional_vips:
  - {ip_address: "2001:db8::13", cidr: "2001:db8::/64"}
member_networks:
  - {bridge: br-app, cidr: 198.51.100.0/24}
instances:
  - {host: lb1, address: 192.0.2.14, additional_addresses: [198.51.100.14]}
  - {host: lb2, address: 192.0.2.15, additional_addresses: [198.51.100.15]}
listeners:
  - {protocol: HTTP, protocol_port: 80, default_pool: web}
pools:
  - name: web
    protocol: HTTP
    lb_algorithm: ROUND_ROBIN
    session_persistence: {type: SOURCE_IP}
    healthmonitor: {type: HTTP, delay: 2, timeout: 2, max_retries: 2}
    members:
      - {address: 198.51.100.31, protocol_port: 8000}
      - {address: 198.51.100.32, protocol_port: 8000}
