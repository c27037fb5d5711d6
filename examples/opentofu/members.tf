locals {
  pools = merge(openstack_lb_pool_v2.web, { dns = openstack_lb_pool_v2.dns })
  members = merge([
    for pool, servers in var.members :
    { for server in servers : "${pool} ${server.address}:${server.port}" => merge(server, { pool = pool }) }
  ]...)
}

# Not openstack_lb_members_v2: Octavia's API can deadlock when a batch of members meets the creation of another object.
resource "openstack_lb_member_v2" "server" {
  for_each      = local.members
  pool_id       = local.pools[each.value.pool].id
  address       = each.value.address
  protocol_port = each.value.port
  subnet_id     = var.member_subnet_id
}
