# TLS from clients and to members. `sh make-certificates` writes the files that it names.
vip_address: 192.0.2.12
vip_network: {bridge: br-lb, cidr: 192.0.2.0/24}

listeners:
  - name: redirect
    protocol: HTTP
    protocol_port: 80
    l7policies:
      - action: REDIRECT_PREFIX
        redirect_prefix: https://shop.example
        redirect_http_code: 301
        rules:
          - {type: PATH, compare_type: STARTS_WITH, value: /}
  - name: https
    protocol: TERMINATED_HTTPS
    protocol_port: 443
    default_pool: web
    default_tls_container_ref: {certificate: certs/shop.crt, private_key: certs/shop.key}
    sni_container_refs: [certs/admin.p12]
    tls_versions: [TLSv1.2, TLSv1.3]
    alpn_protocols: [h2, http/1.1]
    hsts_max_age: 365d
    client_authentication: OPTIONAL
    client_ca_tls_container_ref: certs/ca.crt
    insert_headers: {X-Forwarded-Proto: true, X-SSL-Client-CN: true}

pools:
  - name: web
    protocol: HTTP
    lb_algorithm: ROUND_ROBIN
    tls_enabled: true
    ca_tls_container_ref: certs/ca.crt
    members:
      - {address: 192.0.2.21, protocol_port: 8443}
