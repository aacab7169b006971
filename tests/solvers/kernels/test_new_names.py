"""A kernel or a back end that is only partly added fails clearly, and never runs as another."""

import pytest
import torch

import oracles
from scalerfm_solvers._kernels import BACKENDS, KERNELS, Products, TritonProducts, products
from scalerfm_solvers._kernels.keops.products import KeopsProducts
from scalerfm_solvers._machine import HOST
from scalerfm_solvers._neighbours import solve_local


def test_every_kernel_has_an_oracle():
    """Tests in other folders take their kernels from the oracles."""
    assert set(oracles.PROFILES) == set(KERNELS)


def test_the_simd_loops_refuse_a_kernel_that_they_lack(monkeypatch):
    monkeypatch.setattr(products, "KERNELS", ("cosine", *KERNELS))
    cosine = Products("cosine", "cpu")
    x = torch.ones(3, 2, dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="kernel='cosine' has no SIMD formula"):
        cosine.matmul(x, x, x)
    with pytest.raises(NotImplementedError, match="kernel='cosine' has no SIMD formula"):
        solve_local(cosine, x[..., None], x, x)


@pytest.mark.parametrize("backend", [KeopsProducts, TritonProducts])
def test_a_back_end_for_cards_refuses_a_kernel_that_it_lacks(backend):
    with pytest.raises(NotImplementedError, match=r"kernel='cosine' has no (KeOps|Triton) formula"):
        backend("cosine", HOST)


def test_a_back_end_with_only_a_name_is_not_taken_for_auto(monkeypatch):
    monkeypatch.setattr(products, "BACKENDS", (*BACKENDS, "abacus"))
    with pytest.raises(NotImplementedError, match=r"backend='abacus' has no case"):
        Products("laplace", "abacus").check()
