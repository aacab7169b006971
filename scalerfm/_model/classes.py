"""A fitted classifier: from a batch of raw rows to probabilities, and to conformal sets.

A class's score is minus its log odds, which ranks as 1 - p does and never saturates. The set holds
each class whose score is within the conformal quantile. Of all sets with that coverage, those are
the smallest on average (Sadinle, Lei and Wasserman, 2019). It also holds the likeliest class,
or a rare class that is predicted well, but less surely than the others, would be in no set.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.special import log_softmax
from torch import Tensor

from scalerfm._calibration import Calibration, Recent, Scored, Scores
from scalerfm._encoding import ClassTarget, Encoder, Sketch, lacking
from scalerfm._metric import Solve
from scalerfm._model.model import Model, is_far_out
from scalerfm._model.new_levels import NewLevels, still_lacking
from scalerfm._model.prediction import Flags
from scalerfm._model.schema import Schema
from scalerfm._posteriors import ClassPosterior, map_queries, trust
from scalerfm._tables import Batch, Classes, labels, listed
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import Array, Transient, warn
from scalerfm_solvers._shards import Rows

_LEAST_SCORE = -1_000.0  # below the logarithm of any float64


@dataclass(frozen=True)
class ClassPrediction(Flags):
    log_probabilities: Array  # (n, classes)
    place: Array  # each row's calibration group

    @property
    def probabilities(self) -> Array:
        return np.exp(self.log_probabilities)

    @property
    def likeliest(self) -> Array:
        """(n, classes) booleans, of which one in each row is true."""
        log_p = self.log_probabilities
        return np.asarray(np.arange(log_p.shape[1]) == log_p.argmax(1)[:, None])

    @property
    def scores(self) -> Array:
        """(n, classes) for the sets. The likeliest class's is below every threshold."""
        return np.where(self.likeliest, _LEAST_SCORE, self.log_odds_against)

    @property
    def log_odds_against(self) -> Array:
        """(n, classes). The likeliest class's rivals are summed apart, since 1 - p would round."""
        likeliest = self.likeliest
        others = np.where(likeliest, 0, self.probabilities)
        rest = np.where(likeliest, others.sum(1, keepdims=True), 1 - others)
        return np.asarray(np.log(rest + 1e-300) - self.log_probabilities)


@dataclass(frozen=True)
class SetRule:
    """From predictions to (n, classes) booleans."""

    thresholds: Array  # of each class, or else of each calibration group
    within_classes: bool

    def __call__(self, prediction: ClassPrediction) -> Array:
        own = self.thresholds if self.within_classes else self.thresholds[prediction.place, None]
        return np.asarray(prediction.scores <= own)


@dataclass(frozen=True)
class ClassModel(Transient):
    schema: Schema
    classes: Classes
    kernel: str
    posterior: ClassPosterior
    log_class_weights: Array
    watched: tuple[str, ...]  # the columns that matter, and that training rows seldom lacked
    calibration: Calibration | None = None  # unless it is by a column, its groups are the classes
    within_classes: bool = False  # whether sets cover each class unless told otherwise
    sketch: Sketch | None = None
    confidence: float = 1.0  # multiplies the log odds' departure from the priors'
    # From added rows.
    recent: Recent | None = None
    unwidened: tuple[Scores, ...] = ()  # as in `Model`
    new_levels: tuple[NewLevels, ...] = ()

    posterior_name = "vecchia"

    @property
    def target(self) -> ClassTarget:
        return ClassTarget(self.classes)

    @property
    def encoder(self) -> Encoder:
        return self.schema.encoder

    @property
    def solves(self) -> tuple[Solve, ...]:
        return self.schema.solves + self.posterior.solves

    @property
    def index_files(self) -> list[Path]:
        return [] if (file := self.posterior.index_file) is None else [file]

    @property
    def columns(self) -> list[str]:
        by = None if self.calibration is None else self.calibration.by
        return self.schema.encoder.inputs + ([] if by is None else [by])

    def predict(self, batch: Batch, products: Products) -> ClassPrediction:
        return self._predicted(batch, products)[0]

    def means(self, rows: Rows, products: Products) -> Array:
        """The probabilities of encoded rows that lack no value."""
        return np.exp(self._weighted(self._forecast(rows, products, np.ones(len(rows)))[0]))

    def score(self, batch: Batch, products: Products) -> Scored:
        prediction, novelty = self._predicted(batch, products)
        codes = batch.y.astype(np.int64)
        scores = prediction.scores[np.arange(len(batch)), codes]
        groups = (
            (list[str | None](self.classes.labels), codes)
            if batch.by is None
            else labels(batch.by, "by")
        )
        return Scored(scores, np.ones(len(batch)), novelty, groups, weight=batch.weight)

    def class_thresholds(self, coverage: float) -> Array:
        """(classes,). That of a class with too few calibration rows is infinite: it is in every set."""
        assert self.calibration is not None
        own = dict(zip(self.calibration.labels, self.calibration.groups, strict=True))
        return np.array(
            [
                own[label].threshold(coverage) if label in own else np.inf
                for label in self.classes.labels
            ]
        )

    def unweighted(self, batch: Batch, products: Products) -> tuple[Array, Array]:
        """(n, classes) log probabilities before the class weights, and the novelty in units of its threshold."""
        encoder = self.schema.encoder
        known_share = np.ones(len(batch)) - sum(
            importance * lacking(column, batch)
            for column, importance in zip(encoder.columns, self.schema.importances, strict=True)
            if column.name in self.watched
        )
        rows = encoder.encode(batch)
        log_p, novelty = self._forecast(rows, products, known_share.clip(min=0))
        novelty = novelty / self.posterior.novelty_threshold
        for each in self.new_levels:
            log_p, novelty = each.reclassified(batch, rows, log_p, novelty)
        return log_p, novelty

    def _predicted(self, batch: Batch, products: Products) -> tuple[ClassPrediction, Array]:
        """With each row's novelty, in units of the threshold."""
        watched = (each for each in self.schema.encoder.columns if each.name in self.watched)
        lacks = {each.name: still_lacking(each, batch, self.new_levels) for each in watched}
        lacks = {name: rows for name, rows in lacks.items() if rows.any()}

        log_p, novelty = self.unweighted(batch, products)
        threshold = self.posterior.novelty_threshold
        far_out = is_far_out(novelty * threshold, threshold, self.calibration)
        place = Model.groups_in(self.calibration, batch)
        return ClassPrediction(far_out, lacks, self._weighted(log_p), place), novelty

    def _weighted(self, log_p: Array) -> Array:
        return np.asarray(log_softmax(log_p + self.log_class_weights, 1))

    def _forecast(self, rows: Rows, products: Products, known_share: Array) -> tuple[Array, Array]:
        """Evidence counts as far as the row is among the data, and has the columns that matter."""
        posterior = self.posterior
        if not len(rows):
            return np.empty((0, len(self.classes))), np.empty(0)

        @torch.no_grad()
        def work(own: Rows) -> Tensor:
            return torch.column_stack(posterior.predict(products, own))

        table = map_queries(posterior, products, rows, work).cpu()
        log_p, novelty = table[:, :-1], table[:, -1]
        # A rare class often lies just past the threshold, so fading starts halfway from there to 1, in logs.
        trusted = trust(novelty, posterior.novelty_threshold**0.5) * torch.from_numpy(known_share)
        faded = posterior.priors.log().cpu().lerp(log_p, self.confidence * trusted[:, None]).numpy()
        return log_softmax(faded, 1), novelty.numpy()


def warn_of_rare_classes(model: ClassModel, coverage: float) -> None:
    rare = np.array(model.classes.labels, object)[np.isinf(model.class_thresholds(coverage))]
    if len(rare):
        warn(
            f"Too few calibration rows have the class {listed(list(rare))} to cover it {coverage:.0%} of the "
            "time. With by='class' it is in every set, and otherwise it may seldom be. Calibrate on more rows."
        )
