"""One variant of a Triton kernel is made wrong on purpose, after the back end has started well."""

from contextlib import contextmanager

import pytest
import torch

import card
import oracles
from oracles import normal, relative_error
from scalerfm_solvers._kernels import Products, TorchProducts, TritonProducts
from scalerfm_solvers._kernels import products as choice
from scalerfm_solvers._kernels.keops.loading import KeopsError
from scalerfm_solvers._kernels.keops.products import KeopsProducts
from scalerfm_solvers._kernels.triton import products as triton_products
from scalerfm_solvers._kernels.triton.launching import kernels, launch
from scalerfm_solvers._neighbours import build_search, triton_search
from scalerfm_solvers._shards import Rows, in_blocks, placed

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@pytest.fixture(autouse=True)
def started(monkeypatch):
    def no_keops(device):
        raise KeopsError("An emulated card has no KeOps.")

    monkeypatch.setattr(choice, "load_keops", no_keops)
    with card.untried(), card.emulated():
        on_card("auto").check()
        yield


def on_card(backend, kernel="laplace"):
    return Products(kernel, backend, (card.NAME,))


def spoil(monkeypatch, module, wrong_name, wrong_constants, change):
    """``change`` alters the output of each launch that has this name and these constants."""

    def spoiled(name, grid, *arguments, **constants):
        launch(name, grid, *arguments, **constants)
        if name == wrong_name and wrong_constants.items() <= constants.items():
            change(arguments[-2 if name == "gradient" else -3])

    monkeypatch.setattr(module, "launch", spoiled)


@contextmanager
def stepping_down_once(reason):
    with pytest.warns(UserWarning, match=f"Falling back on backend='torch'.*{reason}") as caught:
        yield
    assert len(caught) == 1
    assert type(on_card("auto").on_card(torch.device(card.NAME))) is TorchProducts


def error_of(products, name, d=3, sides=1, dtype=torch.float32):
    x, z = (normal(rows, d, seed=rows, dtype=dtype) / d**0.5 for rows in (40, 30))
    v = normal(30, sides, seed=0)
    free = x.double().requires_grad_()
    dense = oracles.kernel(products.kernel, free, z)
    if name == "matmul":
        return relative_error(products.matmul(x.detach(), z, v), dense.detach() @ v)
    if name == "normal":
        ones = torch.ones(40).double()
        expected = dense.T @ (dense @ v[:, 0] - 1)
        return relative_error(products.normal(x, z, v[:, 0], ones, ones), expected.detach())
    (expected,) = torch.autograd.grad((dense @ v).sum(), free)
    return relative_error(products.gradient(x, z, v[:, 0]), expected)


VARIANTS = {
    "formula": ("matmul", {"KERNEL": "rbf"}, "rbf", {}),
    "width": ("matmul", {"WIDE": True}, "laplace", {"d": 33}),
    "sides": ("matmul", {"SIDES": 16}, "laplace", {"sides": 5}),
    "float64": ("matmul", {"WIDTH": 0}, "laplace", {"dtype": torch.float64}),
    "normal": ("normal", {}, "laplace", {}),
    "gradient": ("gradient", {}, "laplace", {}),
}


@pytest.mark.parametrize(("name", "constants", "kernel", "shape"), VARIANTS.values(), ids=VARIANTS)
def test_a_wrong_variant_is_caught_at_its_first_use(name, constants, kernel, shape, monkeypatch):
    spoil(monkeypatch, triton_products, name, constants, lambda out: out.mul_(1.001))
    assert error_of(on_card("auto"), "matmul") < 1e-5  # another variant, which brings no warning
    with pytest.raises(OSError, match=f"{name} came out wrong.*relative error of 0.001"):
        error_of(on_card("triton", kernel), name, **shape)
    with stepping_down_once(f"{name} came out wrong"):
        for _ in range(2):
            assert error_of(on_card("auto", kernel), name, **shape) < 1e-5


@pytest.mark.parametrize("way", ["_on_cores", "_by_differences"])
def test_both_ways_to_a_distance_are_tried_whichever_the_first_rows_take(way, monkeypatch):
    right = getattr(kernels(), way)
    monkeypatch.setattr(kernels(), way, lambda *arguments: right(*arguments) * 1.02)
    x = 30 * normal(40, 3, seed=0).float()  # which tensor cores leave to differences
    for rows in x, x / 100:
        with card.untried(), pytest.raises(OSError, match="came out wrong"):
            TritonProducts("laplace", torch.device(card.NAME)).matmul(rows, rows + 0.1, rows)


def test_a_variant_that_does_not_compile_steps_down_too(monkeypatch):
    class Unbuildable:
        def __getitem__(self, grid):
            return self

        def __call__(self, *arguments, **constants):
            raise ValueError("at 12:8:\nout of resource: shared memory")

    monkeypatch.setattr(kernels(), "gradient", Unbuildable())
    with stepping_down_once("gradient raised ValueError .out of resource"):
        assert error_of(on_card("auto"), "gradient") < 1e-5


def test_after_triton_a_wrong_keops_is_caught_too(monkeypatch):
    def zeros(self, formula, coefficients, x, z, v):
        return torch.zeros(len(x), v.shape[1], dtype=torch.float64)

    spoil(monkeypatch, triton_products, "matmul", {}, torch.Tensor.zero_)
    monkeypatch.setattr(choice, "load_keops", lambda device: None)
    monkeypatch.setattr(KeopsProducts, "_sum", zeros)
    with pytest.warns(UserWarning) as caught:
        assert error_of(on_card("auto"), "matmul") < 1e-5
    first, second = (str(each.message) for each in caught)
    assert first.startswith("Falling back on backend='keops'. Triton failed")
    assert "backend='torch'. Triton failed" in second
    assert "KeOps failed" in second


@pytest.mark.parametrize("on_cores", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_a_wrong_search_is_caught_and_done_by_torch(on_cores, masked, monkeypatch):
    constants = {"WIDTH": 16 * on_cores, "BY_GROUP": masked}
    spoil(monkeypatch, triton_search, "minima", constants, lambda out: out.copy_(out.flip(1)))
    monkeypatch.setattr(triton_search, "_PAIRS_FOR_CORES", 0 if on_cores else 1 << 40)
    x = normal(500, 3, seed=0).float()
    rows = Rows.of(x, x[:, 0])
    products = on_card("auto")
    search = build_search(products, placed(in_blocks(rows), products.device_names), seed=0)

    def assert_exact(masked):
        found = search.query(products, x[:20], 5, rows.group[:20] if masked else None)
        assert torch.equal(found.position, torch.cdist(x[:20], x).argsort()[:, masked:][:, :5])

    assert_exact(not masked)
    with stepping_down_once("search came out wrong"):
        assert_exact(masked)


AWKWARD = {
    "far from the origin": lambda x: x + 1e4,
    "tiny": lambda x: 1e-9 * x,
    "far apart": lambda x: 1e5 * x,
    "all alike": lambda x: 0 * x + 3,
    "one row": lambda x: x[:1],
    "repeats": lambda x: (4 * x).round(),
    "absurd rows": lambda x: torch.cat([x, torch.tensor([[1e9], [-1e30]]).expand(2, 3)]),
}


@pytest.mark.parametrize("kernel", ["laplace", "rbf"])
@pytest.mark.parametrize("change", AWKWARD.values(), ids=AWKWARD)
def test_awkward_rows_raise_no_false_alarm(change, kernel, monkeypatch):
    monkeypatch.setattr(triton_search, "_PAIRS_FOR_CORES", 0)
    x = change(normal(70, 3, seed=0).float())
    ones = torch.ones(len(x)).double()
    products = on_card("triton", kernel)
    with card.untried():
        assert products.matmul(x, x, ones[:, None]).min() > 0.999
        assert products.normal(x, x, ones, ones, ones).isfinite().all()
        assert products.gradient(x, x, ones).isfinite().all()
        search = build_search(products, placed(in_blocks(Rows.of(x, ones)), (card.NAME,)), seed=0)
        assert torch.equal(search.query(products, x, 1).x[:, 0], x)
