# A web site behind a floating IP: HTTP and HTTPS, a pool of its own for /api, health checks, and DNS over UDP.
#
#   export OS_CLOUD=mine
#   tofu init
#   tofu apply      # asks for the variables; or put them in terraform.tfvars
#
# Terraform takes the same files. Early 1.x versions of the OpenStack provider also need OS_USE_OCTAVIA=true.

terraform {
  required_providers {
    openstack = {
      source  = "terraform-provider-openstack/openstack"
      version = ">= 1.31"
    }
  }
}

resource "openstack_lb_loadbalancer_v2" "site" {
  name = var.name
  # The only line that is particular to this provider.
  loadbalancer_provider = "haproxy_ns"
  vip_subnet_id         = var.vip_subnet_id
}

resource "openstack_networking_floatingip_v2" "site" {
  pool    = var.external_network
  port_id = openstack_lb_loadbalancer_v2.site.vip_port_id
}

output "id" {
  value = openstack_lb_loadbalancer_v2.site.id
}

output "address" {
  value = openstack_networking_floatingip_v2.site.address
}
