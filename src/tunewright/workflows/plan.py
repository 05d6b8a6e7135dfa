"""`tunewright plan`: will the job fit, here or on a named card."""

import logging
from dataclasses import replace

from tunewright.devices import visible_cards
from tunewright.hardware import find_card
from tunewright.planning.plan import Machine
from tunewright.planning.precision import choose_precision
from tunewright.planning.summary import PlanSummary
from tunewright.recipe import Recipe
from tunewright.training.order import Order
from tunewright.training.ranks.launcher import ranks_to_launch
from tunewright.workflows.blueprint import Blueprint, machine_with, process_bytes, working_device

logger = logging.getLogger(__name__)


def plan(recipe: Recipe, card_name: str | None = None, devices: int | None = None) -> PlanSummary:
    """Without `devices`: one card of a named kind, or as many as `train` would use here."""
    card = find_card(card_name) if card_name else None
    devices = devices or (0 if card else ranks_to_launch(0 if recipe.compute.use_cpu else visible_cards())) or 1
    blueprint = Blueprint(recipe)
    data = blueprint.data
    if card is None:
        machine = replace(machine_with(working_device(recipe.compute.use_cpu)), devices=devices)
    else:
        compiles = card.vendor == "nvidia" and not card.fused_attention  # as `CudaDevice.can_compile`
        machine = Machine(card, devices, card.memory_bytes, None, process_bytes(), compiles)
    if note := choose_precision(recipe.compute, machine.card)[1]:
        logger.info(note)
    if not machine.card.trains:
        logger.warning(
            "%s is made for inference. Only a rehearsal on it can tell whether it trains.", machine.card.name
        )
    order = Order(len(data.train), recipe.schedule, devices)
    return blueprint.summary(data, order, machine)
