"""Planning the runs of a study. A plan is a pure function of the results so far."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal

import numpy as np

from hcl_bench.evaluation.measurement import pack_classes
from hcl_bench.execution.task import Stack, Task
from hcl_bench.files import compute_digest
from hcl_bench.search.local_search import Search, TrialState, run_grid_search, run_local_search
from hcl_bench.settings.points import Point
from hcl_bench.storage.record import Record
from hcl_bench.storage.serialization import serialize
from hcl_bench.storage.study_record import Study, Trial, VariantRecord, describe_heads
from hcl_bench.study.identity import get_conditions, identify_run
from hcl_bench.study.looks import count_looks
from hcl_bench.study.setup import Setup
from hcl_bench.study.stacking import form_stacks, is_stackable
from hcl_bench.study.variants import ResolvedVariant
from hcl_bench.training.history import ValidationScore

FindRecord = Callable[[Task], Record | None]


@dataclass
class Plan:
    """The decided part of a study, with placeholders for estimating the cost of the rest."""

    study: Study
    tasks: list[Task] = field(default_factory=list)  # in training order
    expected_tasks: list[Task] = field(default_factory=list)  # the minimum still to be decided
    possible_tasks: list[Task] = field(default_factory=list)  # the maximum beyond that
    best_run_ids: set[str] = field(default_factory=set)  # each search's best trial so far
    stacks: dict[Trial, Stack] = field(default_factory=dict)  # of the trials that are in one


class Planner:
    """Plans the study of one `Setup`.

    With search_scope=per_seed, each seed is a replicate: it has its own validation split and its
    own search, whose best trial is the reported run. Otherwise one search serves all seeds.
    """

    def __init__(self, setup: Setup, command: str = "") -> None:
        self.setup, self.settings = setup, setup.workload.settings
        self._tasks: dict[tuple[object, ...], Task] = {}
        self._finished_searches: dict[tuple[str, int], Search] = {}  # by variant and seed
        settings, dataset, conditions = self.settings, setup.workload.dataset, get_conditions(setup)
        self.is_per_seed = conditions.search_scope == "per_seed"
        self._is_stackable = is_stackable(setup.workload, setup.trace.model)
        variants = [self._describe_variant(variant) for variant in setup.variants.values()]
        question = [serialize(conditions), [serialize(variant) for variant in variants]]
        scope = [settings.seeds, settings.search_seed, settings.search_only, settings.max_trials]
        self.study_id = compute_digest([question, scope])
        group_ids, group_indices = np.unique(dataset.test.groups, return_inverse=True)
        study = Study(
            id=self.study_id,
            name=settings.study_name,
            conditions=conditions,
            variants=variants,
            seeds=() if settings.search_only else settings.seeds,
            reference=settings.reference,
            margin=settings.margin,
            sample_counts=dataset.sample_counts,
            class_names=dataset.class_names,
            test_labels=pack_classes(dataset.test.labels),
            test_groups=pack_classes(group_indices) if len(group_ids) < len(dataset.test) else "",
            command=command,
            started=datetime.now(UTC).isoformat(),
        )
        self._empty_study = replace(study, look=count_looks(study, settings.output_dir))

    def make_plan(self, find_record: FindRecord) -> Plan:
        plan, variants = Plan(self._empty_study), self.setup.variants
        searches: dict[str, dict[int, Search]] = {name: {} for name in variants}
        for seed in self.settings.seeds if self.is_per_seed else [self.settings.search_seed]:
            for name, variant in variants.items():
                searches[name][seed] = self._search(variant, seed, find_record)
                self._add_tasks(plan, variant, seed, searches[name][seed])
        if not self.is_per_seed:  # seed by seed, so that a stopped study has complete pairs
            plan.tasks.sort(key=lambda task: task.trial.seed if task.is_final else -1)
        records = [self._add_trials(v, plan.tasks, searches[v.name]) for v in plan.study.variants]
        plan.study = replace(plan.study, variants=records)
        return plan

    def _search(self, variant: ResolvedVariant, seed: int, find: FindRecord) -> Search:
        def get_score(point: Point) -> ValidationScore | TrialState:
            if record := find(self._get_task(variant, "search", point, seed)):
                return record.validation_score or TrialState.FAILED
            return TrialState.PENDING

        space, key = variant.space, (variant.name, seed)
        if key in self._finished_searches:
            return self._finished_searches[key]
        if not (variant.has_search or self.settings.search_only):
            search = Search(best_point=space.center, is_finished=True)
        elif not space.log_scale_axes:
            search = run_grid_search(space, get_score)
        else:
            search = run_local_search(space, space.center, self.settings.max_trials, get_score)
        if search.is_finished:
            self._finished_searches[key] = search
        return search

    def _add_tasks(self, plan: Plan, variant: ResolvedVariant, seed: int, search: Search) -> None:
        """Add the trials of `search` to `plan`, and either its final runs or placeholders."""
        space, point = variant.space, search.best_point
        for points in search.rounds:
            tasks = [self._get_task(variant, "search", trial, seed) for trial in points]
            plan.tasks += tasks
            if self._is_stackable and not search.is_finished:
                plan.stacks |= {task.trial: stack for stack in form_stacks(tasks) for task in stack}
        if point is not None:
            plan.best_run_ids.add(self._get_task(variant, "search", point, seed).run.id)
        if search.is_finished:
            # A replicate whose trials all diverged reports one of them, and so counts as unstable.
            if point is not None or self.is_per_seed:
                point = search.trials[0] if point is None else point
                plan.tasks += self._get_final_tasks(variant, point, seed)
            return
        trial = self._get_task(variant, "search", space.center, seed)
        finals = self._get_final_tasks(variant, space.center, seed)
        plan.expected_tasks += [task for task in finals if task.run.id != trial.run.id]
        if space.log_scale_axes:
            max_count, requested_count = self.settings.max_trials, len(search.trials)
            neighbors = space.get_neighbors(space.center) + space.get_diagonal_neighbors(
                space.center
            )
            min_count = max(requested_count, min(max_count, 1 + len(neighbors)))
            plan.expected_tasks += [trial] * (min_count - requested_count)
            plan.possible_tasks += [trial] * (max_count - min_count)

    def _get_final_tasks(self, variant: ResolvedVariant, point: Point, seed: int) -> list[Task]:
        seeds = [s for s in self._empty_study.seeds if s == seed or not self.is_per_seed]
        return [self._get_task(variant, "final", point, final_seed) for final_seed in seeds]

    def _get_task(
        self, variant: ResolvedVariant, stage: Literal["search", "final"], point: Point, seed: int
    ) -> Task:
        key = variant.name, stage, point, seed
        if key not in self._tasks:
            config = full_config = variant.get_config(point)
            if stage == "search":  # the closing phase has no effect on the selection
                epochs = config.recipe.epochs
                if "epochs" not in variant.axes:
                    epochs = min(epochs, self.settings.search_epochs or epochs)
                recipe = replace(config.recipe, epochs=epochs, closing_epochs=0)
                config = replace(config, recipe=recipe)
            has_own_split = self.is_per_seed and self.setup.workload.dataset.can_redraw_validation
            run = identify_run(self.setup, variant, config, seed, seed if has_own_split else None)
            is_reportable = self.is_per_seed and config.recipe == full_config.recipe
            trial = Trial(stage, point, seed, run.id)
            self._tasks[key] = Task(
                variant.name,
                trial,
                config,
                run,
                is_reportable,
                self._is_stackable and stage == "search",
            )
        return self._tasks[key]

    def _describe_variant(self, variant: ResolvedVariant) -> VariantRecord:
        config = variant.get_config(variant.space.center)
        definition = describe_heads(config.heads) | variant.values
        definition |= {"closing_epochs": config.recipe.closing_epochs}
        definition |= {"method": variant.method.__name__, "source": variant.code_hash}
        return VariantRecord(
            name=variant.name,
            definition=Point({k: v for k, v in definition.items() if k not in variant.axes}),
            axes=dict(variant.axes),
            log_scale_axes=variant.log_scale_axes,
            is_control=variant.is_control,
            ablation=variant.ablation,
        )

    def _add_trials(
        self, record: VariantRecord, tasks: list[Task], searches: dict[int, Search]
    ) -> VariantRecord:
        choices = [
            (seed, search.best_point)
            for seed, search in searches.items()
            if search.is_finished and search.best_point is not None
        ]
        return replace(
            record,
            sample_flops=self.setup.variants[record.name].sample_flops,
            trials=[task.trial for task in tasks if task.variant == record.name],
            choice=choices[0][1] if choices and not self.is_per_seed else None,
            choices_by_seed=choices if self.is_per_seed else [],
            is_capped=any(search.is_capped for search in searches.values()),
        )
