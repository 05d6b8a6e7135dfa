"""The checks that come before torch is imported, which takes seconds and fails obscurely on an old install."""

import logging
from importlib.metadata import version

from tunewright.doctor import language, outdated_torch
from tunewright.errors import DeviceError
from tunewright.hardware.variables import set_torch_variables
from tunewright.hub import look_ahead
from tunewright.recipe import Recipe
from tunewright.workflows.lineage import require_own_base

logger = logging.getLogger(__name__)


def admit(recipe: Recipe) -> Recipe:
    recipe.check_trainable()
    require_own_base(recipe)
    set_torch_variables()
    if fault := outdated_torch(version("torch"), language(None)):
        raise DeviceError(fault.cause, fault.remedy)
    for note in recipe.notes:
        logger.info("%s", note)
    look_ahead(recipe.model)  # the hub answers while torch is imported
    return recipe
