// pybind11 comes first, so that only what follows it is optimised. KeOps's trial of OpenMP lacks it.
#if __has_include(<pybind11/pybind11.h>)
#include <pybind11/pybind11.h>
#endif
#pragma GCC optimize("O3")
