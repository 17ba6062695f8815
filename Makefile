# Installs missing packages and calls CMake, which also works alone: see docs/install.md.
BUILD ?= build
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
# More for the Python tests: with `torch` they cover convprim.torch.
PIP_PACKAGES ?=

.PHONY: all demo test lenet resnet bench lint configure clean
.NOTPARALLEL:
build_target = cmake --build "$(BUILD)" --parallel $(JOBS) --target $(1)

all: configure
	$(call build_target,all)

demo: configure
	$(call build_target,convprim_installed convprim_demo)
	"$(BUILD)/bin/convprim_demo"

test: configure
	scripts/install-packages python3-dev python3-venv
	scripts/configure-python "$(BUILD)" $(PIP_PACKAGES)
	$(call build_target,all)
	ctest --test-dir "$(BUILD)" --parallel $(JOBS) --output-on-failure --no-tests=error

lenet resnet: configure
	$(if $(findstring --data,$(ARGS)),,scripts/install-packages dataset-fashion-mnist)
	$(call build_target,$@)
	"$(BUILD)/bin/$@" $(ARGS)

bench: configure
	$(call build_target,convprim_bench)
	"$(BUILD)/bin/convprim_bench" $(ARGS)

lint: configure
	scripts/install-packages clang-format clang-tidy-22 python3 git
	scripts/lint --build "$(BUILD)" $(FILES)

configure:
	scripts/install-packages g++ cmake ninja-build libeigen3-dev libcli11-dev nlohmann-json3-dev zlib1g-dev catch2 python3
	cmake -S . -B "$(BUILD)" $(if $(wildcard $(BUILD)/CMakeCache.txt),,-G Ninja -DCONVPRIM_ARCHITECTURES=native) $(CMAKE_FLAGS)

clean:
	cmake --build "$(BUILD)" --target clean
