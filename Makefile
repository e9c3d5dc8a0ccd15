PYTHON ?= python3
BIN := .venv/bin
PROTO_BIN := .venv-protos/bin
STUBS ?= client

.PHONY: demo test lint stubs check-stubs check-clients sweep soak bench bench-features bench-peers agreement gpu-export gpu-replay check-install check-image constraints

demo: .venv/.installed
	@$(BIN)/gradserve demo

test: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

sweep: .venv/.installed
	$(BIN)/pytest -m sweep -s

soak: .venv/.installed
	$(BIN)/python -m benchmarks.soak

bench: .venv/.installed bench-peers
	$(BIN)/python -m benchmarks.compare $(ARGS)

bench-peers: build/peers/tensorflow/.installed build/peers/torch/.installed

agreement: .venv/.installed build/peers/torch/.installed
	$(BIN)/python -m benchmarks.agreement

bench-features: .venv/.installed
	$(BIN)/python -m benchmarks.features
	$(BIN)/python -m benchmarks.transport

gpu-export: .venv/.installed
	$(BIN)/python -m benchmarks.gpu_export

# Runs where there are JAX, NumPy and PyTorch, and needs nothing of the project's own environment.
gpu-replay:
	$(PYTHON) -m benchmarks.gpu_replay $(ARGS)

lint: .venv/.installed .venv-protos/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(PROTO_BIN)/buf lint protos
	$(PROTO_BIN)/buf breaking protos --against protos/released.binpb

stubs: .venv-protos/.installed
	PATH="$(PROTO_BIN):$$PATH" $(PROTO_BIN)/python -m grpc_tools.protoc -I protos \
		--python_out=$(STUBS) --grpc_python_out=$(STUBS) --mypy_out=$(STUBS) --mypy_grpc_out=$(STUBS) \
		gradserve/v1/explain.proto

check-stubs:
	rm -rf build/stubs && mkdir -p build/stubs
	$(MAKE) stubs STUBS=build/stubs
	diff -r -x __pycache__ -x __init__.py build/stubs/gradserve/v1 client/gradserve/v1

# Needs grpcurl, Node, and the package registries.
check-clients: .venv/.installed .venv-protos/.installed
	PATH="$(abspath $(PROTO_BIN)):$$PATH" $(BIN)/pytest tests/client/check_*.py

check-image:
	deploy/check-image.sh

# Pins what the image installs, for its Python. ARGS=--upgrade moves every pin to the newest release.
constraints: build/uv/.installed
	build/uv/bin/uv pip compile pyproject.toml constraints.in --extra gpu \
		--python-version 3.11 --python-platform linux --only-binary :all: \
		--quiet --no-annotate --custom-compile-command 'make constraints' --output-file constraints.txt $(ARGS)

check-install:
	PYTHON=$(PYTHON) tests/check_install.sh

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

build/peers/%/.installed: benchmarks/peers/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

build/uv/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'uv>=0.14,<1'
	touch $@

# Stubs need a runtime as new as their generator, so this is the oldest that the client supports.
.venv-protos/.installed:
	$(PYTHON) -m venv .venv-protos
	$(PROTO_BIN)/pip install --quiet grpcio-tools==1.74.0 mypy-protobuf==5.1.0 'buf-bin>=1.75,<2'
	touch $@
