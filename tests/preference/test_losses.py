"""One step's loss and gradients against the papers and TRL, however the step is cut."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer

import tunewright
from tests import oracle
from tests.preference import papers
from tunewright.devices import CpuDevice
from tunewright.objectives import objective_for
from tunewright.planning.shape import Route
from tunewright.recipe import read_recipe
from tunewright.training.observer import Observer
from tunewright.training.order import Order
from tunewright.training.ranks.group import ALONE
from tunewright.training.references import References
from tunewright.workflows.job import Job

EVERY_ROW = np.arange(8)


class Bench:
    def __init__(self, recipe, route=Route.FUSED):
        self.recipe, self.job = recipe, Job(read_recipe(recipe), CpuDevice(), ALONE)
        job, references, order = self.job, References(), Order(8, self.job.recipe.schedule)
        job.blueprint.route = route
        self.stepper = job.stepper(job.plan(job.data, order, Observer()), 1, None)
        if job.objective.needs_reference:
            job.score_apart(job.recipe, references, references.due([(job.data.train, [EVERY_ROW])]), job.data, order)
        self.samples = references.attached(job.data).train

    def assert_equals(self, loss, model, **settings):
        model.zero_grad()
        loss.backward()
        for budget in 1, 300, 10_000:
            objective, plan = objective_for(read_recipe(self.recipe | settings)), self.stepper.plan
            stepper = replace(self.stepper, objective=objective, plan=replace(plan, budget=budget))
            share = stepper.share(self.samples, EVERY_ROW)
            means = stepper.accumulate(share, 0, stepper.baseline([share]))
            assert means[0].item() == pytest.approx(loss.item(), rel=1e-4)
            oracle.assert_same(oracle.gradients(stepper.engine.scorer.model), oracle.gradients(model))
            stepper.engine.discard()
        return objective.report(dict(zip(objective.figures, means.tolist(), strict=True)))


def trl_loss(trainer, config, recipe, model, columns, reference=None, **settings):
    import trl

    arguments = getattr(trl, config)(
        recipe["output_dir"],
        per_device_train_batch_size=8,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        **settings,
    )
    # Its KTO shuffles the rows before it mismatches their answers.
    unshuffled = np.random.default_rng(arguments.seed).permutation(8).argsort()
    built = getattr(trl, trainer)(
        model,
        **{"ref_model": reference} if reference else {},
        args=arguments,
        train_dataset=Dataset.from_list(papers.rows()).select(unshuffled).select_columns(columns),
        processing_class=AutoTokenizer.from_pretrained(recipe["model_name_or_path"]),
    )
    return built.compute_loss(built.model, next(iter(built.get_train_dataloader())))


def test_every_loss_on_pairs_is_the_papers_and_trls(recipe, tuned_adapter, step):
    base = recipe["model_name_or_path"]
    bench = Bench(recipe | {"adapter_name_or_path": tuned_adapter, "ref_model": base})
    model, reference = oracle.load(base, tuned_adapter), oracle.load(base)
    for settings in (
        {"pref_loss": "hinge", "pref_beta": 0.5},
        {"pref_loss": "ipo"},
        {"pref_loss": "orpo", "pref_beta": 0.7},
        {"pref_loss": "simpo", "pref_beta": 2.0, "simpo_gamma": 0.3},
        {"dpo_label_smoothing": 0.2, "pref_ftx": 0.4},
    ):
        figures = bench.assert_equals(papers.dpo(model, reference, step, **settings), model, **settings)

    rewards = torch.tensor([[0.1 * papers.ratio(model, reference, r, s) for s in ("chosen", "rejected")] for r in step])
    assert [figures["rewards/chosen"], figures["rewards/rejected"]] == pytest.approx(rewards.mean(0).tolist(), abs=1e-4)
    assert 0 < figures["rewards/accuracies"] == (rewards[:, 0] > rewards[:, 1]).float().mean() < 1
    for kind in "sigmoid", "hinge", "ipo":
        columns = ["prompt", "chosen", "rejected"]
        theirs = trl_loss("DPOTrainer", "DPOConfig", recipe, model, columns, reference, loss_type=[kind])
        bench.assert_equals(theirs, model, pref_loss=kind)


def test_kto_is_the_papers_and_trls_with_a_baseline_over_the_whole_step(recipe, tuned_adapter, step, tmp_path):
    # The reference is bad at these answers, so that the divergence is not clamped away.
    base, spoilt = recipe["model_name_or_path"], oracle.load(recipe["model_name_or_path"])
    spoilt.model.norm.weight.data *= 2
    spoilt.save_pretrained(tmp_path / "reference")
    AutoTokenizer.from_pretrained(base).save_pretrained(tmp_path / "reference")
    bench = Bench(recipe | {"stage": "kto", "adapter_name_or_path": tuned_adapter, "ref_model": tmp_path / "reference"})
    model = oracle.load(base, tuned_adapter)
    settings = {"pref_beta": 0.2, "pref_ftx": 0.1, "kto_chosen_weight": 0.7, "kto_rejected_weight": 1.6}
    figures = bench.assert_equals(papers.kto(model, spoilt, step, **settings), model, **settings)
    assert 1 < figures["kl"] == pytest.approx(papers.divergence(model, spoilt, step).item(), rel=1e-4)
    bad = [0.2 * papers.ratio(model, spoilt, row, "chosen").item() for row in step if not row["label"]]
    assert figures["rewards/rejected"] == pytest.approx(np.mean(bad), rel=1e-4)
    theirs = trl_loss("KTOTrainer", "KTOConfig", recipe, model, ["prompt", "completion", "label"], spoilt)
    bench.assert_equals(theirs, model)


def test_the_reward_loss_is_bradley_terrys_and_trls_on_every_route(recipe, step):
    run = tunewright.train(recipe, stage="rm", max_steps=1).output_dir
    model = papers.classifier(recipe["model_name_or_path"], run)
    for route in Route:
        bench = Bench(recipe | {"stage": "rm", "adapter_name_or_path": run}, route)
        bench.assert_equals(papers.rm(model, step), model)
    bench.assert_equals(
        trl_loss("RewardTrainer", "RewardConfig", recipe, model, ["prompt", "chosen", "rejected"]), model
    )


@pytest.mark.parametrize("route", [Route.FUSED, Route.PADDED, Route.SINGLE])
def test_a_pair_stays_together_and_the_plan_has_room_for_it(recipe, route):
    bench = Bench(recipe | {"pref_loss": "orpo", "micro_batch_tokens": 1}, route)
    stepper, samples = bench.stepper, bench.samples
    batches = [
        batch for batch, *_ in stepper.micro_batches(stepper.share(samples, EVERY_ROW), stepper.objective.groups)
    ]
    assert [len(batch.sequences) for batch in batches] == [2] * 8
    planned = np.sort(stepper.objective.largest_groups(samples, route))
    assert planned == pytest.approx(sorted(batch.tokens + 2 for batch in batches), abs=3)
    assert (planned.sum() < 0.8 * samples.tokens.sum()) == route.is_flat
