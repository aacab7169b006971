#!/bin/sh
# The compiler that the tests give KeOps, whose own flags are -O3 -flto=auto. The last flags win, and
# these take a formula from about 11 s to 5 s.
exec g++ "$@" -Og -fno-lto
