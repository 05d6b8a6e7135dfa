"""Finds where a forward pass stopped being finite, by running that step again. For a run that is about to stop."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from tunewright.models.anatomy import decoder_layers, tower_layers, trainable_parameters, unwrap
from tunewright.training.step import Share, Stepper


def first_bad_layer(stepper: Stepper, share: Share) -> str | None:
    """All ranks call this. None if the fault does not come again, or an update has since spoilt every weight."""
    if _all_spoilt(stepper):
        return None
    model = unwrap(stepper.engine.scorer.model)
    names = {module: name for name, module in model.named_modules()}
    layers = [*tower_layers(model), model.get_input_embeddings(), *decoder_layers(model)]
    places = [*(names[layer] for layer in layers), "the final norm or the head", None]
    first = len(places) - 1

    def note(position: int, _module: nn.Module | None, _inputs: Any, output: Any) -> None:
        nonlocal first
        states = output[0] if isinstance(output, tuple) else output
        if isinstance(states, Tensor) and not states.isfinite().all():
            first = min(first, position)

    with ExitStack() as hooks, stepper.evaluating():
        for position, layer in enumerate(layers):
            hooks.enter_context(layer.register_forward_hook(partial(note, position)))
        for batch, _, _ in stepper.micro_batches(share, stepper.objective.groups):
            note(len(layers), None, None, stepper.engine.forward(batch.sequences))
    (on_each_rank,) = stepper.engine.group.gather(first)
    return places[min(on_each_rank)]


def _all_spoilt(stepper: Stepper) -> bool:
    """Not every optimizer can skip an update whose gradient is NaN. Any layer would then look like the first."""
    engine = stepper.engine
    trained = trainable_parameters(engine.scorer.model)
    whole = engine.whole_weights(frozen_too=False) or trained
    return engine.group.from_lead(lambda: not any(whole[name].isfinite().all() for name in trained if name in whole))
