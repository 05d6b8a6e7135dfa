"""Explains a failed run from its log, and checks a machine before one. Works where torch is broken or absent."""

from tunewright.doctor.diagnosis import Diagnosis, SetAside, diagnose
from tunewright.doctor.finding import Finding, Language, language, phrase
from tunewright.doctor.machine import MachineReport, check_machine
from tunewright.doctor.probe import OperatorResult
from tunewright.doctor.readiness import outdated_torch, unusable_card
from tunewright.doctor.torch_build import TorchBuild, describe_torch

__all__ = [
    "Diagnosis",
    "Finding",
    "Language",
    "MachineReport",
    "OperatorResult",
    "SetAside",
    "TorchBuild",
    "check_machine",
    "describe_torch",
    "diagnose",
    "language",
    "outdated_torch",
    "phrase",
    "unusable_card",
]
