"""Build the kernels in csrc/. All other configuration is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

SOURCE_DIRECTORY = Path("csrc")
GENERATED_DIRECTORY = Path("build/cython")
# Holds one copy of Cython's memoryview code for all kernels.
SHARED_UTILITY_MODULE = "fastml._kernels._views"
# The only extension that links the C sources.
SIMD_MODULE = "fastml._kernels.core.simd"
# Set by `make sanitize`.
IS_CHECKED = bool(os.environ.get("FASTML_CHECKED"))
N_JOBS = os.process_cpu_count()

SANITIZER_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"] if IS_CHECKED else []
# Exact distances must round identically on every processor, so fused multiply-add contraction is disabled.
COMPILE_FLAGS = ["-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", *SANITIZER_FLAGS]
COMPILE_FLAGS += ["-O1", "-g1"] if IS_CHECKED else ["-O3", "-g0"]
CYTHON_DIRECTIVES = {
    "boundscheck": IS_CHECKED,
    "wraparound": False,
    "initializedcheck": IS_CHECKED,
    "cdivision": True,
    "auto_pickle": False,
    "show_performance_hints": not IS_CHECKED,
}


def find_sources(pattern):
    return sorted(path.as_posix() for path in SOURCE_DIRECTORY.rglob(pattern))


def make_extension(name, source):
    is_simd = name == SIMD_MODULE
    return Extension(
        name,
        [source, *(find_sources("simd/*.c") if is_simd else [])],
        include_dirs=[str(SOURCE_DIRECTORY)],
        depends=find_sources("*.h" if is_simd else "simd.h"),
        define_macros=[("Py_LIMITED_API", "0x030E0000")],
        py_limited_api=True,
        extra_compile_args=COMPILE_FLAGS,
        extra_link_args=SANITIZER_FLAGS,
    )


def get_module_name(source):
    return ".".join(Path(source).relative_to(SOURCE_DIRECTORY).with_suffix("").parts)


# Cython's worker processes import this file.
if __name__ == "__main__":
    GENERATED_DIRECTORY.mkdir(parents=True, exist_ok=True)
    extensions = [make_extension(get_module_name(source), source) for source in find_sources("*.pyx")]
    extensions.append(make_extension(SHARED_UTILITY_MODULE, (GENERATED_DIRECTORY / "_views.c").as_posix()))
    setup(
        ext_modules=cythonize(
            extensions,
            nthreads=N_JOBS,
            include_path=[str(SOURCE_DIRECTORY)],
            build_dir=str(GENERATED_DIRECTORY),
            compiler_directives=CYTHON_DIRECTIVES,
            shared_utility_qualified_name=SHARED_UTILITY_MODULE,
        ),
        options={"bdist_wheel": {"py_limited_api": "cp314"}, "build_ext": {"parallel": N_JOBS}},
    )
