# Each target sets up what it needs, inside this folder. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
FIRST_RELEASE := 75db2dc
LAST_RELEASE := 5b76cd9

.PHONY: demo refund approvals picture test lint js old-sdks agents lowest simulate simulate-queue bench soak soak-recovery fuzz mutate

demo: .venv/base
	$(BIN)/python -m examples.room_desk.demo

refund: .venv/base
	$(BIN)/python -m examples.refund.demo

approvals: .venv/base
	$(BIN)/python -m examples.approval_desk.demo

picture: .venv/test
	$(BIN)/python docs/picture.py

test: .venv/test
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/test
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports --no-cache

js: tests/js/node_modules examples/proxy/node_modules

old-sdks: .tools/mcp1/ready .tools/release/ready .tools/$(LAST_RELEASE)/ready .tools/git/ready .tools/tasks/ready

agents: .tools/agents/ready

lowest: .tools/lowest/ready .tools/lowest-fastmcp/ready

simulate: .venv/test
	$(BIN)/python -m simulation $(ARGS)

simulate-queue: .tools/tasks/ready
	.tools/tasks/bin/python -m simulation --queue $(ARGS)

bench: .venv/bench tests/js/node_modules
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/bench
	$(BIN)/python -m benchmarks.soak $(ARGS)

soak-recovery: .venv/bench
	$(BIN)/python -m benchmarks.recovery $(ARGS)

fuzz: .venv/fuzz
	$(BIN)/python -m fuzz $(ARGS)

mutate: .venv/mutate
	$(BIN)/python -m mutation $(ARGS)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q 'pip>=25.1'
	$(BIN)/pip install -q -e '.[mcp,sql,proxy,approvals]'
	@touch $@

.venv/test .venv/bench .venv/fuzz .venv/chart .venv/mutate: .venv/%: .venv/base
	$(BIN)/pip install -q -e '.[mcp,fastmcp,redis,postgres,sql,proxy,approvals]' --group $*
	@touch $@

%/node_modules: %/package-lock.json
	cd $* && npm ci --silent
	@touch $@

.tools/mcp1/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q 'mcp>=1.30,<2'
	@touch $@

.tools/agents/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q openai-agents==0.28.0 langchain-mcp-adapters==0.3.2 langchain==1.7.1 langchain-openai==1.8.11 mcp==1.30.0
	@touch $@

.tools/git/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q 'mcp-server-git==2026.10.19'
	@touch $@

# FastMCP lifts the SDK and OpenTelemetry above their own floors, so it has an environment to itself.
.tools/lowest/ready: EXTRAS := mcp,redis,postgres,sql,proxy,approvals
.tools/lowest-fastmcp/ready: EXTRAS := mcp,fastmcp,redis,postgres,sql,proxy,approvals
.tools/lowest/ready .tools/lowest-fastmcp/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install -q uv
	$(@D)/bin/python -m uv pip compile -q pyproject.toml --extra $(EXTRAS) --resolution lowest-direct -o $(@D)/pins.txt
	$(@D)/bin/python -m uv pip install -q --compile-bytecode -r $(@D)/pins.txt -e . --group test
	@touch $@

.tools/tasks/ready: .venv/base
	$(PYTHON) -m venv $(@D)
	$(BIN)/pip --python $(@D)/bin/python install -q -e '.[mcp,redis,sql,proxy,approvals]' 'fastmcp==4.2.8' 'fastmcp-tasks==4.2.8'
	@touch $@

.tools/release/ready: .venv/base
	$(PYTHON) -m venv $(@D)
	$(BIN)/pip --python $(@D)/bin/python install -q 'mrtr-state[mcp,redis,proxy] @ git+file://$(CURDIR)@$(FIRST_RELEASE)'
	@touch $@

.tools/$(LAST_RELEASE)/ready: .venv/base
	$(PYTHON) -m venv $(@D)
	$(BIN)/pip --python $(@D)/bin/python install -q 'mrtr-state[mcp,redis,postgres,proxy] @ git+file://$(CURDIR)@$(LAST_RELEASE)' \
		'fastmcp==4.2.8' 'fastmcp-tasks==4.2.8'
	@touch $@
