"""Selects the instruction set, and holds its table of vector primitives for all kernels."""
import os


def list_instruction_sets():
    """Return the names of the instruction sets that this processor supports, fastest first."""
    names = []
    while fastml_simd_table(len(names)) != NULL:
        names.append(fastml_simd_table(len(names)).name.decode())
    return names


def get_instruction_set():
    """Return the name of the active instruction set."""
    return simd.name.decode()


def get_float64_lanes():
    """Return the number of float64 values per vector in the active instruction set."""
    return simd.lanes64


def has_int8_kernels():
    """Return whether the active instruction set has the int8 tile kernels."""
    return simd.int8.filter_candidates != NULL


def set_instruction_set(name):
    """Make all kernels use the instruction set `name`."""
    global simd
    names = list_instruction_sets()
    if name not in names:
        raise ValueError(
            f"FASTML_SIMD must be an instruction set that this processor supports ({', '.join(names)}); got {name!r}."
        )
    simd = fastml_simd_table(names.index(name))


set_instruction_set(os.environ.get("FASTML_SIMD") or list_instruction_sets()[0])
