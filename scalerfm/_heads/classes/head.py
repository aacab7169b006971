"""The head for classes: from a batch of raw rows to probabilities, and the scores behind their sets."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from scalerfm._conformal import WATCHED_COVERAGE, Recent, Scored
from scalerfm._encoding import ClassTarget, class_of, lacking
from scalerfm._heads.base import Evidence, Output
from scalerfm._heads.classes.prediction import ClassPrediction, SetRule
from scalerfm._heads.gp import Expectation, GPHead, Verdict, groups_in
from scalerfm._heads.held_out import HeldOut
from scalerfm._heads.level_gp import LevelRows
from scalerfm._heads.new_levels import NewLevels, still_lacking
from scalerfm._metric import learn_class_metric
from scalerfm._posteriors import (
    CentroidClasses,
    ClassPosterior,
    fit_class_posterior,
    map_queries,
    trust,
)
from scalerfm._runtime import Context
from scalerfm._tables import Batch, Classes, labels
from scalerfm_solvers._kernels import Products
from scalerfm_solvers._machine import HOST, Array, moved
from scalerfm_solvers._shards import Rows

_LEAST_IMPORTANCE = 0.02  # a row that lacks a lesser column is not worth a flag
_CONFIDENCES = 0.05, 1.3  # bounds, since folds without a single error would ask for any amount


@dataclass(frozen=True, kw_only=True)
class ClassHead(GPHead):
    """Unless its calibration is by a column, that calibration's groups are the classes."""

    two_sided = False

    posterior: ClassPosterior | CentroidClasses
    classes: Classes
    log_class_weights: Array
    watched: tuple[str, ...]  # the columns that matter, and that training rows seldom lacked
    within_classes: bool = False  # whether sets cover each class unless told otherwise
    confidence: float = 1.0  # multiplies the log odds' departure from the priors'

    learn_metric = staticmethod(learn_class_metric)

    @classmethod
    def fit(cls, output: Output, context: Context) -> Self:
        setup, _, training, metric = output
        classes, log_class_weights = setup.table.roles.classes, setup.options.log_class_weights
        assert classes is not None and log_class_weights is not None
        stage = partial(fit_class_posterior, training, metric.embedding, setup.posterior, context)
        kernel, posterior = context.resume("posterior", stage)
        schema = output.schema(context)
        watched = (schema.importances >= _LEAST_IMPORTANCE) & ~setup.familiar_nulls
        return cls(
            schema=schema,
            kernel=kernel,
            posterior=posterior,
            classes=classes,
            log_class_weights=log_class_weights,
            watched=tuple(np.array(schema.encoder.inputs, object)[watched]),
        )

    def fold_corrections(self, folds: list[HeldOut[Self]]) -> list[dict[str, Any]]:
        """One confidence for all, by temperature scaling towards the priors (Guo et al., 2017).

        It is the c that gives log p₀ + c (log p - log p₀) the least log loss on the folds' own rows.
        A short table has too few tuning rows to show how far its metric has overfitted. The folds do.
        """

        def opinions(fold: HeldOut[Self], batch: Batch) -> tuple[Array, ...]:
            log_p, _ = fold.model._unweighted(batch, fold.context.products)
            log_priors = np.broadcast_to(fold.model.posterior.priors.log(), log_p.shape)
            return log_priors, log_p - log_priors, batch.y.astype(np.int64), batch.weight

        blocks = [block for fold in folds for block in fold.scores(partial(opinions, fold))]
        log_priors, departure, classes, weight = map(np.concatenate, zip(*blocks, strict=True))

        def log_loss(confidence: float) -> float:
            log_p = log_softmax(log_priors + confidence * departure, 1)
            return float(-weight @ log_p[np.arange(len(classes)), classes])

        confidence = float(minimize_scalar(log_loss, bounds=_CONFIDENCES).x)
        return [{"confidence": confidence}] * (1 + len(folds))

    @property
    def target(self) -> ClassTarget:
        return ClassTarget(self.classes)

    @property
    def labels(self) -> list[str]:
        return list(self.classes.labels)

    def predict(
        self, batch: Batch, products: Products, evidence: Evidence | None = None
    ) -> ClassPrediction:
        watched = (each for each in self.encoder.columns if each.name in self.watched)
        lacks = {each.name: still_lacking(each, batch, self.new_levels) for each in watched}
        log_p, novelty = self._unweighted(batch, products, evidence)
        log_p = log_softmax(log_p + self.log_class_weights, 1)
        threshold = self.posterior.novelty_threshold
        return ClassPrediction(
            mean=np.exp(log_p),
            far_out=self._is_far_out(novelty * threshold, threshold),
            lacking={name: rows for name, rows in lacks.items() if rows.any()},
            log_probabilities=log_p,
            place=groups_in(self.calibration, batch),
            novelty=novelty,
        )

    def means(self, rows: Rows, products: Products) -> Array:
        log_p, _ = self._faded(Evidence(rows), products, np.ones(len(rows)))
        return np.asarray(np.exp(log_softmax(log_p + self.log_class_weights, 1)))

    def score(self, batch: Batch, products: Products, evidence: Evidence | None = None) -> Scored:
        return self._scored(batch, self.predict(batch, products, evidence))

    def rule(self, coverage: float, within_classes: bool) -> SetRule:
        """A class with too few calibration rows has an infinite threshold, and so is in every set."""
        assert self.calibration is not None
        if not within_classes:
            return SetRule(self.calibration.thresholds(coverage), within_classes=False)
        own = dict(zip(self.calibration.labels, self.calibration.groups, strict=True))
        thresholds = [
            own[label].threshold(coverage) if label in own else np.inf for label in self.labels
        ]
        return SetRule(np.array(thresholds), within_classes=True)

    def verdict(self, batch: Batch, products: Products) -> Verdict:
        prediction = self.predict(batch, products)
        sets = self.rule(WATCHED_COVERAGE, self.within_classes)(prediction)
        covered = sets[np.arange(len(batch)), batch.y.astype(np.int64)]
        return Verdict(self._scored(batch, prediction), self._place(batch, prediction), covered)

    def recent_of(self, batch: Batch, call: int, products: Products) -> tuple[Recent, Array]:
        n = len(batch)
        prediction = self.predict(batch, products)
        recent = Recent(
            call=np.full(n, call),
            group=batch.group,
            weight=batch.weight,
            score=self._scored(batch, prediction).score,
            place=self._place(batch, prediction),
            residual=np.zeros(n),
            sd=np.ones(n),
            absurd=np.full(n, np.nan),
            x=np.empty((n, 0)),
            errors=None,
        )
        return recent, prediction.far_out

    def expectation(self, batch: Batch, products: Products) -> Expectation:
        log_p, novelty = self._unweighted(batch, products)
        indicators = batch.y[:, None] == np.arange(len(self.classes))
        greatest_sd = np.full(len(batch), 0.5)  # of any indicator
        return Expectation(indicators.astype(np.float32), np.exp(log_p), greatest_sd, novelty)

    def learn_levels(self, levels: NewLevels, added: LevelRows) -> NewLevels:
        return levels.with_classes(added)

    def held_targets(self, near: Rows) -> Array:
        return np.asarray(self.classes.values[class_of(near.y).numpy()])

    def level_targets(self, near: LevelRows) -> Array:
        return np.asarray(self.classes.values[near.y.argmax(1)])

    def _scored(self, batch: Batch, prediction: ClassPrediction) -> Scored:
        codes = batch.y.astype(np.int64)
        scores = prediction.scores[np.arange(len(batch)), codes]
        groups = (list[str | None](self.labels), codes)
        if batch.by is not None:
            groups = labels(batch.by, "by")
        return Scored(scores, np.ones(len(batch)), prediction.novelty, groups, weight=batch.weight)

    def _place(self, batch: Batch, prediction: ClassPrediction) -> Array:
        """The calibration group whose threshold decides whether each row's own class is in its set."""
        if not self.within_classes or self.calibration is None:
            return prediction.place
        return self.calibration.place((list(self.labels), batch.y.astype(np.int64)))

    def _unweighted(
        self, batch: Batch, products: Products, evidence: Evidence | None = None
    ) -> tuple[Array, Array]:
        """(n, classes) log probabilities before the class weights, and the novelty in units of its threshold."""
        known_share = np.ones(len(batch)) - sum(
            importance * lacking(column, batch)
            for column, importance in zip(
                self.encoder.columns, self.schema.importances, strict=True
            )
            if column.name in self.watched
        )
        evidence = evidence or Evidence(self.encoder.encode(batch))
        log_p, novelty = self._faded(evidence, products, known_share.clip(min=0))
        novelty = novelty / self.posterior.novelty_threshold
        for each in self.new_levels:
            log_p, novelty = each.reclassified(batch, evidence.rows, log_p, novelty)
        return log_p, novelty

    def _faded(
        self, evidence: Evidence, products: Products, known_share: Array
    ) -> tuple[Array, Array]:
        """Log probabilities that fade to the priors' as a row leaves the data or lacks columns that matter."""
        posterior = self.posterior
        rows, answers = evidence
        if not len(rows):
            return np.empty((0, len(self.classes))), np.empty(0)
        if answers is None:
            predict = torch.no_grad()(partial(posterior.predict, products))
            answers = map_queries(posterior, products, rows, predict)
        table = moved(answers, HOST)
        log_p, novelty = table[:, :-1], table[:, -1]
        # A rare class often lies just past the threshold, so fading starts halfway from there to 1, in logs.
        trusted = trust(novelty, posterior.novelty_threshold**0.5) * torch.from_numpy(known_share)
        faded = posterior.priors.log().cpu().lerp(log_p, self.confidence * trusted[:, None]).numpy()
        return log_softmax(faded, 1), novelty.numpy()
