"""The Triton kernels against the dense oracle, interpreted or on a card, and compiled for cards."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import card
import oracles
from oracles import normal, relative_error
from scalerfm_solvers import kernel_matmul
from scalerfm_solvers._kernels import KERNELS, Products
from scalerfm_solvers._kernels import products as choice
from scalerfm_solvers._kernels.keops.products import KeopsProducts
from scalerfm_solvers._kernels.triton import products as triton_products
from scalerfm_solvers._kernels.triton.launching import kernels

TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-11}
# (n, m, d, t). The kernels take these in turn, since the shapes' paths do not depend on the kernel.
SHAPES = {
    torch.float32: [(301, 1_100, 3, 1), (30, 33, 17, 3), (50, 67, 70, 37), (1, 20, 1, 4)],
    torch.float64: [(31, 70, 3, 5), (31, 70, 3, 2), (31, 70, 3, 1), (31, 70, 3, 1)],
}
CASES = [
    (kernel, dtype, *shape)
    for dtype, shapes in SHAPES.items()
    for kernel, shape in zip(KERNELS, itertools.cycle(shapes))
]  # fmt: skip

every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def matmul_error(device, kernel, x, z, v):
    out = kernel_matmul(x.to(device), z.to(device), v.to(device), kernel, "triton")
    assert (out.device.type, out.dtype, out.shape) == (device, x.dtype, (len(x), v.shape[1]))
    return relative_error(out.cpu(), oracles.kernel(kernel, x, z) @ v.double())


def errors(device, kernel, x, z, t=1):
    """Of K v, K'(K v) and the gradient."""
    v = normal(len(z), t, seed=1, dtype=x.dtype)
    first = v[:, 0].double()
    y = normal(len(x), seed=2)
    weight = normal(len(x), seed=3).exp()
    free = x.double().clone().requires_grad_()
    dense = oracles.kernel(kernel, free, z)
    (gradient,) = torch.autograd.grad((dense @ first).sum(), free)
    dense = dense.detach()
    normal_product = dense.T @ (weight * (dense @ first - y))
    products = Products(kernel, "triton", (device,))
    return [
        matmul_error(device, kernel, x, z, v),
        relative_error(products.normal(x, z, first, y, weight), normal_product),
        relative_error(products.gradient(x, z, first), gradient),
    ]


@pytest.mark.parametrize(("kernel", "dtype", "n", "m", "d", "t"), CASES)
def test_products_match_the_dense_matrix(device, triton, kernel, dtype, n, m, d, t):
    x, z = (normal(rows, d, seed=rows, dtype=dtype) / d**0.5 for rows in (n, m))
    assert max(errors(device, kernel, x, z, t)) < TOLERANCE[dtype]


@every_kernel
@pytest.mark.parametrize(("shift", "scale"), [(1e4, 1), (0, 1e-6), (0, 1e-2), (0, 30), (0, 1e5)])
def test_rows_at_or_near_centres_keep_their_digits_anywhere(device, triton, kernel, shift, scale):
    z = shift + scale * normal(60, 4, seed=0)
    gaps = torch.logspace(-4, 0, 30)[:, None] * min(scale, 1)
    x = torch.cat([z[:30], z[30:] + gaps * normal(30, 4, seed=1)])
    assert max(errors(device, kernel, x.float(), z.float())) < 1e-4


@every_kernel
@pytest.mark.parametrize("reach", [0.03, 0.5, 3, 8, 40])
def test_no_single_value_errs_where_tensor_cores_are_just_trusted(device, triton, kernel, reach):
    """Rows lie ``reach`` from the middle, and as near to a centre as tensor cores may take them."""
    z = reach * torch.nn.functional.normalize(normal(16, 12, seed=0))
    z = torch.cat([z, -z, torch.zeros(9, 12)]).float()
    x = (z[:16] * (1 - min(1.1 * reach / 16, 3 / reach))).float()
    identity = torch.eye(len(z)).to(device)
    matrix = kernel_matmul(x.to(device), z.to(device), identity, kernel, "triton").cpu()
    expected = oracles.kernel(kernel, x, z)
    assert ((matrix - expected).abs() / expected.amax(1, keepdim=True)).max() < 1e-4


def test_few_rows_against_many_are_split_between_programs(device, triton):
    x = normal(3, 2, seed=0).float()
    z = normal(4_200, 2, seed=1).float()
    assert matmul_error(device, "laplace", x, z, normal(4_200, 2, seed=2).float()) < 1e-4


@every_kernel
def test_absurd_rows_give_zero_and_harm_no_other(device, triton, kernel):
    x = torch.cat([normal(20, 1, seed=0).float(), torch.tensor([[1e3], [1e9], [-1e30]])])
    assert matmul_error(device, kernel, x, x, torch.ones(23, 1)) < 1e-4
    zero = torch.zeros(1, 1).to(device)
    one = torch.ones(1).to(device)
    assert kernel_matmul(x[20:].to(device), zero, one, kernel, "triton").tolist() == [0, 0, 0]


def test_empty_and_strided_inputs(device, triton):
    x = normal(6, 40, seed=0).float().T[::2]
    v = normal(2, 20, seed=1).float().T
    assert matmul_error(device, "laplace", x, x, v) < 1e-4
    x = x.to(device)
    v = v.to(device)
    assert kernel_matmul(x[:0], x, v, backend="triton").shape == (0, 2)
    assert kernel_matmul(x, x[:0], v[:0], backend="triton").eq(0).all()


without_a_card = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")


@without_a_card
def test_ordinary_rows_stay_on_tensor_cores_and_only_a_doubtful_panel_is_done_again(monkeypatch):
    redone = []
    by_differences = kernels()._panel_by_differences

    def counted(*arguments):
        redone.append(arguments)
        return by_differences(*arguments)

    monkeypatch.setattr(kernels(), "_panel_by_differences", counted)
    x = normal(50, 8, seed=0).float() / 3
    z = normal(1_100, 8, seed=1).float() / 3
    v = torch.ones(1_100, 1)
    matmul_error("cpu", "laplace", x, z, v)  # the trials of a first use are not counted
    for panels in 0, 1:
        redone.clear()
        assert matmul_error("cpu", "laplace", x, z, v) < 1e-5
        assert len(redone) == panels
        z[-1] = x[0]


@pytest.fixture
def afresh():
    with card.untried():
        yield


@without_a_card
def test_auto_takes_triton_on_a_card_and_tries_each_variant_once(afresh):
    with card.emulated() as ledger:
        x = torch.ones(3, 2).to(card.NAME)
        Products("laplace", "auto", (card.NAME,)).check()
        launches = []
        for kernel in "laplace", "rbf", "laplace", "rbf":
            ledger.operations.clear()
            assert kernel_matmul(x, x, x, kernel).sum().item() == 18
            launches.append(ledger.operations["triton matmul"])
    assert launches == [3, 3, 1, 1]


@without_a_card
@pytest.mark.parametrize(
    ("owner", "name", "fault", "reason"),
    [
        (triton_products, "triton_installed", lambda: False, "it is not installed"),
        (triton_products, "interpreted", lambda: False, "it runs only on CUDA devices"),
        (
            triton_products,
            "launch",
            lambda *_, **__: 1 / 0,
            r"ZeroDivisionError \(division by zero\)",
        ),
        (triton_products, "launch", lambda *given, **_: given[-3].zero_(), "came out wrong"),
    ],
)
def test_if_triton_fails_auto_takes_keops_with_one_warning_and_triton_is_an_error(
    owner, name, fault, reason, afresh, monkeypatch
):
    monkeypatch.setattr(owner, name, fault)
    monkeypatch.setattr(choice, "load_keops", lambda device: None)  # an emulated card cannot
    with card.emulated():
        products = Products("laplace", "auto", tuple(card.PAIR))
        warning = f"Falling back on backend='keops'. Triton .*{reason}"
        with pytest.warns(UserWarning, match=warning) as caught:
            backends = [type(products.on_card(device)) for device in products.devices]
        assert backends == [KeopsProducts] * 2
        assert len(caught) == 1
        with pytest.raises(OSError, match=f"{reason}.*use backend='auto'"):
            Products("laplace", "triton", (card.NAME,)).check()


@without_a_card
def test_every_kernel_compiles_for_real_cards_without_heavy_spills():
    program = [sys.executable, Path(__file__).parents[2] / "compile_kernels.py", "80", "90"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reports = list(map(json.loads, result.stdout.splitlines()))
    names = "matmul", "normal", "gradient", "minima"
    compiled = {(each["kernel"], each["capability"]) for each in reports}
    assert compiled == set(itertools.product(names, (80, 90)))
    assert {each["constants"].get("KERNEL") for each in reports} >= set(KERNELS)
    for each in reports:
        assert each["spilled bytes"] <= 128, each  # an eighth of a thread's registers
        assert each["shared bytes"] <= 99 * 1_024, (
            each
        )  # the least that such a card gives a program
        assert each["tensor cores"] == bool(each["constants"].get("WIDTH")), each
