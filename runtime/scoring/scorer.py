"""The scorer, which combines the head, the domain lookup, the extra prototypes and the rejection rules."""

import copy
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..common.names import NEGATIVE_LABEL
from ..results import Candidate, Prediction
from .conditions import ConditionAligner, Conditions, find_conditions, find_contested_images
from .corrections import NEGATIVE_CLASS, find_overruled_negatives, fit_extra_prototypes
from .domains import DISCOUNT_OUTLIER_RATIO, DomainRouter, compute_outlier_ratios
from .head import Head
from .rejection import SCORE_DECIMALS, ClassScores, DistanceLimits, RejectionRule, fit_default_rule
from .search import ApproximateSearch, IndexBuilder, should_use_index
from .statistics import MAX_SAMPLE_PER_DOMAIN, ScoringSpec, Statistics, group_indices
from .whitening import multiply_batch, multiply_rows, normalize_rows

Result = TypeVar("Result")

CANDIDATE_COUNT = 5

MIN_DUPLICATE_SCORE = 0.95  # An overruled negative example vetoes only the images that score this high against it.
MAX_EXAMPLE_DISTANCE = 1e-3  # An embedding within this squared distance of an example shows the same image.
_MAX_LIGHTING_SCORE = 0.6
_DEFAULT_LIGHTING_SCORE = 0.5  # For an outlier class that has no leave-one-out score.


class Scorer:
    """An immutable function from embeddings to scores and labels, built from the statistics of a set of examples.

    Args:
        statistics: The statistics of all examples. They may be empty.
        domains: The active domain names, oldest first. There must be at least one.
        spec: The embedding spec of the examples.
        calibration: The threshold and the parameters of a stored calibration, which override the default rules.
        index_builder: The source of a search index for very many classes, or None to always search exactly.
        adapter_hashes: The examples that the encoder's adapter was trained on. Their scores are too optimistic to
            fit a rule to.
        routed_domains: The domains that the lookup chooses from. The default is `domains`.

    Attributes:
        statistics: The statistics of all examples.
        domains: The active domain names.
        unseen_sample: The rows of `statistics.sample` that are not in `adapter_hashes`.
        router: The domain lookup.
        head: The head, or None if there is no class. The remaining attributes are then empty.
        default_rules: The rule of each domain that a calibration starts from: the fitted one without distance limits.
        rules: The rejection rule of each domain that is in effect.
        thresholds: The `min_score` of each rule in `rules`, or 0 if there is no class.
        outlier_ratios: The outlier ratio of each row of `statistics.groups`.
        conditions: The conditions of each domain that has several.
        overruled_negatives: The label of the overruling class, by the hash of each overruled negative example.
            Such an example vetoes only near-duplicates of its own image.
        extra_prototypes: The prototypes of corrections and of active negative examples. It is set only with a head,
            like the remaining attributes.
        overruled_vectors: The overruled negative examples as whitened unit vectors, [examples, width].
        lighting_scores: For each domain, the score that the lighting alone causes, by the index of an outlier class.
        aligners: The second scorer of each domain whose classes were added in different conditions.
    """

    def __init__(
        self,
        statistics: Statistics,
        domains: Sequence[str],
        spec: ScoringSpec,
        *,
        calibration: tuple[float | None, Mapping[str, float]] | None = None,
        index_builder: IndexBuilder | None = None,
        adapter_hashes: Set[str] = frozenset(),
        routed_domains: Sequence[str] | None = None,
    ) -> None:
        self.statistics = statistics
        self.domains = list(domains)
        sample = statistics.sample
        self.unseen_sample = sample[np.array([key not in adapter_hashes for key in sample.hashes], bool)]
        self.router = DomainRouter(statistics, routed_domains or domains)
        self.head = Head(statistics, domains, spec) if len(statistics.groups) else None
        self.default_rules: dict[str, RejectionRule] = {}
        self.rules: dict[str, RejectionRule] = {}
        self.thresholds = dict.fromkeys(domains, 0.0)
        self.outlier_ratios = compute_outlier_ratios(statistics)
        self.overruled_negatives: dict[str, str] = {}
        self.conditions: dict[str, Conditions] = {}
        if self.head is None:
            return

        # Runs of format 1 and of the baseline methods keep their scores. The sample must include every class.
        if spec.shrinkage != "sample-size" and len(self.head.labels) <= MAX_SAMPLE_PER_DOMAIN:
            for domain in domains:
                if conditions := find_conditions(sample[sample.domains == domain]):
                    self.conditions[domain] = conditions
        rules = {domain: fit_default_rule(self.head, self.unseen_sample, domain, spec) for domain in domains}
        rules = {domain: self._widen_limits(rules, domain) for domain in domains}
        self.default_rules = {domain: replace(rule, distance_limits=None) for domain, rule in rules.items()}
        self._example_rows = [(table, group_indices(table.labels)) for table in (sample, statistics.corrections)]
        if calibration is not None:
            rules = {domain: rule.apply_calibration(*calibration) for domain, rule in rules.items()}
        self._set_rules(rules)
        self.lighting_scores = {domain: self._estimate_lighting_scores(domain) for domain in domains}
        self._searches: dict[str, ApproximateSearch] = {}
        if index_builder is not None and should_use_index(self.head):
            self._searches = {domain: ApproximateSearch(self.head, domain, index_builder) for domain in domains}

    def replace_rules(self, rules: Mapping[str, RejectionRule]) -> "Scorer":
        """Return a copy of this scorer that uses `rules`, which has the rule of each domain."""
        scorer = copy.copy(self)
        scorer._set_rules(dict(rules))
        return scorer

    def score_embeddings(
        self, embeddings: np.ndarray, domains: Sequence[str], keys: np.ndarray | None = None
    ) -> list[ClassScores]:
        """Score embeddings against the classes and the negative examples, with one matrix product for each domain.

        Args:
            embeddings: Unit vectors, each computed with the prompts of its domain, [images, width].
            domains: The active domain of each embedding.
            keys: The lookup keys, [images, key_width]. Without them, the conditions within a domain are ignored.

        Returns:
            For each image, the best `CANDIDATE_COUNT` classes, or none if there is no class, and the negative score.
        """
        if self.head is None:
            return [ClassScores((), -1.0)] * len(domains)
        return _map_by_domain(
            domains,
            lambda domain, rows: self._score_in_domain(embeddings[rows], domain, None if keys is None else keys[rows]),
        )

    def decide_labels(self, batch: Sequence[ClassScores], domains: Sequence[str]) -> list[Prediction]:
        """Return the prediction for each result of `score_embeddings` in `batch`, by the rule of its domain."""
        if self.head is None:
            return [Prediction(None, 0.0, domain, (), reason="no_classes") for domain in domains]
        return _map_by_domain(
            domains, lambda domain, rows: self.rules[domain].decide_labels([batch[row] for row in rows], domain)
        )

    def score_embedding(self, embedding: np.ndarray, domain: str, key: np.ndarray | None = None) -> ClassScores:
        """Return the result of `score_embeddings` for one `embedding` and its `key` in `domain`."""
        return self.score_embeddings(embedding[None], [domain], None if key is None else key[None])[0]

    def decide_label(self, scores: ClassScores, domain: str) -> Prediction:
        """Return the result of `decide_labels` for the `scores` of one image in `domain`."""
        return self.decide_labels([scores], [domain])[0]

    def predict_label(self, embedding: np.ndarray, domain: str, key: np.ndarray | None = None) -> Prediction:
        """Return the head's prediction for one `embedding` in `domain`: `score_embedding`, then `decide_label`."""
        return self.decide_label(self.score_embedding(embedding, domain, key), domain)

    def _widen_limits(self, rules: Mapping[str, RejectionRule], domain: str) -> RejectionRule:
        """Return the rule of `domain`, with no class's limit below the one in the domain of its prototype.

        The examples of a further domain often show the same objects as the prototype's do, and may have trained the
        domain's prompts. Their leave-one-out distances are then smaller than those of new images.
        """
        assert self.head is not None
        rule = rules[domain]
        if rule.distance_limits is None:
            return rule
        limits = dict(rule.distance_limits.by_label)
        prototype_domains = self.statistics.groups.domains[self.head.prototype_groups[domain]]
        for label, name in zip(self.head.labels, prototype_domains, strict=True):
            if name != domain and (prototype_limits := rules[name].distance_limits):
                limits[label] = max(limits[label], prototype_limits.by_label[label])
        return replace(rule, distance_limits=DistanceLimits(limits))

    def _set_rules(self, rules: dict[str, RejectionRule]) -> None:
        """Set the rules, and build the extra prototypes, which depend on the thresholds."""
        head = self.head
        assert head is not None
        self.rules = rules
        self.thresholds = {domain: rule.min_score for domain, rule in rules.items()}
        thresholds = {domain: rule.threshold for domain, rule in rules.items()}
        corrections = self.statistics.corrections
        self.overruled_negatives = find_overruled_negatives(head, corrections, self.statistics.sample, thresholds)
        is_overruled = np.array([key in self.overruled_negatives for key in corrections.hashes], bool)
        is_known = np.array(
            [label == NEGATIVE_LABEL or label in head.class_indices for label in corrections.labels], bool
        )
        self.overruled_vectors = normalize_rows(head.whiten_examples(corrections[is_overruled]))
        self.extra_prototypes = fit_extra_prototypes(head, corrections[is_known & ~is_overruled], thresholds)
        self.aligners = {
            domain: ConditionAligner(conditions, head, domain, self.extra_prototypes)
            for domain, conditions in self.conditions.items()
        }

    def _is_example(self, embedding: np.ndarray, label: str) -> bool:
        """Return whether `embedding` is that of a sampled example or a correction of the class `label`."""
        for table, rows_by_label in self._example_rows:
            differences = table.embeddings[rows_by_label.get(label, [])] - embedding
            if (np.square(differences).sum(1) <= MAX_EXAMPLE_DISTANCE).any():
                return True
        return False

    def _score_in_domain(self, embeddings: np.ndarray, domain: str, keys: np.ndarray | None) -> list[ClassScores]:
        """Return the result of `score_embeddings` for `embeddings` that are all in `domain`."""
        head = self.head
        assert head is not None
        aligned = embeddings - head.offsets[domain]
        queries = head.whitener.project_queries(aligned)
        lighting_scores = self.lighting_scores[domain]
        best_classes = self._find_best_classes(queries, aligned, domain, CANDIDATE_COUNT + len(lighting_scores))
        extra_scores = multiply_batch(queries, self.extra_prototypes.vectors).tolist()
        extra_classes = self.extra_prototypes.classes.tolist()
        duplicate_scores = multiply_batch(queries, self.overruled_vectors).max(1, initial=-1.0).tolist()

        batch = []
        for row, scores in enumerate(best_classes):
            if lighting_scores:
                scores = _discount_lighting(scores, lighting_scores, self.rules[domain].threshold)
            for class_index, score in zip(extra_classes, extra_scores[row], strict=True):
                scores[class_index] = max(score, scores.get(class_index, -1.0))
            negative_score = scores.pop(NEGATIVE_CLASS, -1.0)
            if duplicate_scores[row] >= max(MIN_DUPLICATE_SCORE, *scores.values()):
                negative_score = max(negative_score, duplicate_scores[row])
            batch.append(ClassScores(_rank_candidates(scores, head.labels), negative_score))

        is_aligned = np.zeros(len(batch), bool)
        if keys is not None and domain in self.aligners:
            aligner = self.aligners[domain]
            condition_indices = aligner.conditions.find_indices(keys)
            aligned_scores = aligner.score_queries(queries)
            is_contested, absent_scores = find_contested_images(aligned_scores, aligner.factors[condition_indices])
            for row, limit in enumerate(aligner.limits[condition_indices].tolist()):
                if is_contested[row] and not self._is_example(embeddings[row], batch[row].candidates[0].label):
                    scores = _select_best(np.arange(len(head.labels)), aligned_scores[row], CANDIDATE_COUNT)
                    candidates = _rank_candidates(scores, head.labels)
                    batch[row] = replace(batch[row], candidates=candidates, absent_score=float(absent_scores[row]))
                    is_aligned[row] = True
                else:
                    batch[row] = replace(batch[row], condition_limit=limit)

        rule = self.rules[domain]
        for row in np.flatnonzero((rule.compute_slacks(rule.collect_inputs(batch)) < 0) & ~is_aligned).tolist():
            if self._is_example(embeddings[row], batch[row].candidates[0].label):
                batch[row] = replace(batch[row], is_example=True)
        return batch

    def _find_best_classes(
        self, queries: np.ndarray, aligned: np.ndarray, domain: str, count: int
    ) -> list[dict[int, float]]:
        """Return the exact scores of each image's best `count` classes. `queries` are `aligned`, projected."""
        assert self.head is not None
        prototypes = self.head.prototypes[domain]
        search = self._searches.get(domain)
        shortlists = [search.find_shortlist(embedding, count) if search else None for embedding in aligned]
        known_shortlists = [shortlist for shortlist in shortlists if shortlist is not None]
        if len(known_shortlists) < len(shortlists):
            all_classes = np.arange(len(prototypes))
            return [_select_best(all_classes, scores, count) for scores in multiply_batch(queries, prototypes)]
        return [
            _select_best(shortlist, multiply_rows(prototypes[shortlist], query), count)
            for shortlist, query in zip(known_shortlists, queries, strict=True)
        ]

    def _estimate_lighting_scores(self, domain: str) -> dict[int, float]:
        """Return the score that the lighting alone causes, for each outlier class of `domain` by class index."""
        head = self.head
        assert head is not None
        sample = self.statistics.sample
        groups = head.prototype_groups[domain]
        is_outlier = self.outlier_ratios[groups] > DISCOUNT_OUTLIER_RATIO
        is_in_domain = self.statistics.groups.domains[groups] == domain
        if domain in self.conditions:  # The aligned scores already ignore the lighting of the smaller conditions.
            is_outlier &= [label in self.conditions[domain].labels[0] for label in head.labels]
        lighting_scores = {}
        for class_index in np.flatnonzero(is_outlier & is_in_domain).tolist():
            examples = sample[(sample.labels == head.labels[class_index]) & (sample.domains == domain)]
            scores = head.score_leave_one_out(examples)
            if scores.is_valid.any():
                estimate = head.shrinkage_rule.lighting_score_fraction * np.median(scores.own[scores.is_valid])
                lighting_scores[class_index] = float(np.clip(estimate, 0, _MAX_LIGHTING_SCORE))
            else:
                lighting_scores[class_index] = _DEFAULT_LIGHTING_SCORE
        return lighting_scores


def _map_by_domain(domains: Sequence[str], process_rows: Callable[[str, list[int]], list[Result]]) -> list[Result]:
    """Call `process_rows` with each domain and its indices in `domains`, and return the results in that order."""
    results: dict[int, Result] = {}
    for domain in dict.fromkeys(domains):
        rows = [row for row, name in enumerate(domains) if name == domain]
        results.update(zip(rows, process_rows(domain, rows), strict=True))
    return [results[row] for row in range(len(domains))]


def _select_best(class_indices: np.ndarray, scores: np.ndarray, count: int) -> dict[int, float]:
    """Return the `count` highest of `scores`, by the corresponding item of `class_indices`."""
    best_rows = np.argpartition(scores, -count)[-count:] if count < len(scores) else slice(None)
    return dict(zip(class_indices[best_rows].tolist(), scores[best_rows].tolist(), strict=True))


def _rank_candidates(scores: Mapping[int, float], labels: Sequence[str]) -> tuple[Candidate, ...]:
    """Return the best `CANDIDATE_COUNT` of `scores`, whose keys are indices in `labels`, best first."""
    ranking = sorted(scores.items(), key=lambda item: (-item[1], item[0]))[:CANDIDATE_COUNT]
    return tuple(Candidate(labels[index], round(score, SCORE_DECIMALS)) for index, score in ranking)


def _discount_lighting(
    scores: dict[int, float], lighting_scores: dict[int, float], threshold: float
) -> dict[int, float]:
    """Remove the lighting score from the outlier classes, if a regular class is plausible and would then win."""
    best_regular_score = max((score for index, score in scores.items() if index not in lighting_scores), default=-1.0)
    discounted_scores = {
        index: max((scores[index] - lighting_score) / (1 - lighting_score), -1.0)
        for index, lighting_score in lighting_scores.items()
        if index in scores
    }
    if best_regular_score > max([threshold / 3, *discounted_scores.values()]):
        return scores | discounted_scores
    return scores
