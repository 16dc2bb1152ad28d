# Each target installs what it needs into .venv. To use an environment that you already have, and install
# nothing, name its interpreter: make test PYTHON=python3
PYTHON = .venv/bin/python
PYTEST_FLAGS = -n auto --maxprocesses 8 --dist worksteal

# pip is told to compile nothing, which saves minutes on torch, so Python must cache what it does import.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = $(PYTHON) -m pip install --no-compile

.PHONY: demo test test-gpu test-oldest lint extension

demo:
	$(PYTHON) examples/demo.py $(if $(IMAGES),"$(IMAGES)") --output demo-output

test:
	$(PYTHON) -m pytest $(PYTEST_FLAGS)

test-gpu:
	$(PYTHON) -c "import torch; torch.cuda.is_available() or exit('make test-gpu needs a CUDA device')"
	$(PYTHON) -m pytest -m gpu tests
	$(if $(IMAGES),$(PYTHON) -m tools.check_kernels "$(IMAGES)")
	$(PYTHON) -m tools.bench.device --gpu $(if $(IMAGES),--images "$(IMAGES)")

# The same tests, in .venv-oldest, on the oldest versions that pyproject.toml allows.
test-oldest: .venv-oldest/has-test
	$(MAKE) test PYTHON=.venv-oldest/bin/python

lint:
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy

demo test test-gpu: extension

extension:
	$(PYTHON) setup.py --quiet build_ext --inplace

ifeq ($(origin PYTHON),file)
demo extension: .venv/has-package
test test-gpu: .venv/has-test
lint: .venv/has-lint
else
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
endif

.venv/has-package: pyproject.toml
	python3 -m venv .venv
	$(INSTALL) "setuptools>=77" --editable .
	touch $@

# Each install compiles the extension, so one for everything is quicker.
.venv/has-all: pyproject.toml
	python3 -m venv .venv
	$(INSTALL) "setuptools>=77" --editable ".[test,lint]"
	touch .venv/has-package .venv/has-test .venv/has-lint $@

.venv/has-%: .venv/has-package
	$(INSTALL) --editable ".[$*]"
	touch $@

.venv-oldest/has-test: pyproject.toml
	python3 -m venv --clear .venv-oldest
	python3 tools/oldest.py > .venv-oldest/constraints.txt
	.venv-oldest/bin/python -m pip install --no-compile --only-binary :all: \
		--constraint .venv-oldest/constraints.txt "setuptools>=77" --editable ".[test]"
	touch $@
