"""What a report says, in whichever form it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from rltrain.core.scoring import SEEDS_FOR_VERDICT, Goal, Metric
from rltrain.reports.grouping import (
    Settings,
    by_env,
    by_setting,
    differing,
    label_envs,
    label_groups,
    leave_out_repeats,
    makes_a_variant,
    partition,
    subject_of,
)
from rltrain.reports.runs import EVALUATION, FRAMES, SECONDS, TRAINING, RunRecord
from rltrain.reports.statistics import (
    FAILURES,
    FEW_SEEDS,
    OVERLAP,
    Comparison,
    Curve,
    Sample,
    combine,
    compare,
)
from rltrain.reports.text import compact, count, decimals
from rltrain.runs.offline import rescales, unit_of

_REMARKS = {EVALUATION: "", TRAINING: "(training returns)"}


@dataclass(eq=False)
class Group:
    """The seeds of one setting."""

    label: str
    settings: Settings  # those in which the groups of its env differ
    runs: list[RunRecord]
    curve_measure: str

    @cached_property
    def scored(self) -> list[RunRecord]:
        return [run for run in self.runs if run.score is not None]

    @cached_property
    def sample(self) -> Sample | None:
        failed = {run.seed for run in self.runs if run.status == "failed"} - {run.seed for run in self.scored}
        scores = [run.score for run in self.runs if run.score is not None]
        return Sample.of(scores, len(failed)) if scores else None

    @cached_property
    def curves(self) -> dict[str, Curve | None]:
        return {
            axis: combine([run.returns(self.curve_measure, axis) for run in self.scored]) for axis in (FRAMES, SECONDS)
        }

    @property
    def unit(self) -> str:
        return unit_of(run.config for run in self.runs)

    def length(self, axis: str) -> float | None:
        """Of the median run."""
        return median(run.reached(axis) for run in self.scored) if self.scored else None


@dataclass(eq=False)
class Section:
    """The groups whose scores can be compared: those of one env."""

    label: str
    settings: Settings
    measure: str
    goal: Goal
    curve_measure: str
    groups: list[Group]  # from the best IQM to the worst, and then those with no score
    apart_by: list[str]  # the keys that part it from other sections with its env or dataset

    @cached_property
    def ranked(self) -> list[Group]:
        return [group for group in self.groups if group.sample]

    @cached_property
    def comparisons(self) -> dict[tuple[Group, Group], Comparison]:
        samples = [group.sample for group in self.groups if group.sample]
        pairs = compare([sample.negated() for sample in samples] if self.goal == "min" else samples)
        return {(self.groups[first], self.groups[second]): result for (first, second), result in pairs.items()}

    @property
    def named(self) -> list[Group]:
        """Those that a chart can tell apart. Among a crowd, that is fewer."""
        return self.groups if len(self.groups) <= 8 else self.groups[:5]

    @property
    def unit(self) -> str:
        """What the lengths of its runs count."""
        return unit_of(run.config for group in self.groups for run in group.runs)

    @property
    def scoring(self) -> str:
        """What a run's score is."""
        if self.measure == TRAINING:
            return "the mean training return of a run's last tenth"
        if self.measure == EVALUATION:
            return "a finished run's last evaluation"
        at_its_end = self.groups[0].runs[0].is_scored_at_its_end
        return f"a run's final {self.measure}" if at_its_end else f"the mean {self.measure} of a run's last tenth"

    def against_top(self, group: Group) -> Comparison | None:
        return self.comparisons.get((self.groups[0], group))

    @cached_property
    def doubts(self) -> list[str]:
        """One for each group that the top one is not shown to beat."""
        return [result.doubt for group in self.ranked if (result := self.against_top(group)) and result.doubt]

    @property
    def winner(self) -> Group | None:
        return self.groups[0] if len(self.ranked) > 1 and not self.doubts else None

    @property
    def conclusion(self) -> str:
        if not self.ranked:
            return "No run has a final score yet, so the result is inconclusive."
        top, others = self.groups[0].label, len(self.ranked) - 1
        if not others:
            alone = "there is nothing to compare" if len(self.groups) == 1 else "the result is inconclusive"
            return f"Only {top} has final scores, so {alone}."
        if self.winner:
            rivals = self.groups[1].label if others == 1 else f"each of the {others} other groups"
            return f"{top} beats {rivals}{' with a score' * (1 < others < len(self.groups) - 1)}."
        why = " and ".join(doubt for doubt in (FEW_SEEDS, OVERLAP, FAILURES) if doubt in self.doubts)
        beaten = others - len(self.doubts)
        lead = f"beats only {beaten} of the {others} other groups" if beaten else "is not shown to be better"
        few = any(len(group.scored) < SEEDS_FOR_VERDICT for group in self.ranked)
        advice = f" A verdict takes at least {count(SEEDS_FOR_VERDICT, 'seed')} a group." * few
        return f"The result is inconclusive ({why}): {top} is on top, but {lead}.{advice}"

    @property
    def notes(self) -> list[str]:
        notes, scores = [], "returns" if self.measure in (EVALUATION, TRAINING) else "scores"
        if self.apart_by:
            notes.append(
                f"Runs with another {_either(self.apart_by)} stand apart: their {scores} may mean other things."
            )
        if "loss" in self.apart_by:
            notes.append("To compare losses by how near they stay to the data, add --metric eval/action_error.")
        if keys := [key for key in self.groups[0].settings if rescales(key, self.measure)]:
            notes.append(f"The order says little, since {_either(keys)} may change the scale of {self.measure}.")
        if keys := [key for key in self.groups[0].settings if makes_a_variant(key)]:
            notes.append(
                f"The groups play different envs. Their order holds only if {_either(keys)} leaves returns comparable."
            )
        if self.measure == TRAINING:
            notes.append(f"These runs were not evaluated. A score is {self.scoring}.")
        elif self.measure != EVALUATION or self.goal == "min":
            notes.append(f"A score is {self.scoring}, and {'lower' if self.goal == 'min' else 'higher'} is better.")
        if self.curve_measure != self.measure:
            notes.append("The curves show training returns, since most runs have fewer than two evaluations.")
        if any(group.runs[0].in_a_search for group in self.groups):
            notes.append("The best trials of a search are partly lucky. Judge the winner by the study's check folder.")
        if stops := [run.stopped_by for group in self.groups for run in group.scored if run.stopped_by]:
            notes.append(f"{count(len(stops), 'run')} stopped early, by {' or '.join(sorted(set(stops)))}.")
        notes += self._notes_on_lengths()
        for group in self.ranked:
            if missing := sum(not len(run.returns(self.curve_measure)[0]) for run in group.scored):
                notes.append(f"The curve of {group.label} lacks {count(missing, 'run')} with no such values logged.")
        return notes

    def _notes_on_lengths(self) -> list[str]:
        by_unit = partition(self.groups, lambda group: group.unit)
        notes = ["The offline groups count updates, and the others frames."] * (len(by_unit) > 1)
        for unit, groups in by_unit.items():
            lengths = sorted(filter(None, (group.length(FRAMES) for group in groups)))
            if lengths and lengths[-1] > 1.1 * lengths[0]:  # a rollout may overshoot the budget by a little
                span = f"{compact(lengths[0])} to {compact(lengths[-1])}"
                notes.append(f"The groups trained unequally long: {span} {unit}.")
        return notes

    @cached_property
    def _decimals(self) -> int:
        return decimals(run.score for group in self.groups for run in group.runs if run.score is not None)

    def show(self, score: float) -> str:
        return f"{score:z,.{self._decimals}f}" if abs(score) < 1e12 else f"{score:.3e}"

    def show_interval(self, sample: Sample) -> str:
        return " to ".join(map(self.show, sample.interval or ()))


@dataclass
class Report:
    sections: list[Section]
    runs: list[RunRecord]

    @classmethod
    def of(cls, runs: Sequence[RunRecord]) -> "Report":
        envs = by_env([run for run in runs if run.config])
        remarks = [_REMARKS.get(members[0].measure, f"({members[0].measure})") for _, members in envs]
        labels = label_envs([settings for settings, _ in envs], remarks)
        sections = []
        for label, (env, members) in zip(labels, envs, strict=True):
            alike = (other for other, theirs in envs if theirs[0].measure == members[0].measure)
            namesakes = [other for other in alike if subject_of(other) == subject_of(env)]
            sections.append(_section(label, env, members, apart_by=differing(namesakes)))
        return cls(sections, list(runs))

    @property
    def unit(self) -> str:
        return unit_of(run.config for run in self.runs if run.config)

    @property
    def left_out(self) -> list[RunRecord]:
        return [run for run in self.runs if run.score is None]

    @cached_property
    def homes(self) -> dict[RunRecord, tuple[Section, Group]]:
        return {run: (section, group) for section in self.sections for group in section.groups for run in group.runs}


def _section(label: str, env: Settings, runs: list[RunRecord], apart_by: list[str]) -> Section:
    parts = by_setting(runs)
    for _, members in parts:
        leave_out_repeats(members)
    settings = [each for each, _ in parts]
    labels = label_groups(settings, [members for _, members in parts])
    keys, curve_measure = differing(settings), _curve_measure(runs)
    groups = [
        Group(name, {key: own.get(key) for key in keys}, sorted(members, key=lambda run: run.seed or 0), curve_measure)
        for name, (own, members) in zip(labels, parts, strict=True)
    ]
    merit = Metric(goal=runs[0].goal).merit
    groups.sort(key=lambda group: (-merit(group.sample.iqm if group.sample else None), group.label))
    return Section(label, env, runs[0].measure, runs[0].goal, curve_measure, groups, apart_by)


def _either(keys: Sequence[str]) -> str:
    return " or ".join(keys[:3]) + f" (+{len(keys) - 3})" * (len(keys) > 3)


def _curve_measure(runs: Sequence[RunRecord]) -> str:
    """One kind of return for a whole chart: the evaluations, if they make a line."""
    if runs[0].measure not in (EVALUATION, TRAINING):
        return runs[0].measure
    deciding = [run for run in runs if run.score is not None] or runs
    points = {measure: median(len(run.returns(measure)[0]) for run in deciding) for measure in (EVALUATION, TRAINING)}
    too_few = points[EVALUATION] < min(2, points[TRAINING])
    return TRAINING if too_few or runs[0].measure == TRAINING else EVALUATION
