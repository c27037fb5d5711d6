# Each target installs what it needs. Those that make namespaces need root, and use sudo to get it.

AGENT := $(CURDIR)/target/debug/lbaas-agent
RELEASE := $(CURDIR)/target/release/lbaas-agent
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env env "PATH=$(PATH)")
# Only the tests run as root, so that the build stays the user's.
TEST_RUNNER := $(if $(AS_ROOT),--config 'target."cfg(unix)".runner="sudo --preserve-env"')
# Passed on to the test runner, the fuzzer or the benchmark, as in `make test OPTIONS=udp`.
OPTIONS :=

.PHONY: build release demo lint test test-provider test-packages fuzz interop interop-neutron interop-octavia tempest \
	deb lab-environments bench bench-packages bench-cloud \
	bench-traffic bench-changes bench-scale bench-pairs bench-tuning bench-neutron bench-octavia
# Labs and benchmarks each want the whole machine.
.NOTPARALLEL:

build:
	scripts/install-packages gcc libc6-dev libssl-dev libpcre2-dev pkg-config
	cargo build --locked

release:
	scripts/install-packages gcc libc6-dev libssl-dev libpcre2-dev pkg-config
	cargo build --locked --release

demo: build
	scripts/install-packages haproxy keepalived nftables iproute2 curl
	$(AS_ROOT) scripts/demo $(AGENT)

test-packages:
	scripts/install-packages gcc libc6-dev libssl-dev libpcre2-dev pkg-config $$(cat scripts/test-packages)

lint: test-packages
	scripts/install-tool cargo-deny
	scripts/lint

test: lint
	$(AS_ROOT) scripts/fetch-haproxies
	$(AS_ROOT) scripts/fetch-rabbitmq
	$(AS_ROOT) scripts/fetch-systemd-root
	scripts/install-tool cargo-deb
	cargo nextest --version >/dev/null 2>&1 || cargo install --locked cargo-nextest
	cargo nextest run --locked $(TEST_RUNNER) $(OPTIONS)
	$(if $(OPTIONS),,$(MAKE) --no-print-directory test-provider)

test-provider: test-packages
	$(AS_ROOT) scripts/test-provider

fuzz:
	scripts/install-packages g++
	scripts/install-tool cargo-fuzz
	scripts/fuzz $(OPTIONS)

lab-environments: test-packages
	$(AS_ROOT) tests/neutron/lab/neutron-lab install-python
	$(AS_ROOT) tests/octavia/lab/octavia-lab install-python
	$(AS_ROOT) tests/octavia/lab/octavia-lab install-switch

interop: interop-neutron interop-octavia

interop-neutron: build test-packages
	$(AS_ROOT) tests/neutron/run $(AGENT) $(OPTIONS)

interop-octavia: build test-packages
	$(AS_ROOT) tests/octavia/run $(AGENT) $(OPTIONS)

tempest: build test-packages
	$(AS_ROOT) tests/octavia/run-tempest $(AGENT) $(OPTIONS)

deb: release
	scripts/install-packages dpkg-dev
	scripts/install-tool cargo-deb
	scripts/cargo-deb $(RELEASE) --output target/debian/

bench: bench-traffic bench-changes bench-scale bench-pairs bench-tuning bench-neutron bench-octavia bench-cloud

bench-packages: test-packages
	scripts/install-packages $$(cat scripts/bench-packages)
	$(AS_ROOT) tests/octavia/lab/octavia-lab install-python

bench-traffic: bench-packages

bench-traffic bench-changes bench-scale bench-pairs bench-tuning bench-neutron bench-octavia: bench-%: \
		release test-packages
	$(AS_ROOT) bench/$*.py $(RELEASE) $(OPTIONS)

bench-cloud: release test-packages
	$(AS_ROOT) bench/large_cloud.py $(RELEASE) $(OPTIONS)
