# The programs that these targets need are found or installed under $(WINDLASS_TOOLS).
WINDLASS_TOOLS ?= target/tools
override WINDLASS_TOOLS := $(abspath $(WINDLASS_TOOLS))
export WINDLASS_TOOLS

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
TEST_TOOLS := control-plane kubectl helm prometheus python
SMALL_TESTS := $(basename $(notdir $(wildcard tests/*.rs tests/sim/tests/*)))
LONG_TESTS := auditor:: copies:: crashes:: disruption::safety fleet:: installer:: lost_claims:: main_job::a_static_pool_of_200 \
  manual:: migrate:: newer_crds:: observability:: plan::bad_input pools::service rival:: runbooks:: scheduling:: stalls:: upgrade::
LONG_SWEEP := any_write_of_a_replacement
SHELL_SCRIPTS := .ci/run .ci/tools .ci/generate
MUSL := $(shell uname -m)-unknown-linux-musl
IMAGE ?= windlass
CA_BUNDLE ?= /etc/ssl/certs/ca-certificates.crt
PYTHON := $(WINDLASS_TOOLS)/venv/bin/python

.PHONY: help demo test test-e2e test-unit test-long test-scheduler bench-burst bench-scale bench-rounds bench-roll bench-planning bench-consolidation test-reference test-replacement test-autoscaler test-karpenter bench-karpenter chaos soak fuzz build image-files image test-image tools lint generate

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: ## Watch windlass scale a simulated cluster up and down; KEEP=1 leaves it running
	@.ci/tools control-plane $(if $(KEEP),kubectl prometheus)
	$(CARGO) build --locked --workspace --bins
	@$(TARGET)/debug/windlass-sim demo $(if $(KEEP),--keep)

test: tools ## Run the unit tests and the end-to-end tests
	$(CARGO) test --locked --workspace --no-run
	@$(MAKE) --no-print-directory --jobs=2 test-e2e test-unit

# Each test gets a thread at once; the harness decides how many clusters run.
test-e2e: tools ## Run the end-to-end tests alone; ONLY=WORD picks some by name
	$(CARGO) test --locked --workspace --test e2e -- --test-threads=128 $(or $(ONLY),$(LONG_TESTS:%=--skip %))

test-long: tools ## Run the end-to-end tests that `make test` has no time for
	$(CARGO) test --locked --workspace --test e2e -- --test-threads=128 $(LONG_TESTS)

# The steps that only compute are niced, to take the time that the clusters leave.
test-unit: tools ## Run all the other tests
	$(CARGO) test --locked --workspace --quiet $(SMALL_TESTS:%=--test %)
	.ci/generate $(TARGET)/debug/windlass --check
	MAKEFLAGS= $(CARGO) test --locked --workspace --quiet --doc
	GOGC=800 nice $(WINDLASS_TOOLS)/bin/promtool test rules alerts/tests.yaml
	nice $(CARGO) test --locked --workspace --quiet --lib --bins

test-reference: tools ## Run the tests that read the reference material beside the repository
	$(CARGO) test --locked --workspace --test reference -- --skip $(LONG_SWEEP)

test-replacement: tools ## Kill the daemon after every write of a replacement, on five clusters
	$(CARGO) test --locked --workspace --test reference -- $(LONG_SWEEP)

test-autoscaler: ## Run the cluster-autoscaler binary named by CLUSTER_AUTOSCALER against windlass
	@.ci/tools control-plane helm
	$(CARGO) test --locked --workspace --test autoscaler

test-karpenter: ## Hand over to and from KARPENTER, and run its suite KARPENTER_SUITE; see docs/karpenter.md
	@.ci/tools control-plane helm kubectl
	$(CARGO) test --locked --workspace --test karpenter -- --nocapture $(ONLY)

chaos: ## Strike the daemon with FAULTS random faults (1000), from SEED (random)
	@.ci/tools control-plane
	$(CARGO) build --locked --workspace --bins
	$(TARGET)/debug/windlass-sim chaos $(if $(FAULTS),--faults $(FAULTS)) $(if $(SEED),--seed $(SEED))

soak: ## Churn with every feature on, under faults, for DURATION (20m), from SEED (random)
	@.ci/tools control-plane python
	$(CARGO) build --locked --workspace --bins
	$(TARGET)/debug/windlass-sim soak $(if $(DURATION),--duration $(DURATION)) $(if $(SEED),--seed $(SEED))

fuzz: ## Fuzz the parsers ROUNDS (100) times as long as `make test` does, from SEED (the time)
	FUZZ_ROUNDS=$(or $(ROUNDS),100) FUZZ_SEED=$(or $(SEED),$(shell date +%s)) $(CARGO) test --locked --workspace --lib fuzz::

test-scheduler: ## Judge generated plans with the real scheduler, for SEEDS (0..60)
	@.ci/tools control-plane helm
	SCHEDULER_SEEDS=$(or $(SEEDS),0..60) $(CARGO) test --locked --workspace --test e2e generated_workloads -- --nocapture

bench-burst: build ## Create and remove 1,000 simulated nodes and count the calls; takes BENCH_FLAGS
	@.ci/tools control-plane
	$(TARGET)/release/windlass-sim bench burst $(BENCH_FLAGS)

bench-scale: build ## Measure memory and processor time at 1,000 nodes and 10,000 pods; takes BENCH_FLAGS
	@.ci/tools control-plane
	$(TARGET)/release/windlass-sim bench scale $(BENCH_FLAGS)

bench-rounds: build ## Measure memory over ten rounds of 500 nodes up and down; takes BENCH_FLAGS
	@.ci/tools control-plane
	$(TARGET)/release/windlass-sim bench rounds $(BENCH_FLAGS)

bench-roll: build ## Roll a new image through 1,000 simulated nodes; takes BENCH_FLAGS
	@.ci/tools control-plane
	$(TARGET)/release/windlass-sim bench roll $(BENCH_FLAGS)

bench-karpenter: build ## Measure windlass beside KARPENTER; see docs/karpenter.md; takes BENCH_FLAGS
	@.ci/tools control-plane
	$(TARGET)/release/windlass-sim bench karpenter $(BENCH_FLAGS)

bench-planning: ## Time the planner and compare its bills; BENCH_FLAGS=--help lists the options
	$(CARGO) bench --locked --workspace --bench planning -- $(BENCH_FLAGS)

bench-consolidation: ## Time a consolidation pass and compare the bill that it settles at
	$(CARGO) bench --locked --workspace --bench consolidation -- $(BENCH_FLAGS)

build: ## Build both binaries for release
	$(CARGO) build --locked --workspace --release --bins

image-files: ## Build the static binary, and lay out the image's files under target/image/files
	$(CARGO) build --locked --release --package windlass --bin windlass --target $(MUSL)
	rm -rf $(TARGET)/image
	install -D -m 755 $(TARGET)/$(MUSL)/release/windlass $(TARGET)/image/files/usr/local/bin/windlass
	install -D -m 644 $(CA_BUNDLE) $(TARGET)/image/files/etc/ssl/certs/ca-certificates.crt
	install -D -m 644 LICENSE $(TARGET)/image/files/usr/share/doc/windlass/LICENSE

image: image-files ## Build the image IMAGE (windlass) with buildah; needs no Docker daemon and pulls nothing
	buildah build --pull-never --build-context files=$(TARGET)/image/files --output $(TARGET)/image/root --tag $(IMAGE) .
	chmod 755 $(TARGET)/image/root
	buildah inspect --type image $(IMAGE) > $(TARGET)/image/inspect.json

test-image: image ## Run the image with runc, as the chart would, against the simulator
	@.ci/tools control-plane helm
	WINDLASS_IMAGE=$(abspath $(TARGET)/image) $(CARGO) test --locked --workspace --test image

tools: ## Find or install the programs that the tests run
	@.ci/tools $(TEST_TOOLS)

generate: ## Write the rules, boards, references and the chart's CRDs from their sources
	@.ci/tools python
	$(CARGO) build --locked --workspace --bins
	.ci/generate $(TARGET)/debug/windlass
	UPDATE_DOCS=1 $(CARGO) test --locked --workspace --quiet --lib api::reference

lint: ## Check formatting and dependencies, and run the linters
	@.ci/tools shellcheck cargo-deny python
	$(CARGO) fmt --all --check
	$(WINDLASS_TOOLS)/bin/cargo-deny --locked --workspace check --config .ci/deny.toml bans licenses sources
	$(CARGO) clippy --locked --workspace --bins -- -D warnings
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	$(CARGO) clippy --locked --workspace --test reference --test autoscaler --test karpenter --test image -- -D warnings
	$(WINDLASS_TOOLS)/bin/shellcheck $(SHELL_SCRIPTS)
	$(PYTHON) -m ruff format --check --no-cache
	$(PYTHON) -m ruff check --no-cache
	for file in alerts/*.py dashboards/*.py; do $(PYTHON) -m mypy --strict --cache-dir $(TARGET)/mypy $$file || exit; done
