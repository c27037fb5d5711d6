"""The provider's topics on the broker."""

CONTROLLERS = "haproxy_ns_controllers"
HOSTS = "haproxy_ns_hosts"
ANSWERS = "haproxy_ns_answers"
