# Each target installs what it needs into .venv first.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
KERNELS := setup.py $(shell find csrc -type f)

# A preset OPENBLAS_CORETYPE slows the peers. So does none, where faiss's OpenBLAS does not know the processor.
BENCH_ENV := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE
BEST_BLAS := $(shell grep -qs avx512f /proc/cpuinfo && echo OPENBLAS_CORETYPE=SkylakeX)
ONLY_AVX2 := FASTML_SIMD=avx2 OPENBLAS_CORETYPE=Haswell FAISS_OPT_LEVEL=avx2 FAISS_SIMD_LEVEL=AVX2 \
	MKL_ENABLE_INSTRUCTIONS=AVX2 ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 \
	NPY_DISABLE_CPU_FEATURES="X86_V4 AVX512_ICL AVX512_SPR"
BENCH := .venv/bin/pytest benchmarks/test_*.py -q --benchmark-quiet -k "$(JOBS)"

.PHONY: demo test lint sanitize wheel sweep sweep-avx2 bench bench-avx2 bench-memory bench-cost-model study text-study

demo: .venv/built
	.venv/bin/python examples/demo.py

test: lint
	.venv/bin/pytest -q -n auto

lint: .venv/built .venv/extra-test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/cython-lint $(filter %.pyx %.pxd,$(KERNELS))
	.venv/bin/mypy
	.venv/bin/stubtest fastml._kernels --mypy-config-file pyproject.toml --allowlist tests/stubtest_allowlist.txt

# A second build, with bounds checks and sanitizers. Python itself has none, so their runtime is loaded first.
sanitize: .venv/built .venv/extra-test
	mkdir -p build/checked
	cp -pR csrc setup.py pyproject.toml README.md CHANGELOG.md LICENSE tests examples docs build/checked
	tar -c --exclude='*.so' --exclude=__pycache__ fastml | tar -x -C build/checked
	cd build/checked && export FASTML_CHECKED=1 && python setup.py -q build_ext --inplace && \
		LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so.6)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
		python -m pytest -q -n auto --capture=sys -W error::pytest.PytestUnraisableExceptionWarning -k "$(JOBS)"

# The wheel is built from the sdist, which shows that the sdist is complete.
wheel: .venv/extra-wheel
	rm -rf dist build/plain
	python -m build --outdir build/plain
	abi3audit --strict build/plain/*.whl
	auditwheel repair --strip --wheel-dir dist build/plain/*.whl
	mv build/plain/*.tar.gz dist

sweep: .venv/built .venv/extra-test
	$(BENCH_ENV) $(BEST_BLAS) .venv/bin/python -m benchmarks.sweep

sweep-avx2: .venv/built .venv/extra-test
	$(BENCH_ENV) $(ONLY_AVX2) .venv/bin/python -m benchmarks.sweep

bench: .venv/built .venv/extra-test .venv/extra-bench .venv/superkmeans
	$(BENCH_ENV) $(BEST_BLAS) $(BENCH) --benchmark-json=.venv/bench.json

bench-avx2: .venv/built .venv/extra-test .venv/extra-bench .venv/superkmeans
	$(BENCH_ENV) $(ONLY_AVX2) $(BENCH) --benchmark-json=.venv/bench-avx2.json

study: .venv/built .venv/extra-test .venv/extra-bench
	$(BENCH_ENV) $(BEST_BLAS) .venv/bin/python -m benchmarks.study docs/images/noise.png

text-study: .venv/built .venv/extra-test .venv/extra-bench
	$(BENCH_ENV) $(BEST_BLAS) .venv/bin/python -m benchmarks.text_study docs/images/text-curves.png

bench-memory: .venv/built .venv/extra-test .venv/extra-bench
	.venv/bin/python -m benchmarks.clustering_memory
	.venv/bin/python -m benchmarks.tree_memory
	.venv/bin/python -m benchmarks.text_memory

bench-cost-model: .venv/built .venv/extra-test
	.venv/bin/python -m benchmarks.cost_model

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q --upgrade "setuptools>=84" "Cython>=3.3"
	.venv/bin/pip install -q --no-build-isolation -e .
	touch $@ .venv/built

.venv/built: $(KERNELS) | .venv/installed
	.venv/bin/python setup.py -q build_ext --inplace
	touch $@

# This peer has no wheel for a later Python.
.venv/superkmeans: | .venv/installed
	PYENV_VERSION=3.13 python3.13 -m venv $@
	$@/bin/pip install -q superkmeans || (rm -r $@ && false)

.venv/extra-%: .venv/installed
	.venv/bin/python -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" > $@.txt
	.venv/bin/pip install -q -r $@.txt
	touch $@
