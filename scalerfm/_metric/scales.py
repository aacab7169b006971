"""The local GP's kernel: a sum with a term for each scale, trained on rows at every distance.

Refinement sees each row among its nearest, so its kernel knows only short distances. Here some
examples see only a thin sample of the table, and the likelihood then covers gaps of every size, as
Vecchia's does under a random order. The GP is that of what a prior mean leaves:

    y = Σ_j a_j m_j(x) + f(z) + u(z) + ε,    f ~ GP(0, Σ_c share_c κ_c),    var u = nugget,    var ε = ridge / weight

The m_j are given. u is the same for repeated rows and independent otherwise. Adam trains the kernel on
a Student-t loss and on the squared error. The a_j follow only the near rows' squared error, since the
m_j have seen what the gaps hide. Each term that the rows hardly miss is then dropped.
A step costs k³ / 3 + c k² r for each row of its batch, whatever the table's length.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from scalerfm._metric.entities import entity_term, is_of_entities
from scalerfm._metric.kernels import ROUGHEST, Errors
from scalerfm._metric.options import ScaleOptions
from scalerfm_solvers._kernels import Component, Products
from scalerfm_solvers._learning import RIDGES, Adam
from scalerfm_solvers._machine import Transient
from scalerfm_solvers._neighbours import Local, neighbour_noise, solve_local


class Conditioned(NamedTuple):
    """q queries given their neighbours, at unit output scale."""

    local: Local  # of f alone
    mean: Tensor
    weights: Tensor  # (q, k) of the mean
    variance: Tensor  # of the function
    noise: Tensor  # that a new observation adds
    error_variance: Tensor  # of f(z) less the weighted y


@dataclass(frozen=True)
class LocalKernel(Transient):
    """All of a local GP's prior but its mean and its output scale."""

    ridge: Tensor
    components: tuple[Component, ...] = ()  # without any, it is the products' kernel at unit scales
    nugget: Tensor | None = None

    def noise(self, weight: Tensor) -> Tensor:
        """The variance of each neighbour's y around f."""
        own = neighbour_noise(self.ridge, weight)
        return own if self.nugget is None else own + self.nugget

    def condition(
        self,
        products: Products,
        offsets: Tensor,
        y: Tensor,
        weight: Tensor,
        own_weight: Tensor | float = 1.0,
    ) -> Conditioned:
        """On (q, k, r) offsets to neighbours with these (q, k) targets and weights.

        A query that repeats its first neighbour shares that row's u. If the row has noise n besides,
        let τ = nugget / (nugget + n). The mean then moves a share τ of the way to the row's y, and
        the variance v + nugget becomes (1 - τ)² v + τ n.
        """
        local = solve_local(products, offsets, self.noise(weight), y, self.components)
        variance = local.variance.clamp(0, 1)
        noise = (self.ridge / own_weight).expand_as(variance)
        if self.nugget is None:
            return Conditioned(local, local.mean, local.weights, variance, noise, variance)

        repeats = is_repeat(offsets, weight)
        n = neighbour_noise(self.ridge, weight[:, 0])
        tau = repeats * self.nugget / (self.nugget + n)
        weights = local.weights * (1 - tau.detach())[:, None]
        weights[:, 0] += tau.detach()
        shrunk = ((1 - tau).square() * variance + tau * n + noise) / (
            variance + self.nugget + noise
        )
        factor = torch.where(repeats, shrunk, 1.0)
        mean = local.mean.lerp(y[:, 0], tau)
        # The weights of f alone are optimal, so their error is independent of the step from them.
        step = tau.square() * (self.nugget + n - variance)
        noise = factor * (noise + self.nugget)
        return Conditioned(local, mean, weights, factor * variance, noise, variance + step)


def is_repeat(offsets: Tensor, weight: Tensor) -> Tensor:
    """(q,) whether each query lies exactly on its first neighbour."""
    return (offsets[:, 0] == 0).all(1) & (weight[:, 0] > 0)


class Cases(NamedTuple):
    """q rows to predict, each from k neighbours. The targets and the means are centred."""

    offsets: Tensor  # (q, k, r)
    y: Tensor  # (q, 1 + k) of the row, and then of its neighbours
    weight: Tensor  # likewise
    means: Tensor  # (q, 1 + k, j) likewise, the m_j

    def __len__(self) -> int:
        return len(self.y)

    def at(self, places: Tensor | slice) -> "Cases":
        return Cases(*(each[places] for each in self))

    def with_means(self, places: list[int]) -> "Cases":
        return Cases(self.offsets, self.y, self.weight, self.means[..., places])

    def as_observations(self) -> "Cases":
        """As many rows, each as often as its weight says, and of weight 1. Equal weights give each once."""
        own = self.weight[:, 0]
        midpoints = (torch.arange(len(own), dtype=own.dtype) + 0.5) * own.mean()
        cases = self.at(torch.searchsorted(own.cumsum(0), midpoints))
        cases.weight[:, 0] = 1
        return cases

    def without_repeats(self) -> "Cases":
        """Each row's own repeats get no weight, or they would drive the fitted noise to zero."""
        weight = self.weight.clone()
        weight[:, 1] *= ~is_repeat(self.offsets, self.weight[:, 1:])
        return Cases(self.offsets, self.y, weight, self.means)

    def predicted(
        self, products: Products, kernel: LocalKernel, coefficients: Tensor
    ) -> "Predicted":
        residuals = self.y - self.means @ coefficients
        gp = kernel.condition(
            products, self.offsets, residuals[:, 1:], self.weight[:, 1:], self.weight[:, 0]
        )
        slopes = self.means[:, 0] - (gp.weights[..., None] * self.means[:, 1:]).sum(1)
        return Predicted(residuals[:, 0] - gp.mean, gp.variance + gp.noise, gp.local.energy, slopes)


class Predicted(NamedTuple):
    """Of q cases."""

    errors: Tensor
    variances: Tensor  # with the noise, at unit output scale
    energies: Tensor  # in proportion to the output scale that each one's neighbours suggest
    slopes: Tensor  # (q, j) of the mean, in the coefficients

    @property
    def local_variances(self) -> Tensor:
        """Larger where the neighbours err more, or the noisiest few rows would choose for all."""
        sizes = self.energies + (0.05 * self.energies.mean() + 1e-12)
        return self.variances * sizes / sizes.mean()

    @property
    def cautious_variances(self) -> Tensor:
        """For least squares, in which no row should count for much more than a typical one."""
        variances = self.local_variances.detach()
        return variances.clamp_min(variances.median())

    def squares_loss(self, step: Tensor, weight: Tensor) -> Tensor:
        """Half the logarithm of the weighted squared error, after this (j,) step in the coefficients."""
        errors = self.errors - self.slopes @ step
        return (weight @ errors.square() + 1e-300).log() / 2


class Lessons(NamedTuple):
    """What the kernel is trained on."""

    near: Cases  # rows among their nearest
    in_gaps: Cases  # rows among those of a thin sample
    spreads: Tensor  # (r,) the standard deviation of each coordinate
    ridge: Tensor  # as refinement left it
    # Whether the m_j mend the largest errors, as trees do beside a step. Those then count in full.
    mends_large_errors: bool = False
    has_key: bool = False  # as the embedding has


def fit_scales(
    products: Products,
    lessons: Lessons,
    may_have_nugget: bool,
    options: ScaleOptions,
    generator: torch.Generator,
) -> tuple[LocalKernel, Tensor]:
    """The kernel, and the (j,) coefficients of the prior mean.

    Training starts from the products' kernel with the lessons' ridge.
    """
    near, ridge = lessons.near, lessons.ridge
    apart = lessons._replace(near=near.without_repeats(), in_gaps=lessons.in_gaps.without_repeats())
    trainer = _Trainer(products, apart, options, generator)
    n_means = near.means.shape[2]
    coefficients = ridge.new_full((n_means,), 0.8 / max(n_means, 1))
    start = _start(trainer, LocalKernel(ridge), coefficients)
    kernel, coefficients = trainer.train(start, coefficients, options.steps)
    kernel = trainer.pruned(kernel, coefficients)
    kernel, coefficients = trainer.train(kernel, coefficients, options.steps // 2, pace=0.4)
    if may_have_nugget and is_repeat(near.offsets, near.weight[:, 1:]).any():
        kernel = _with_nugget(products, near, kernel, coefficients, options)
    return kernel, coefficients


def new_entity_variance(
    products: Products,
    lessons: Lessons,
    kernel: LocalKernel,
    coefficients: Tensor,
    options: ScaleOptions,
    generator: torch.Generator,
) -> float | None:
    """What a new entity's error has beyond the fitted kernel's variance. None if entities have no effects.

    The prior mean learns a part of the known entities' effects by heart, which the kernel then lacks.
    A GP of y itself shows how much. That part counts twice: a new entity has its own, and the prior
    mean may give it another's.
    """
    whole = left = _entity_variance(products, lessons.near, kernel, coefficients)
    if len(coefficients):
        near, in_gaps = lessons.near.with_means([]), lessons.in_gaps.with_means([])
        of_y = lessons._replace(near=near, in_gaps=in_gaps, mends_large_errors=False)
        fitted = fit_scales(products, of_y, False, options, generator)
        whole = max(_entity_variance(products, near, *fitted), left)
    return 2 * (whole - left) if whole else None


def _entity_variance(
    products: Products, cases: Cases, kernel: LocalKernel, coefficients: Tensor
) -> float:
    """Of the entities' own effects, at the output scale that these cases give."""
    predicted = cases.predicted(products, kernel, coefficients)
    scale = predicted.errors.square().mean() / predicted.variances.mean()
    return float(scale * sum(each.share for each in kernel.components if is_of_entities(each)))


def _with_nugget(
    products: Products,
    cases: Cases,
    kernel: LocalKernel,
    coefficients: Tensor,
    options: ScaleOptions,
) -> LocalKernel:
    """With the share of the noise that repeated rows have in common, if that lowers their errors.

    A likelihood would choose the whole wherever most repeats agree, and leave the others no variance.
    """
    repeats = cases.at(is_repeat(cases.offsets, cases.weight[:, 1:])).at(slice(options.judges))
    if len(repeats) < options.least_repeats:
        return kernel
    plain = cases.at(slice(options.judges)).predicted(products, kernel, coefficients)
    least_gain = options.least_mean_gain * float(plain.errors.square().mean())
    share_of_rows = is_repeat(cases.offsets, cases.weight[:, 1:]).double().mean()

    def loss(own: LocalKernel) -> float:
        errors = repeats.predicted(products, own, coefficients).errors
        return float(share_of_rows * errors.square().mean()) + least_gain * (own is not kernel)

    split = (
        replace(kernel, ridge=(1 - share) * kernel.ridge, nugget=share * kernel.ridge)
        for share in options.nugget_shares
    )
    return min([kernel, *split], key=loss)


def _start(trainer: "_Trainer", refined: LocalKernel, coefficients: Tensor) -> LocalKernel:
    """The refined kernel, one of another smoothness, and one as long as the table is wide."""
    name = trainer.products.kernel
    near, spreads = trainer.judges[0], trainer.lessons.spreads
    errors, variances, *_ = near.predicted(trainer.products, refined, coefficients)
    total = float((near.y - near.means @ coefficients)[:, 0].var()) + 1e-12
    scale = float(errors.square().mean() / variances.mean()) + 1e-12
    noise = scale * float(refined.ridge)
    error = float(errors.square().median()) + 1e-12
    reach = float(near.offsets.norm(dim=2).median()) or 1.0

    # Near rows fix only a kernel's variance times a power of its scales.
    excess = max(scale / total, 1.0)
    ones = torch.ones_like(spreads)
    own = Component(name, ones * excess ** (1 / _power(name)), ones.new_tensor(scale / excess))

    # The others start too weak to spoil it at short distances.
    options = trainer.options
    width = max(float(spreads.norm()), reach)
    smooth = "matern32" if name == ROUGHEST and options.free_smoothness else name
    if name == ROUGHEST or not options.free_smoothness:
        other = Component(smooth, ones * 0.3 / reach, ones.new_tensor(min(error, total)))
    else:
        middle = math.sqrt(reach * width)
        variance = min(error * middle / reach, 0.3 * total)
        other = Component(ROUGHEST, ones / middle, ones.new_tensor(variance))

    # Refinement stretches whatever tells near rows apart. The long term starts by undoing half of that.
    spreads = spreads + 1e-3 * width
    shape = spreads.rsqrt() if options.free_shape else ones
    long = Component(smooth, shape / (shape * spreads).norm(), ones.new_tensor(0.3 * total))
    terms = [own, other, long]
    if trainer.lessons.has_key:
        terms.append(entity_term(ones, 0.1 * total))
    return _normalised(terms, ones.new_tensor(max(noise, 0.05 * error)))


def _power(kernel: str) -> int:
    """p, where 1 - κ(r) grows as r^p from 0."""
    return 1 if kernel == ROUGHEST else 2


def _normalised(terms: list[Component], noise: Tensor) -> LocalKernel:
    """From variances in any one unit, to shares of their sum."""
    total = torch.stack([each.share for each in terms]).sum()
    components = tuple(replace(each, share=each.share / total) for each in terms)
    ridge = (noise / total).clamp(*RIDGES)
    return LocalKernel(ridge, components)


@dataclass(frozen=True)
class _Trainer:
    products: Products
    lessons: Lessons
    options: ScaleOptions
    generator: torch.Generator

    @property
    def judges(self) -> tuple[Cases, Cases]:
        first = slice(self.options.judges)
        return self.lessons.near.at(first), self.lessons.in_gaps.at(first)

    def loss(self, kernel: LocalKernel, coefficients: Tensor) -> float:
        return float(self._loss(kernel, coefficients, *self.judges)[0])

    def _loss(
        self,
        kernel: LocalKernel,
        coefficients: Tensor,
        near: Cases,
        in_gaps: Cases,
    ) -> tuple[Tensor, Predicted]:
        """Of the near rows, those in gaps, and the near rows again as if they had no neighbours."""
        options = self.options
        own = near.predicted(self.products, kernel, coefficients)
        alone = near.y[:, 0] - near.means[:, 0] @ coefficients
        kinds = [
            (own.errors, own.local_variances, 1.0),
            (alone, 1 + kernel.ridge / near.weight[:, 0], options.prior_share),
        ]
        if len(in_gaps):
            far = in_gaps.predicted(self.products, kernel, coefficients)
            kinds.append((far.errors, far.variances, options.gap_share))
        errors, variances, _ = zip(*kinds, strict=True)
        shares = torch.cat([torch.full_like(each, share / len(each)) for each, _, share in kinds])
        shares = shares / shares.sum()
        return Errors(torch.cat(errors).square(), torch.cat(variances)).losses(shares) @ shares, own

    def train(
        self, start: LocalKernel, coefficients: Tensor, steps: int, pace: float = 1.0
    ) -> tuple[LocalKernel, Tensor]:
        count, r = len(start.components), len(self.lessons.spreads)
        zeros = start.ridge.new_zeros
        options = self.options
        shape_rate = options.free_shape * options.scale_rate / math.sqrt(r)
        starts = [
            (zeros(count), options.scale_rate),  # the logarithms of each term's size,
            (zeros(count), options.variance_rate),  # of its variance at short distances,
            (zeros(count, r), shape_rate),  # of its scales,
            (zeros(()), options.variance_rate),  # and of the ridge
            (coefficients, options.coefficient_rate),
        ]
        optimiser = Adam([(value, pace * rate) for value, rate in starts], steps)
        has_length = start.ridge.new_tensor([not is_of_entities(each) for each in start.components])

        def current() -> tuple[LocalKernel, Tensor]:
            sizes, variances, shapes, noise, coefficients = optimiser.parameters
            sizes, shapes = sizes * has_length, shapes * has_length[:, None]
            terms = [
                Component(
                    each.kernel,
                    each.scales * (size + shape).exp(),
                    each.share * (variance - _power(each.kernel) * size).exp(),
                )
                for each, size, variance, shape in zip(
                    start.components, sizes, variances, shapes, strict=True
                )
            ]
            return _normalised(terms, start.ridge * noise.exp()), coefficients

        near, in_gaps = self.lessons.near, self.lessons.in_gaps
        in_full = self.lessons.mends_large_errors
        for _ in range(steps):
            places = self._batch(near, self.options.batch)
            gaps = in_gaps.at(self._batch(in_gaps, self.options.batch // 3))
            with torch.enable_grad():
                kernel, coefficients = current()
                loss, own = self._loss(kernel, coefficients.detach(), near.at(places), gaps)
                weight = near.weight[places, 0] if in_full else 1 / own.cautious_variances
                squares = own.squares_loss(coefficients - coefficients.detach(), weight)
                optimiser.step(loss + self.options.squares_weight * squares)
            optimiser.parameters[-1].detach().clamp_(0, 1)
        optimiser.require_finite()
        with torch.no_grad():
            kernel, coefficients = current()
        return kernel, coefficients.detach().clone()

    def _batch(self, cases: Cases, size: int) -> Tensor:
        return torch.randperm(len(cases), generator=self.generator)[:size]

    def pruned(self, kernel: LocalKernel, coefficients: Tensor) -> LocalKernel:
        """Without each term in turn, for as long as the judges hardly miss one."""
        limit = self.loss(kernel, coefficients) + self.options.least_gain
        while len(terms := list(kernel.components)) > 1:
            fewer = [
                _normalised(terms[:place] + terms[place + 1 :], kernel.ridge)
                for place in range(len(terms))
            ]
            losses = [self.loss(each, coefficients) for each in fewer]
            if min(losses) > limit:
                break
            kernel = fewer[losses.index(min(losses))]
        return kernel
