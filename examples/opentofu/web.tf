resource "openstack_lb_listener_v2" "web" {
  for_each = {
    http  = { protocol = "HTTP", port = 80, certificate = null }
    https = { protocol = "TERMINATED_HTTPS", port = 443, certificate = var.certificate_ref }
  }
  name                      = each.key
  loadbalancer_id           = openstack_lb_loadbalancer_v2.site.id
  protocol                  = each.value.protocol
  protocol_port             = each.value.port
  default_tls_container_ref = each.value.certificate
  default_pool_id           = openstack_lb_pool_v2.web["web"].id
  allowed_cidrs             = var.allowed_cidrs
  insert_headers            = { X-Forwarded-For = "true" }
}

resource "openstack_lb_pool_v2" "web" {
  for_each        = toset(["web", "api"])
  name            = each.key
  loadbalancer_id = openstack_lb_loadbalancer_v2.site.id
  protocol        = "HTTP"
  lb_method       = var.algorithm
}

resource "openstack_lb_monitor_v2" "web" {
  for_each    = openstack_lb_pool_v2.web
  pool_id     = each.value.id
  type        = "HTTP"
  url_path    = "/"
  delay       = 5
  timeout     = 3
  max_retries = 1
}

resource "openstack_lb_l7policy_v2" "api" {
  for_each         = openstack_lb_listener_v2.web
  listener_id      = each.value.id
  action           = "REDIRECT_TO_POOL"
  redirect_pool_id = openstack_lb_pool_v2.web["api"].id
}

resource "openstack_lb_l7rule_v2" "api" {
  for_each     = openstack_lb_l7policy_v2.api
  l7policy_id  = each.value.id
  type         = "PATH"
  compare_type = "STARTS_WITH"
  value        = var.api_prefix
}
