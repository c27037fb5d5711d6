variable "name" {
  type    = string
  default = "site"
}

variable "vip_subnet_id" {
  description = "A subnet whose router has a gateway on the external network"
  type        = string
}

variable "external_network" {
  description = "The name of the network that has the floating IPs"
  type        = string
}

variable "member_subnet_id" {
  description = "The members' subnet. It needs no route to the VIP's"
  type        = string
}

variable "members" {
  description = "The servers of the three pools"
  type = object({
    web = list(object({ address = string, port = number }))
    api = list(object({ address = string, port = number }))
    dns = list(object({ address = string, port = number }))
  })
}

variable "certificate_ref" {
  description = "The URL of a PKCS#12 secret in Barbican"
  type        = string
}

variable "algorithm" {
  type    = string
  default = "ROUND_ROBIN"
}

variable "api_prefix" {
  type    = string
  default = "/api"
}

variable "allowed_cidrs" {
  description = "Who may connect"
  type        = list(string)
  default     = ["0.0.0.0/0"]
}
