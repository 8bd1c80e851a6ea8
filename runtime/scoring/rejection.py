"""The confidence model, and the rule that decides whether an image gets a label or is rejected as unknown."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace

import numpy as np

from ..results import Candidate, Prediction
from .head import Head
from .leave_one_out import LeaveOneOutScores
from .statistics import ExampleTable, ScoringSpec, group_indices
from .whitening import normalize_rows

SCORE_DECIMALS = 6  # Scores and confidences are rounded to this many decimals.
UNLIMITED_DISTANCE = 8.0  # Far above the distance of any scores.

# The base threshold, which rejects out-of-distribution images. The distance limits are usually stricter.
_BASE_THRESHOLD = 0.27  # Out-of-distribution images score below this.
_FEW_EXAMPLES_DECREASE = 0.1  # All scores are lower when there are very few examples.
_SINGLE_CLASS_INCREASE = 0.12  # Scores are higher for a single class, because the center removes only half its mean.
_MEDIAN_TOLERANCE = 0.33  # A new image may score this much below the median leave-one-out score.
_MAX_THRESHOLD_INCREASE = 0.2  # Images of one capture session resemble each other more than later images do.
_MAX_SCORED_PAIRS = 2_000_000  # The number of (example, class) pairs that are scored to fit one rule.

# The distance limits.
_BACKGROUND_SCORE = 0.2  # About the highest score of an out-of-distribution image.
_DISTANCE_ORIGIN = 1.02  # Distances are measured from this score, so that their logarithm is finite.
_RUNNER_UP_WEIGHT = 0.75  # 0 would judge the best score alone, and 1 the margin alone.
_ACCEPTED_QUANTILE = 0.96  # The lowest percentile that accepts 92% of each validation set of the benchmark.
# With several classes, this score is accepted if no other class comes close, however alike the examples are.
_CLEAR_MATCH_SCORE = 0.75
_MIN_STANDARD_ERRORS = 2.5  # A class gets its own limit if its median exceeds the pooled one by this much.
_MAD_TO_DEVIATION = 1.48  # The standard deviation of a normal distribution, in median absolute deviations.
_HALF_TRUST_COUNT = 4.0  # With this many leave-one-out distances, a limit is about midway to the loosest limit.
# A single class has too few distances for a percentile, so its limit assumes that they are normally distributed.
_SINGLE_CLASS_DEVIATIONS = 1.3
_PRIOR_DEVIATION = 0.25
_PRIOR_DEVIATION_WEIGHT = 20.0  # examples
_BURST_TRUST = 0.3  # The weight of the augmentations' distance in the limit of a single class of similar frames.
_MIN_DISTINCT_COUNT = 2  # A class with fewer distinct examples has no leave-one-out distance.
_KNOWN_LOGIT_AT_LIMIT = 1.0
_KNOWN_LOGIT_SLOPE = 12.0

# The prior of the confidence model. The margin weight grows with the number of examples per class.
_PRIOR_BIAS = -0.3
_PRIOR_SCORE_WEIGHT = 6.0
_PRIOR_MARGIN_WEIGHT = 5.0
_MARGIN_WEIGHT_EXPONENT = 0.65
_MAX_EFFECTIVE_CLASS_SIZE = 15
_SCORE_MIDPOINT = 0.5
# Stored examples resemble each other more than later images do, so their total weight in the fit is capped.
_MAX_LEAVE_ONE_OUT_WEIGHT = 100
_MAX_NEWTON_ITERATIONS = 50


@dataclass(frozen=True)
class ClassScores:
    """The head's scores for one image, before the rejection rule is applied.

    Attributes:
        candidates: The classes with their scores, best first. The properties need at least one.
        negative_score: The highest score against the negative examples, or -1 if there are none.
        is_example: Whether the image is a stored example of the best candidate. It is set only if it matters, which
            is when the image is beyond that class's distance limit.
        absent_score: The score, times its allowance, of a class that has no example in the image's condition and
            may be the right one instead of the best candidate. It is -1 if there is no such class.
        condition_limit: The distance limit of the image's condition, which applies in addition to that of the class.
    """

    candidates: tuple[Candidate, ...]
    negative_score: float
    is_example: bool = False
    absent_score: float = -1.0
    condition_limit: float = UNLIMITED_DISTANCE

    @property
    def best_score(self) -> float:
        """The score of the best candidate."""
        return self.candidates[0].score

    @property
    def runner_up_score(self) -> float:
        """The higher of the second candidate's score and `negative_score`."""
        if len(self.candidates) < 2:
            return self.negative_score
        return max(self.negative_score, self.candidates[1].score)

    @property
    def is_vetoed(self) -> bool:
        """Whether the negative examples score at least as high as the best candidate."""
        return self.negative_score >= self.best_score


@dataclass(frozen=True)
class ConfidenceModel:
    """A logistic regression for the probability that the best candidate is correct.

    The probability is `sigmoid(bias + margin_weight * margin + score_weight * (score - 0.5))`. The margin is the log
    ratio of the runner-up's cosine distance to the best candidate's. Unlike their difference, the ratio has about the
    same meaning for similar classes as for dissimilar ones.

    Attributes:
        bias: The intercept.
        margin_weight: The coefficient of the margin.
        score_weight: The coefficient of the best score.
        background_score: A lower bound on the runner-up's score, so that a single class has a margin too.
    """

    bias: float
    margin_weight: float
    score_weight: float
    background_score: float

    def compute_confidence(self, scores: np.ndarray, runner_up_scores: np.ndarray) -> np.ndarray:
        """Return the confidence, from 0 to 1, for best `scores` and `runner_up_scores` of the same shape."""
        margins = self._compute_margins(scores, runner_up_scores)
        logits = self.bias + self.margin_weight * margins + self.score_weight * (scores - _SCORE_MIDPOINT)
        return _compute_sigmoid(logits).round(SCORE_DECIMALS)

    def refit_to_calibration(
        self, scores: np.ndarray, runner_up_scores: np.ndarray, is_correct: np.ndarray
    ) -> "ConfidenceModel":
        """Fit the model to held-out images, with a wide prior that matters only if they are few.

        Args:
            scores: The best score of each image, [images].
            runner_up_scores: The runner-up score of each image, [images].
            is_correct: Whether the best candidate of each image is correct, [images].

        Returns:
            The fitted model.
        """
        # If all confidences are near 1, as for images that resemble a single class, the bias must be free to move far.
        logits = self._compute_features(scores, runner_up_scores) @ self._coefficients
        median_logit = float(np.median(np.abs(logits))) if len(logits) else 0.0
        prior_deviations = (1 + median_logit / 2, self.margin_weight / 2, 5.0)
        return self.fit_posterior(scores, runner_up_scores, is_correct, np.ones(len(is_correct)), prior_deviations)

    def fit_posterior(
        self,
        scores: np.ndarray,
        runner_up_scores: np.ndarray,
        is_correct: np.ndarray,
        weights: np.ndarray,
        prior_deviations: tuple[float, float, float],
    ) -> "ConfidenceModel":
        """Find the maximum a posteriori coefficients with damped Newton steps.

        Args:
            scores: The best score of each image, [images].
            runner_up_scores: The runner-up score of each image, [images].
            is_correct: Whether the best candidate of each image is correct, [images].
            weights: The weight of each image in the likelihood, [images].
            prior_deviations: The standard deviations of a Gaussian prior around this model's `bias`,
                `margin_weight` and `score_weight`.

        Returns:
            The fitted model.
        """
        features = self._compute_features(scores, runner_up_scores)
        prior_mean = self._coefficients
        prior_precision = np.diag(np.power(prior_deviations, -2))

        def compute_loss(coefficients: np.ndarray) -> float:
            logits = features @ coefficients
            cross_entropy = weights @ np.logaddexp(0, np.where(is_correct, -logits, logits))
            deviation = coefficients - prior_mean
            return float(cross_entropy + deviation @ prior_precision @ deviation / 2)

        coefficients = prior_mean
        for _ in range(_MAX_NEWTON_ITERATIONS):
            probabilities = _compute_sigmoid(features @ coefficients)
            gradient = features.T @ (weights * (probabilities - is_correct))
            gradient += prior_precision @ (coefficients - prior_mean)
            hessian = (features.T * (weights * probabilities * (1 - probabilities))) @ features + prior_precision
            step = np.linalg.solve(hessian, gradient)
            if np.abs(step).max() < 1e-5:
                break
            coefficients = min((coefficients - step / damping for damping in (1, 4, 16, 64)), key=compute_loss)
        bias, margin_weight, score_weight = coefficients.round(3).tolist()
        return ConfidenceModel(bias, margin_weight, score_weight, self.background_score)

    @property
    def _coefficients(self) -> np.ndarray:
        return np.array([self.bias, self.margin_weight, self.score_weight])

    def _compute_margins(self, scores: np.ndarray, runner_up_scores: np.ndarray) -> np.ndarray:
        runner_up_distances = _DISTANCE_ORIGIN - np.maximum(runner_up_scores, self.background_score)
        return np.log(runner_up_distances / (_DISTANCE_ORIGIN - scores))

    def _compute_features(self, scores: np.ndarray, runner_up_scores: np.ndarray) -> np.ndarray:
        """Return the constant, the margin and the centered score, stacked along a new last axis."""
        scores = np.asarray(scores, float)
        margins = self._compute_margins(scores, runner_up_scores)
        return np.stack([np.ones_like(scores), margins, scores - _SCORE_MIDPOINT], axis=-1)


def compute_distances(scores: np.ndarray | float, runner_up_scores: np.ndarray | float = -1.0) -> np.ndarray:
    """Return the log cosine distance to the best class, increased by the proximity of the runner-up.

    An image of an untaught class tends to be far from its best class, and about as near to a second one.

    Args:
        scores: The best scores.
        runner_up_scores: The runner-up scores, in the shape of `scores`. Those up to 0.2 have no effect.
    """
    runner_up_distances = _DISTANCE_ORIGIN - np.maximum(runner_up_scores, _BACKGROUND_SCORE)
    proximities = np.log((_DISTANCE_ORIGIN - _BACKGROUND_SCORE) / runner_up_distances)
    return np.log(_DISTANCE_ORIGIN - scores) + _RUNNER_UP_WEIGHT * proximities


@dataclass(frozen=True)
class DistanceLimits:
    """The largest accepted result of `compute_distances`, for each class in one domain.

    Attributes:
        by_label: The limit of each class.
    """

    by_label: dict[str, float]

    def compute_min_score(self) -> float:
        """Return the lowest score that is within the limit of any class."""
        return float(_DISTANCE_ORIGIN - np.exp(max(self.by_label.values())))


@dataclass(frozen=True)
class RuleInputs:
    """The input of `RejectionRule.evaluate_conditions`. Each attribute has the shape [images].

    Attributes:
        best_scores: The score of the best candidate.
        runner_up_scores: The higher of the second candidate's score and the negative score.
        negative_scores: The highest score against the negative examples, or -1.
        absent_scores: The `absent_score` of `ClassScores`.
        condition_limits: The `condition_limit` of `ClassScores`.
        is_example: Whether the image is a stored example of the best candidate.
        limits: The distance limit of the best candidate.
    """

    best_scores: np.ndarray
    runner_up_scores: np.ndarray
    negative_scores: np.ndarray
    absent_scores: np.ndarray
    condition_limits: np.ndarray
    is_example: np.ndarray
    limits: np.ndarray


# The key under which a stored calibration holds each field of `ConfidenceModel`.
_STORED_PARAMETER_NAMES = {
    "bias": "bias",
    "margin_weight": "lead_weight",
    "score_weight": "score_weight",
    "background_score": "background",
}


@dataclass(frozen=True)
class RejectionRule:
    """The rule that accepts or rejects the best candidate in one domain.

    Attributes:
        threshold: The minimum score of an accepted candidate.
        confidence_model: The model that computes the confidence.
        min_confidence: The minimum confidence of an accepted candidate.
        distance_limits: The limits that reject images of untaught classes, or None. A fitted calibration has none.
        checks_conditions: Whether classes that are absent from an image's condition can reject it. A calibrated
            threshold turns that off, because it must be able to accept any fraction of the images.
    """

    threshold: float
    confidence_model: ConfidenceModel
    min_confidence: float = 0.0
    distance_limits: DistanceLimits | None = None
    checks_conditions: bool = True

    @property
    def min_score(self) -> float:
        """The score below which this rule rejects a new image, whatever its best candidate and its margin."""
        if self.distance_limits is None:
            return self.threshold
        return max(self.threshold, self.distance_limits.compute_min_score())

    def get_limits(self, labels: Sequence[str]) -> np.ndarray:
        """Return the distance limit of the class of each of `labels`. Without limits, no distance exceeds it."""
        if self.distance_limits is None:
            return np.full(len(labels), UNLIMITED_DISTANCE)
        return np.array([self.distance_limits.by_label[label] for label in labels])

    def collect_inputs(self, batch: Sequence[ClassScores]) -> RuleInputs:
        """Return the scores in `batch` as arrays, with the limit of each image's best candidate."""
        return RuleInputs(
            best_scores=np.array([scores.best_score for scores in batch]),
            runner_up_scores=np.array([scores.runner_up_score for scores in batch]),
            negative_scores=np.array([scores.negative_score for scores in batch]),
            absent_scores=np.array([scores.absent_score for scores in batch]),
            condition_limits=np.array([scores.condition_limit for scores in batch]),
            is_example=np.array([scores.is_example for scores in batch], bool),
            limits=self.get_limits([scores.candidates[0].label for scores in batch]),
        )

    def compute_slacks(self, inputs: RuleInputs) -> np.ndarray:
        """Return how far each image is within its limits. It is negative beyond one, except for an example."""
        distances = compute_distances(inputs.best_scores, inputs.runner_up_scores)
        slacks = inputs.limits - distances
        if self.checks_conditions:
            margins = np.where(inputs.absent_scores > -1, inputs.best_scores - inputs.absent_scores, UNLIMITED_DISTANCE)
            slacks = np.minimum(slacks, np.minimum(margins, inputs.condition_limits - distances))
        return np.where(inputs.is_example, np.maximum(slacks, 0), slacks)

    def evaluate_conditions(self, inputs: RuleInputs) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
        """Apply the rule. It uses only elementwise operations, because the ONNX export traces it.

        Args:
            inputs: The scores of a batch of images.

        Returns:
            The confidences, [images], and (reason, mask) pairs. The first mask that is true for an image rejects it.
        """
        scores = inputs.best_scores
        slacks = self.compute_slacks(inputs)
        known_probabilities = _compute_sigmoid(_KNOWN_LOGIT_AT_LIMIT + _KNOWN_LOGIT_SLOPE * slacks)
        confidences = self.confidence_model.compute_confidence(scores, inputs.runner_up_scores)
        confidences = (confidences * known_probabilities).round(SCORE_DECIMALS)
        return confidences, [
            ("negative_example", inputs.negative_scores >= np.maximum(scores, self.threshold)),
            ("low_score", scores < self.threshold),
            ("low_score", (slacks < 0) & (scores < _DISTANCE_ORIGIN - np.exp(inputs.limits))),
            ("low_margin", slacks < 0),
            ("low_confidence", confidences < self.min_confidence),
        ]

    def decide_labels(self, batch: Sequence[ClassScores], domain: str) -> list[Prediction]:
        """Return the prediction for each item of `batch` in `domain`. The label of a rejected image is None."""
        confidences, conditions = self.evaluate_conditions(self.collect_inputs(batch))
        predictions = []
        for index, (scores, confidence) in enumerate(zip(batch, confidences.tolist(), strict=True)):
            reason = next((reason for reason, mask in conditions if mask[index]), None)
            label = None if reason else scores.candidates[0].label
            predictions.append(Prediction(label, scores.best_score, domain, scores.candidates, confidence, reason))
        return predictions

    def export_parameters(self) -> dict[str, float]:
        """Return the parameters that a calibration stores with its threshold, under their stored names."""
        parameters = {_STORED_PARAMETER_NAMES[name]: value for name, value in asdict(self.confidence_model).items()}
        return parameters | {"min_confidence": self.min_confidence}

    def apply_calibration(self, threshold: float | None, parameters: Mapping[str, float]) -> "RejectionRule":
        """Override this rule with a stored calibration.

        Args:
            threshold: The stored threshold, or None to keep this rule's.
            parameters: Any subset of the result of `export_parameters`.

        Returns:
            A rule in which each value that the calibration omits has its default. A stored threshold or confidence
            model was fitted without distance limits, so the rule has them only under a bare minimum confidence.
        """
        coefficients = {
            field.name: parameters[_STORED_PARAMETER_NAMES[field.name]]
            for field in fields(ConfidenceModel)
            if _STORED_PARAMETER_NAMES[field.name] in parameters
        }
        return RejectionRule(
            threshold=self.threshold if threshold is None else threshold,
            confidence_model=replace(self.confidence_model, **coefficients),
            min_confidence=parameters.get("min_confidence", 0.0),
            distance_limits=self.distance_limits if threshold is None and not coefficients else None,
            checks_conditions=self.checks_conditions and threshold is None,
        )


def limit_reranked_confidence(confidence: np.ndarray | float) -> np.ndarray:
    """Return the confidence of a class that a baseline ranks above the head's best: at most `1 - confidence`."""
    return np.minimum(confidence, 1 - confidence).round(SCORE_DECIMALS)


def fit_default_rule(head: Head, sample: ExampleTable, domain: str, spec: ScoringSpec) -> RejectionRule:
    """Fit the rule that applies in a domain until it is calibrated, from leave-one-out scores.

    Args:
        head: The fitted head.
        sample: A sample of the head's examples, from any domains.
        domain: The domain to fit the rule for.
        spec: The embedding spec of the examples.

    Returns:
        A rule whose `min_confidence` is 0. It has no distance limits under "sample-size" shrinkage.
    """
    max_example_count = int(np.clip(_MAX_SCORED_PAIRS // len(head.labels), 64, 512))
    examples = sample[np.flatnonzero(sample.domains == domain)[:max_example_count]]
    scores = head.score_leave_one_out(examples)
    class_sizes = head.count_distinct_examples(domain)
    if spec.shrinkage == "sample-size":
        threshold = _compute_bounded_threshold(scores, examples.weights, class_sizes, spec)
        limits = None
    else:
        threshold = compute_default_threshold(scores, examples.weights, class_sizes)
        limits = fit_distance_limits(head, examples, scores, domain, threshold)
    confidence_model = _fit_default_confidence(scores, examples.weights, class_sizes, threshold)
    return RejectionRule(threshold, confidence_model, distance_limits=limits)


def fit_distance_limits(
    head: Head, examples: ExampleTable, scores: LeaveOneOutScores, domain: str, min_score: float
) -> DistanceLimits | None:
    """Fit the limit of each class to a high quantile of the leave-one-out distances of all classes.

    A class gets a wider limit if its own distances are significantly larger, if its examples vary less than their
    augmentations do, or if there are too few distances to trust the quantile.

    Args:
        head: The fitted head.
        examples: A sample of the head's examples in `domain`.
        scores: The leave-one-out scores of `examples`.
        domain: The domain to fit the limits for.
        min_score: The score below which an image is out of distribution. It defines the loosest useful limit.

    Returns:
        The limits, or None if `examples` have neither leave-one-out scores nor augmentations.
    """
    augmented = examples[examples.augmentations[:, :1].any((1, 2))]
    best_scores, runner_up_scores, _ = scores.rank_scores()
    distances = compute_distances(best_scores, runner_up_scores)
    if not len(distances) and not len(augmented):
        return None

    class_count = len(head.labels)
    weights = examples.weights[scores.is_valid]
    # The variety of a class is 0 if it has one distinct image, or none in this domain, and 1 if it has varied images.
    is_distinct = head.count_distinct_examples(domain) >= _MIN_DISTINCT_COUNT
    varieties = (head.get_domain_class_mask(domain) & is_distinct).astype(float)
    if len(distances) and class_count == 1:
        limits = np.array([_compute_single_class_limit(distances, weights)])
    elif len(distances):
        classes = [head.class_indices[label] for label in examples.labels[scores.is_valid]]
        limits = _compute_quantile_limits(distances, weights, classes, class_count)
        limits = np.maximum(limits, compute_distances(_CLEAR_MATCH_SCORE))
    else:
        limits = np.full(class_count, compute_distances(1.0))
        varieties[:] = 0

    if len(augmented):
        floor = _compute_augmentation_distance(head, augmented, domain)
        for label, indices in group_indices(augmented.labels).items():
            varieties[head.class_indices[label]] *= _compute_variety(augmented[indices])
        limits += (1 - varieties) * np.maximum(floor - limits, 0)

    # Similar frames suggest a fixed scene, in which later images are near too. A single image suggests nothing.
    row_counts = np.bincount([head.class_indices[label] for label in examples.labels], minlength=class_count)
    burst_trust = (row_counts > 1) * (1 - varieties) * _BURST_TRUST / class_count**2
    relative_counts = varieties * weights.sum() / _HALF_TRUST_COUNT
    distrust = (1 - burst_trust) / (1 + np.maximum(relative_counts**2, relative_counts**4))
    loosest_limit = compute_distances(min_score, min_score if class_count > 1 else -1.0)
    limits += distrust * np.maximum(loosest_limit - limits, 0)
    return DistanceLimits(dict(zip(head.labels, limits.round(4).tolist(), strict=True)))


def _compute_single_class_limit(distances: np.ndarray, weights: np.ndarray) -> float:
    """Return the upper end of a normal prediction interval for `distances`, with a variance shrunk to a prior."""
    count = weights.sum()
    mean = weights @ distances / count
    squared_error = weights @ (distances - mean) ** 2 + _PRIOR_DEVIATION_WEIGHT * _PRIOR_DEVIATION**2
    variance = squared_error / (count - 1 + _PRIOR_DEVIATION_WEIGHT)
    return float(mean + _SINGLE_CLASS_DEVIATIONS * np.sqrt(variance * (1 + 1 / count)))


def _compute_quantile_limits(
    distances: np.ndarray, weights: np.ndarray, classes: list[int], class_count: int
) -> np.ndarray:
    """Return the pooled quantile of `distances` for each class, plus the significant excess of the class's median."""
    order = np.argsort(distances)
    positions = np.cumsum(weights[order]) - weights[order]
    quantile = np.interp(_ACCEPTED_QUANTILE * positions[-1], positions, distances[order])
    limits = np.full(class_count, quantile)
    median = np.median(distances)
    deviation = _MAD_TO_DEVIATION * np.median(np.abs(distances - median))
    for class_index, indices in group_indices(classes).items():
        standard_error = deviation / np.sqrt(weights[indices].sum())
        limits[class_index] += max(np.median(distances[indices]) - median - _MIN_STANDARD_ERRORS * standard_error, 0)
    return limits


def _compute_augmentation_distance(head: Head, examples: ExampleTable, domain: str) -> float:
    """Return the median distance from an augmentation to its example.

    The vectors are not whitened, because the whitening is fitted to suppress exactly these differences.
    """
    center = head.center + head.offsets[domain]
    points = normalize_rows(examples.embeddings - center)
    cosines = [
        (normalize_rows(embeddings - center) * points).sum(1) for embeddings in examples.augmentations.swapaxes(0, 1)
    ]
    return float(compute_distances(float(np.median(cosines))))


def _compute_variety(examples: ExampleTable) -> float:
    """Return the mean squared distance between `examples` of one class, over that to their augmentations, up to 1."""
    if len(examples) < 2:
        return 1.0  # The sample has one row for each of very many classes, so it cannot show a lack of variety.
    embeddings = examples.embeddings.astype(np.float32)
    pair_distance = 2 * embeddings.var(0, ddof=1).sum()
    augmentation_distance = np.square(examples.augmentations - embeddings[:, None]).sum(2).mean()
    return float(min(pair_distance / max(augmentation_distance, 1e-12), 1))


def compute_default_threshold(scores: LeaveOneOutScores, weights: np.ndarray, class_sizes: np.ndarray) -> float:
    """Compute the base threshold from the median leave-one-out score, which is robust to a few outliers.

    Args:
        scores: The leave-one-out scores of a sample of examples.
        weights: The weights of those examples, [examples].
        class_sizes: The number of distinct examples in each class, [classes].

    Returns:
        The median minus a tolerance, clipped to bounds that depend on `class_sizes`.
    """
    base = _BASE_THRESHOLD - _FEW_EXAMPLES_DECREASE / class_sizes.sum()
    saturation = np.mean(1 - 1 / class_sizes)  # 0 with one example per class, and near 1 with many.
    lower_bound = base + _SINGLE_CLASS_INCREASE * saturation**2 / len(class_sizes)
    upper_bound = base + _MAX_THRESHOLD_INCREASE * saturation
    median = _compute_score_quantile(scores, weights, 0.5)
    if median is None:
        return float(lower_bound)
    return float(np.clip(median - _MEDIAN_TOLERANCE, lower_bound, upper_bound))


def _compute_bounded_threshold(
    scores: LeaveOneOutScores, weights: np.ndarray, class_sizes: np.ndarray, spec: ScoringSpec
) -> float:
    """Return the default threshold under "sample-size" shrinkage, which needs a bound measured for the encoder."""
    class_count = len(class_sizes)
    class_density = min(np.log(class_count) / np.log(60), 1)
    scarcity = ((class_sizes**-0.6 - 0.25) / 0.75).clip(0, 1).mean()  # 1 with one example per class, 0 from ten on.
    base = spec.max_threshold - 0.35 * (0.7 - 0.55 * class_density**0.5) * scarcity
    upper_bound = float(base * (1 + 0.08 * class_density) - spec.single_class_offset * 2 / (class_count + 1))
    low_quantile = _compute_score_quantile(scores, weights, 0.05)
    if low_quantile is None:
        return upper_bound
    return float(np.clip(0.8 * low_quantile, upper_bound - 0.3, upper_bound))


def _compute_score_quantile(scores: LeaveOneOutScores, weights: np.ndarray, quantile: float) -> float | None:
    """Return the weighted `quantile` of the best scores, or None if no example has a valid score."""
    if not scores.is_valid.any():
        return None
    best_scores, _, _ = scores.rank_scores()
    order = np.argsort(best_scores)
    cumulative_weights = np.cumsum(weights[scores.is_valid][order])
    return float(best_scores[order][np.searchsorted(cumulative_weights, quantile * cumulative_weights[-1])])


def _fit_default_confidence(
    scores: LeaveOneOutScores, weights: np.ndarray, class_sizes: np.ndarray, threshold: float
) -> ConfidenceModel:
    """Return the prior confidence model for `class_sizes`, updated with the leave-one-out `scores`."""
    effective_sizes = np.minimum(class_sizes, _MAX_EFFECTIVE_CLASS_SIZE)
    margin_weight = _PRIOR_MARGIN_WEIGHT * float(np.mean(effective_sizes**_MARGIN_WEIGHT_EXPONENT))
    background_score = min(_BACKGROUND_SCORE, threshold - 0.05)
    prior = ConfidenceModel(_PRIOR_BIAS, round(margin_weight, 3), _PRIOR_SCORE_WEIGHT, round(background_score, 3))
    if len(class_sizes) < 2 or not scores.is_valid.any():
        return prior
    weights = weights[scores.is_valid]
    weights = weights * min(1, _MAX_LEAVE_ONE_OUT_WEIGHT / weights.sum())
    # The examples include no out-of-distribution image, so they carry no information about the score weight.
    prior_deviations = (0.2, 0.3 * margin_weight, 0.01)
    return prior.fit_posterior(*scores.rank_scores(), weights, prior_deviations)


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    """Return the logistic function of `logits`, in a form that does not overflow."""
    return (1 + np.tanh(logits / 2)) / 2
