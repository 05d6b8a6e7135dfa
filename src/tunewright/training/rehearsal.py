"""What will fail should fail in seconds, before any weight is read.

A miniature of the model is run by stock transformers on the CPU in fp32. The fastest route that gives the same
log-probabilities and gradients is chosen. Then the miniature takes a whole step by that route on the real device.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tunewright.data.media import Media
from tunewright.data.sample import TokenSequence
from tunewright.devices import CpuDevice, Device
from tunewright.errors import DeviceError
from tunewright.models.anatomy import trainable_parameters
from tunewright.models.miniature import MEDIA_TOKENS, VOCABULARY, miniatures, stand_in_config, stir
from tunewright.models.scoring.scorer import Scorer
from tunewright.models.weights.loading import place, random_model
from tunewright.ops.kernels import Kernels
from tunewright.ops.twin_check import relative_error
from tunewright.planning.shape import KEEP_ALL, Recomputed, Route
from tunewright.recipe import OptimizerSettings
from tunewright.training.blame import blaming_the_operator
from tunewright.training.optimizer import Optimizer

logger = logging.getLogger(__name__)

# Between routes, in fp32 on the CPU, for each tensor.
SAME_FUNCTION = 1e-3
# On the device, over the whole gradient. Rounding that sends a token to another expert stays well under these.
SAME_DEVICE = {torch.float32: 0.05, torch.float16: 0.25, torch.bfloat16: 0.4}
LOSS_SCALE = 256.0  # where fp16 neither overflows nor underflows on a miniature


@dataclass(frozen=True)
class Outcome:
    log_probs: Tensor
    gradients: list[Tensor]

    @property
    def gradient(self) -> Tensor:
        return torch.cat([part.flatten() for part in self.gradients]).float()


def _sequences(media: Media | None) -> list[TokenSequence]:
    """Two that share a prefix and two that do not, longer than the miniature's windows. Three have media, if any do."""
    tokens = np.random.default_rng(0).integers(4, VOCABULARY, (4, 28), dtype=np.int32)
    tokens[1, :9] = tokens[0, :9]
    texts = [TokenSequence(row[:end], np.arange(end) > 5) for row, end in zip(tokens, (28, 19, 23, 10), strict=True)]
    if not media:
        return texts
    first, last = (_in_miniature(media.blanks[index]) for index in (0, -1))
    rests = [TokenSequence(text.ids[3:], text.labelled[3:]) for text in texts]
    return [
        TokenSequence.joined([text.prefix(3), blank, rest])
        for text, blank, rest in zip(texts, (first, first, last), rests, strict=False)
    ] + texts[3:]


def _in_miniature(blank: TokenSequence) -> TokenSequence:
    [(medium, start, _)] = blank.media
    ids = np.where(blank.ids == blank.ids[start], MEDIA_TOKENS[medium.kind], 4 + blank.ids % (VOCABULARY - 4))
    return replace(blank, ids=ids.astype(np.int32))


def _run(
    scorer: Scorer, media: Media | None, backward: Callable[[Tensor], None] = Tensor.backward, recomputes: bool = True
) -> Outcome:
    recomputed = Recomputed(layers=1) if recomputes and scorer.route is not Route.STOCK else KEEP_ALL
    log_probs = scorer(_sequences(media), recomputed)
    backward(-log_probs.mean())
    parameters = trainable_parameters(scorer.model).values()
    gradients = [torch.zeros(p.shape) if p.grad is None else p.grad.to("cpu", copy=True) for p in parameters]
    return Outcome(log_probs.detach().cpu(), gradients)


class Rehearsal:
    """With `media`, the miniature's tower is given pictures from the real processor."""

    def __init__(
        self,
        config: PreTrainedConfig,
        skeleton: nn.Module,
        tune: Callable[[PreTrainedModel], nn.Module],
        media: Media | None = None,
    ) -> None:
        torch.manual_seed(0)
        self._is_faithful, self._media = True, media
        for model in miniatures(config, skeleton):
            try:
                self._adopt(tune(model))
                return
            except Exception:
                logger.debug("A miniature did not run", exc_info=True)
        with blaming_the_operator("The CPU"):
            self._adopt_stand_in()  # so that the device can still be tried
        logger.warning("This architecture cannot be shrunk for a rehearsal, so it runs as transformers wrote it.")

    def _adopt_stand_in(self) -> None:
        self._is_faithful, self._media = False, None
        self._adopt(random_model(stand_in_config()))

    def _adopt(self, miniature: nn.Module) -> None:
        self._miniature = miniature.train()
        stir(miniature)
        self._expected = _run(self._on_host(Route.STOCK), self._media)

    def fastest_route(self, candidates: Sequence[Route]) -> Route:
        if not self._is_faithful:
            return Route.STOCK
        return next(route for route in candidates if route is Route.STOCK or self._agrees(route))

    def _on_host(self, route: Route) -> Scorer:
        return Scorer(copy.deepcopy(self._miniature), route, CpuDevice(), torch.float32, Kernels(), self._media)

    def _agrees(self, route: Route) -> bool:
        try:
            actual, expected = _run(self._on_host(route), self._media), self._expected
            # A gradient that is zero in theory, such as a key bias's, is all rounding.
            floor = 1e-3 * max(float(gradient.norm()) for gradient in expected.gradients)
            pairs = zip(actual.gradients, expected.gradients, strict=True)
            error = max(
                relative_error(actual.log_probs, expected.log_probs), *(relative_error(*p, floor) for p in pairs)
            )
        except Exception:
            logger.debug("Route %s does not run", route.name, exc_info=True)
            return False
        logger.debug("Route %s differs from the stock model by %.1e", route.name, error)
        return error <= SAME_FUNCTION

    def passes_with(self, route: Route, device: Device, dtype: torch.dtype, kernels: Kernels) -> bool:
        """Whether the fast operators work together. If the plain ones do not either, the run cannot go on."""
        try:
            with device.probing():
                self.take_step(route, device, dtype, kernels)
            return True
        except Exception:
            logger.debug("The rehearsal failed with fast operators", exc_info=True)
        device.fused_optimizer = False
        with device.probing(), blaming_the_operator(device.card.name):
            self.take_step(route, device, dtype, device.plain_kernels())
        logger.warning("A fast operator failed in the rehearsal, so this run uses the plain ones.")
        return False

    def passes_replayed(self, device: Device, dtype: torch.dtype, kernels: Kernels) -> bool:
        """Whether a recording that was made on one batch gives another its gradient."""
        try:
            self.take_step(Route.FUSED, device, dtype, kernels, replayed=True)
            return True
        except Exception:
            logger.debug("The rehearsal failed with recordings", exc_info=True)
            return False

    def take_step(
        self, route: Route, device: Device, dtype: torch.dtype, kernels: Kernels, replayed: bool = False
    ) -> None:
        model = copy.deepcopy(self._miniature)
        place(model, device.torch_device, dtype)
        optimizer = Optimizer(model, OptimizerSettings(learning_rate=1e-2), 1, device, dtype == torch.float16)
        scaled = optimizer.scaler.is_enabled()
        optimizer.set_loss_scale(scale=LOSS_SCALE)
        scorer = Scorer(model, route, device, dtype, kernels, self._media)
        if replayed and scorer.start_replaying(sum(map(len, _sequences(None)))):
            scorer(_sequences(None)[2:]).sum().backward()
            optimizer.clear()
        actual = _run(scorer, self._media, optimizer.backward, recomputes=not replayed)
        gradient, expected = actual.gradient, self._expected.gradient

        flatten = partial(nn.utils.parameters_to_vector, optimizer.parameters.values())
        before = flatten().detach().cpu()
        optimizer.step(0)
        # AdamW's first update is the rate times the sign of the gradient, wherever that is well above epsilon.
        clear = gradient.abs() > 0.01 * gradient.abs().max()
        errors = {
            "log-probabilities": relative_error(actual.log_probs, self._expected.log_probs),
            "gradients": relative_error(gradient / (LOSS_SCALE if scaled else 1), expected),
            "weight updates": relative_error((before - flatten().detach().cpu())[clear], 1e-2 * gradient[clear].sign()),
        }
        logger.debug("Rehearsal errors: %s", errors)
        name, error = max(errors.items(), key=lambda item: item[1])
        if error > SAME_DEVICE[dtype] and not self._is_rounding(error, device, dtype, kernels):
            raise DeviceError(
                f"In a rehearsal on {device.card.name}, the {name} differed from the CPU's by {error:.0%}.",
                "Run `tunewright doctor` to check the card and its software, or try precision=fp32.",
            )

    def _is_rounding(self, error: float, device: Device, dtype: torch.dtype, kernels: Kernels) -> bool:
        """With random weights some architectures magnify it, in stock transformers too. A stand-in then judges."""
        if not self._is_faithful or dtype == torch.float32:
            return False
        stock = copy.deepcopy(self._miniature)
        place(stock, torch.device("cpu"), dtype)
        scorer = Scorer(stock, Route.STOCK, CpuDevice(), dtype, Kernels(), self._media)
        theirs = _run(scorer, self._media, lambda loss: (loss * LOSS_SCALE).backward())
        if error > 3 * relative_error(theirs.gradient / LOSS_SCALE, self._expected.gradient):
            return False
        stand_in = copy.copy(self)
        stand_in._adopt_stand_in()
        stand_in.take_step(Route.FUSED, device, dtype, kernels)
        return True
