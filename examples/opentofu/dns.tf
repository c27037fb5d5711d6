resource "openstack_lb_listener_v2" "dns" {
  name            = "dns"
  loadbalancer_id = openstack_lb_loadbalancer_v2.site.id
  protocol        = "UDP"
  protocol_port   = 53
  allowed_cidrs   = var.allowed_cidrs
}

resource "openstack_lb_pool_v2" "dns" {
  name        = "dns"
  listener_id = openstack_lb_listener_v2.dns.id
  protocol    = "UDP"
  lb_method   = "ROUND_ROBIN"
}
