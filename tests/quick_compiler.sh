#!/bin/sh
# The compiler that the tests give KeOps, whose own flags are -O3 -flto=auto. Most of that work goes
# into pybind11, so optimising only the formula takes it from about 11 s to 5 s. The last flags win.
exec g++ "$@" -Og -fno-lto -include "$(dirname "$0")/quick_compiler.h"
