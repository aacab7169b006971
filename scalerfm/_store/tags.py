"""The tag under which each record, and each of its fields, is stored.

These tags are the format, and the names in the code are not. A renamed class changes nothing here
but its import. A renamed field is written ``tag="attribute"``. To add or drop a field, or change
its meaning, see `migrations`.
"""

from typing import Any, NamedTuple

from scalerfm._conformal import (
    Adaptation,
    Calibration,
    Errors,
    Offset,
    Recent,
    RunningCoverage,
    Scores,
    Traits,
)
from scalerfm._encoding import (
    Category,
    ClassTarget,
    CountTarget,
    Encoder,
    KnownNoise,
    Number,
    Scaling,
    SeveralTargets,
    Sketch,
    Target,
    TargetMeans,
    Timestamp,
    Trend,
    Vector,
)
from scalerfm._heads import (
    ClassHead,
    CountHead,
    Dispersion,
    FirstRate,
    Folds,
    LevelGP,
    LevelRows,
    LogLinear,
    NewLevels,
    PointHead,
    RateStack,
    RegressionHead,
    Working,
)
from scalerfm._metric import (
    Embedding,
    Entities,
    KernelRidge,
    LocalKernel,
    Metric,
    Refined,
    Round,
    Solve,
    Warps,
)
from scalerfm._models import Model
from scalerfm._noise import GapNoise, KernelBasis, Masses, NoiseModel, Smearing, UnseenValues
from scalerfm._posteriors import (
    CentroidClasses,
    CentroidGP,
    CentroidPosterior,
    Cholesky,
    ClassPosterior,
    ExactPosterior,
    GlobalFit,
    HandoverPosterior,
    Iterative,
    NystromPosterior,
    OutOfFold,
    PriorMean,
    SharedGP,
    Stack,
    TreeBlend,
    VarianceSolver,
    VecchiaPosterior,
)
from scalerfm._quantiles import Sharp, SharpGP, Stretch, Symmetric, TreeQuantiles
from scalerfm._reports import (
    ClassReport,
    ClassSubset,
    OutputsReport,
    ReliabilityBin,
    Report,
    Subset,
)
from scalerfm._setup import Schema
from scalerfm._tables import Classes
from scalerfm._trees import ClassTrees, FoldedTrees, Forest, TreeMean
from scalerfm_solvers._kernels import Component
from scalerfm_solvers._learning import Hyperparameters
from scalerfm_solvers._linear import NystromFactors
from scalerfm_solvers._neighbours import Layer, Neighbours, NestedSamples, OneOutput
from scalerfm_solvers._shards import Rows


class Record(NamedTuple):
    kind: type
    attributes: dict[str, str]  # by tag


def _record(kind: type, *tags: str, **renamed: str) -> Record:
    return Record(kind, {tag: tag for tag in tags} | renamed)


_OF_A_GP_HEAD = (
    *("schema", "kernel", "posterior", "calibration", "adaptation", "running_coverage"),
    *("recent", "unwidened", "new_levels"),
)
_OF_A_REPORT = "rows", "nominal_coverage", "not_independent"

RECORDS = {
    # The model
    "model": _record(Model, "parts", "names", "shared", "sharing", "joint", "sketch", "report"),
    "regression head": _record(
        RegressionHead,
        *_OF_A_GP_HEAD,
        "gap_noise",
        *("novelty_threshold", "noise", "quantiles", "spread_sees_coordinates"),
        *("smearing", "masses", "stretches", "unseen", "offset"),
    ),
    "class head": _record(
        ClassHead,
        *_OF_A_GP_HEAD,
        *("classes", "log_class_weights", "watched", "within_classes", "confidence"),
    ),
    "count head": _record(
        CountHead,
        *_OF_A_GP_HEAD,
        *("counts", "first", "working", "stack", "dispersion", "novelty_threshold", "watched"),
        *("offset", "pools"),
    ),
    "point head": _record(PointHead, "schema", "kernel", "function"),
    "schema": _record(
        Schema,
        *("encoder", "target", "target_name", "named", "array_columns"),
        *("feature_matrix", "importances", "solves", "n_rows", "mean_weight", "spellings"),
        *("sample", "groups_name", "order_by", "weight_name", "exposure"),
    ),
    # Encoding
    "target": _record(
        Target, "transform", "bounds", "centre", "spread", "fences", "masses", "placeholders"
    ),
    "encoder": _record(Encoder, "columns", "target_means", "trend", "responses", "known_noise"),
    "classes": _record(Classes, "labels", "dtype", "counts"),
    "known noise": _record(KnownNoise, "name", "mean", "unit", "unexplained"),
    "vector column": _record(Vector, "name", "centre", "directions", "spread", "flag_nulls"),
    "trend": _record(Trend, "slopes", "intercept", "tamed"),
    "scaling": _record(Scaling, "centre", "spread", "fill"),
    "number column": _record(Number, "name", "scaling", "flag_nulls", "tame"),
    "timestamp column": _record(
        Timestamp, "name", "zone", "scaling", "cycles", "flag_nulls", "placeholders"
    ),
    "category column": _record(Category, "name", "levels", "n_hot", "shares"),
    "target means": _record(TargetMeans, "members", "keys", "means"),
    "sketch": _record(Sketch, "keys", "counts"),
    "rows": _record(
        Rows, "x", "levels", "y", "weight", "position", "identity", "group", "time", "baseline"
    ),
    # Counts
    "count target": _record(CountTarget, "likelihood", "label", "rate", "exposure"),
    "first rate": _record(FirstRate, "folds", "lines", "forests", "level"),
    "rate folds": _record(Folds, "count", "window", "grouped", "seed"),
    "log-linear model": _record(
        LogLinear, "columns", "bent", "knots", "low", "high", "slopes", "intercept"
    ),
    "working response": _record(
        Working, "dispersion", "doubt", "centre", "spread", "usual_variance", "unit"
    ),
    "rate stack": _record(RateStack, "level", "of_first", "of_gp"),
    "dispersion": _record(Dispersion, "power", "scale", "excess", "caution"),
    # The metric
    "embedding": _record(Embedding, "factor", "warps", "offsets", "has_key"),
    "warps": _record(Warps, "columns", "knots", "slopes"),
    "kernel ridge": _record(KernelRidge, "embedding", "centres", "alpha", "mean", "solve"),
    "solve": _record(Solve, "stage", "solver", "status", "steps", "residual", "history"),
    # Posteriors
    "hyperparameters": _record(Hyperparameters, "mean", "scale", "lengthscale", "ridge"),
    "exact posterior": _record(ExactPosterior, "engine", "trees"),
    "cholesky engine": _record(Cholesky, "embedding", "hyperparameters", "rows", "solve"),
    "iterative engine": _record(
        Iterative,
        "embedding",
        "hyperparameters",
        "rows",
        "alpha",
        "solve",
        "n_neighbours",
        "variance_solver",
    ),
    "variance solver": _record(VarianceSolver, "preconditioner", "tolerance", "max_steps"),
    "nystrom posterior": _record(
        NystromPosterior, "function", "factors", "hyperparameters", "gram_rows"
    ),
    "nystrom factors": _record(NystromFactors, "centres", "ridge", "prior", "precision"),
    "vecchia posterior": _record(  # only from before format 6
        HandoverPosterior,
        *("embedding", "neighbours", "n_neighbours", "ridge", "global_model"),
        *("scale", "blend", "novelty_threshold", "global_noise", "first_added"),
        *("trees", "trees_share"),
    ),
    "local posterior": _record(
        VecchiaPosterior,
        *("embedding", "neighbours", "n_neighbours", "ridge", "kernel", "prior_mean"),
        *("scale", "samples", "novelty_threshold", "first_added", "n_usual", "entities"),
    ),
    "local kernel": _record(LocalKernel, "ridge", "components", "nugget"),
    "entities": _record(Entities, "known", "variance", "new_is_novel"),
    "kernel component": _record(Component, "kernel", "scales", "share"),
    "prior mean": _record(PriorMean, "constant", "smooth", "trees", "coefficients", "variance"),
    "global fit": _record(GlobalFit, "function", "ridge", "noise_share"),
    "nested samples": _record(NestedSamples, "indexes", "seed"),
    "shared gp": _record(SharedGP, "gp", "global_scales"),
    "class posterior": _record(
        ClassPosterior,
        *("embedding", "neighbours", "n_neighbours", "ridge", "priors", "global_model"),
        *("stack", "novelty_threshold", "trees", "first_added", "local_stack"),
    ),
    "centroid gp": _record(CentroidGP, "function", "ridge", "weights", "hyperparameters"),
    "centroid posterior": _record(
        CentroidPosterior,
        *("gp", "trees", "share", "directions", "window", "variance_factor", "novelty_threshold"),
        "out_of_fold",
    ),
    "centroid classes": _record(
        CentroidClasses, "gp", "priors", "stack", "novelty_threshold", "directions", "trees"
    ),
    "stack": _record(Stack, "slopes", "biases"),
    "one output": _record(OneOutput, "index", "place"),
    "neighbour index": _record(Neighbours, "cells", "leaves", "starts", "records", "older"),
    "index layer": _record(Layer, "tiles", "starts", "earliest", "groups"),
    # Trees
    "forest": _record(Forest, "features", "thresholds", "children", "values", "roots", "depths"),
    "tree mean": _record(
        TreeMean, "forest", "identities", "out_of_fold", "window", "rounds", "later_rounds"
    ),
    "folded trees": _record(FoldedTrees, "forest", "rounds"),
    "class trees": _record(ClassTrees, "forests", "rounds"),
    "tree blend": _record(TreeBlend, "trees", "share", "shrinkage", "novelty_threshold", "rows"),
    "tree quantiles": _record(TreeQuantiles, "sharp", "forests", "weights"),
    # Noise and calibration
    "kernel basis": _record(
        KernelBasis,
        "low",
        "high",
        "centre",
        "spread",
        "metric",
        "centres",
        "weights",
        "linear",
        "bias",
    ),
    "noise model": _record(NoiseModel, "basis", "level", "mixture", "caution", "log_ceiling"),
    "global noise": _record(GapNoise, "model", "novelty_threshold", "mean_variance", "margin"),
    "masses": _record(
        Masses,
        *("values", "shares", "mean_distances", "logit_slopes", "logit_basis"),
        *("shift_slopes", "shift_basis", "shift_unit", "variance_factor", "most_variance"),
    ),
    "smearing": _record(Smearing, "low", "high", "slopes", "intercept"),
    "unseen values": _record(
        UnseenValues, "columns", "covariance", "lesser_variances", "matters", "least_variance"
    ),
    "stretch": _record(Stretch, "own", "size", "power"),
    "symmetric quantiles": _record(Symmetric, "scaled"),
    "sharp quantiles": _record(Sharp, "basis", "median", "gaps"),
    "sharp gp quantiles": _record(SharpGP, "thetas", "betas"),
    "calibration": _record(
        Calibration, "pooled", "novelty_threshold", "by", "labels", "groups", "errors"
    ),
    "held-out errors": _record(Errors, "z", "std", "traits", "reliability"),
    "traits": _record(Traits, "position", "group", "time", "numbers", "labels"),
    "scores": _record(Scores, "count", "ranks", "values", "std_scale"),
    "adaptation": _record(
        Adaptation,
        *("pooled", "groups", "centre", "unit", "rows"),
        *("shares", "squares", "losses", "debts", "two_sided"),
    ),
    "running coverage": _record(RunningCoverage, "rows", "overall", "recent"),
    # The fit's report
    "report": _record(
        Report,
        *_OF_A_REPORT,
        *("rmse", "nll", "crps", "coverage", "coverage_error", "width", "interval_score", "ece"),
        *("extrapolating", "by_width", "by_group"),
        *("deviance", "power", "predicted_total", "observed_total"),
    ),
    "subset": _record(Subset, "rows", "coverage", "width", "interval_score", "rmse"),
    "outputs report": _record(OutputsReport, *_OF_A_REPORT, "joint_coverage", "by_output"),
    "class report": _record(
        ClassReport,
        *_OF_A_REPORT,
        *("log_loss", "accuracy", "brier", "calibration_error", "auc", "coverage", "set_size"),
        *("extrapolating", "reliability", "by_class", "by_group"),
    ),
    "class subset": _record(ClassSubset, "rows", "coverage", "set_size", "accuracy", "log_loss"),
    "reliability bin": _record(ReliabilityBin, "rows", "predicted", "observed"),
    # From added rows
    "recent rows": _record(
        Recent,
        *("call", "group", "weight", "score", "place", "residual", "sd", "absurd", "x", "errors"),
    ),
    "offset": _record(Offset, "starts", "values", "mass", "precision", "dispersion", "surprise"),
    "new levels": _record(NewLevels, "column", "factor", "lone", "noises", "gp", "stack"),
    "level gp": _record(LevelGP, "rows", "prior_weights", "lengthscale", "ridge"),
    "level rows": _record(
        LevelRows, "key", "position", "z", "weight", "y", "expected", "spread", "novelty"
    ),
    # Only in checkpoints, which are never migrated
    "metric": _record(Metric, "matrix", "embedding", "sensitivity", "solves", "own_errors", "rmse"),
    "round": _record(Round, "metric", "alpha", "outer", "errors"),
    "several targets": _record(SeveralTargets, "names", "outputs"),
    "class target": _record(ClassTarget, "classes"),
    "out of fold": _record(OutOfFold, "positions", "means"),
    "refined metric": _record(Refined, "embedding", "ridge"),
}

_TAGS = {record.kind: tag for tag, record in RECORDS.items()}


def tagged(value: Any) -> tuple[str, dict[str, Any]] | None:
    """A record's tag, and its fields by theirs. None for anything else."""
    tag = _TAGS.get(type(value))
    if tag is None:
        return None
    return tag, {
        field: getattr(value, attribute) for field, attribute in RECORDS[tag].attributes.items()
    }


def build(tag: str, fields: dict[str, Any]) -> Any:
    """The inverse of `tagged`."""
    kind, attributes = RECORDS[tag]
    return kind(**{attributes[field]: value for field, value in fields.items()})
